"""Runs in the sandbox, and exits with 0 only if a function passes its tests.

The model's code runs in a child process and hands over plain values. So it cannot end the tests early, read them,
or return an object that equals everything.
"""

import ast
import builtins
import contextlib
import ctypes
import json
import os
import pickle
import signal
import sys
from typing import Any, BinaryIO

_PR_SET_DUMPABLE = 4


class PlainUnpickler(pickle.Unpickler):
    """Builds plain values only, so that what the child sends cannot run code here."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "builtins" and name in ("complex", "bytearray"):
            return getattr(builtins, name)
        raise pickle.UnpicklingError(f"it returned a {module}.{name}, which is not a plain value")


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(plain, value))
    return value


def serve(calls: BinaryIO, results: BinaryIO) -> None:
    names: dict[str, Any] = {"__name__": "solution"}
    pieces, entry_point = pickle.load(calls)
    for piece in pieces:
        exec(piece, names)
    answer: tuple[Any, Any]
    while True:
        arguments, keywords = pickle.load(calls)
        try:
            answer = plain(names[entry_point](*arguments, **keywords)), None
        except Exception as error:
            answer = repr(error), next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        results.write(pickle.dumps(answer, protocol=4))


def load_imports(source: str) -> None:
    """Before the model's code runs, since it could rewrite a module in an image or shadow one in the user's folder."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):  # a union needs Python 3.10
            module = ast.parse("")
            module.body = [node]
            with contextlib.suppress(ImportError):
                exec(compile(module, "tests", "exec"), {})


def check(calls: BinaryIO, results: BinaryIO) -> None:
    if sys.platform == "linux":  # or the child could read this process's memory
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test could catch a KeyboardInterrupt
    task = json.load(sys.stdin)
    load_imports(task["stub"])
    load_imports(task["test"])
    pickle.dump((task["pieces"], task["entry_point"]), calls)

    def candidate(*arguments: Any, **keywords: Any) -> Any:
        request = pickle.dumps((arguments, keywords))
        try:
            calls.write(request)
            value, name = PlainUnpickler(results).load()
        except Exception as error:  # the test must not take it for an error that the function raised
            print(f"the function gave no result: {error}", flush=True)
            os._exit(1)
        if name is None:
            return value
        kind = getattr(builtins, name)
        raise kind(value) if issubclass(kind, Exception) else RuntimeError(value)

    names: dict[str, Any] = {"__name__": "tests"}
    exec(task["stub"], names)  # the tests may use its helpers
    names[task["entry_point"]] = candidate
    exec(task["test"], names)
    names["check"](candidate)


if __name__ == "__main__":
    (call_out, call_in), (result_out, result_in) = os.pipe(), os.pipe()
    if os.fork():
        os.close(call_out)
        os.close(result_in)
        with open(call_in, "wb", buffering=0) as to_child, open(result_out, "rb") as from_child:
            check(to_child, from_child)
    else:
        for end in (call_in, result_out):
            os.close(end)
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        with open(call_out, "rb") as from_parent, open(result_in, "wb", buffering=0) as to_parent:
            serve(from_parent, to_parent)
