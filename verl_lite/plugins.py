"""Functions that a user names as FILE.py:NAME."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from verl_lite.errors import UsageError
from verl_lite.seeds import derive_seed


def is_plugin(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def locate_plugin(spec: str, key: str) -> str:
    """`spec` with an absolute path, since workers have another working directory."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UsageError(f"{key}: there is no file {path}")
    return f"{path}:{name}"


def load_plugin(spec: str, key: str) -> Callable[..., Any]:
    file, _, name = locate_plugin(spec, key).rpartition(":")
    try:
        module = _import_file(Path(file))
    except (Exception, SystemExit) as error:
        raise UsageError(f"{key}: importing {file} failed with {describe_error(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
        raise UsageError(f"{key}: {file} has no function {name!r}; it defines {', '.join(defined) or 'none'}")
    return cast(Callable[..., Any], function)


def describe_error(error: BaseException) -> str:
    """One line with the error and the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    known = frames and not isinstance(error, SyntaxError)  # a syntax error names its own place
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if known else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path) -> ModuleType:
    # The name is private so that a user's math.py or random.py shadows nothing.
    spec = importlib.util.spec_from_file_location(f"_plugin_{derive_seed(str(path)):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import the files beside it
    spec.loader.exec_module(module)
    return module
