"""Builds harnesses where the model has never been, once for each source in a process."""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

from verl_lite import InfraError, Sandbox

from .crashes import Crash
from .running import outcome_of

COMMAND = "./harness"
_SHARED = {name: Path(__file__).with_name(name).read_text() for name in ("main.c", "build.sh")}
_INSTALL = "on Debian or Ubuntu: apt install gcc libc6-dev, which brings libasan"
_PROBE = """#include <stdlib.h>
static int probe(char *block) { return block[1]; }
int LLVMFuzzerTestOneInput(const unsigned char *data, size_t size) { return probe(malloc(1)); }
"""
_PROBE_CRASH = Crash("AddressSanitizer", "heap-buffer-overflow", "probe", "src/probe.c")
_TIMEOUT_S = 300.0
_MAX_BINARIES = 256

_working: set[str] = set()  # compilers that passed the probe
_binaries: dict[object, bytes] = {}
_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


async def binary_of(sandbox: Sandbox, sources: dict[str, str]) -> bytes:
    await sandbox.require("gcc", _INSTALL)
    compiler = (await sandbox.run("command -v gcc; gcc --version")).output  # the sources of a mix may differ in it
    async with _lock(compiler):
        if compiler not in _working:
            async with sandbox.fresh() as clean:
                await _probe(clean)
            _working.add(compiler)
    async with _lock(key := (compiler, frozenset(sources.items()))):
        if key not in _binaries:
            async with sandbox.fresh() as clean:
                if failure := await _build(clean, sources):
                    raise InfraError(f"the task's files do not compile: {failure}")
                _binaries[key] = await clean.read_file(COMMAND)
            if len(_binaries) > _MAX_BINARIES:
                del _binaries[next(iter(_binaries))]
        return _binaries[key]


async def write_sources(sandbox: Sandbox, sources: dict[str, str]) -> None:
    for path, text in (_SHARED | {f"src/{name}": text for name, text in sources.items()}).items():
        await sandbox.write_file(path, text)


async def write_binary(sandbox: Sandbox, binary: bytes) -> None:
    result = await sandbox.run(f"cat >{COMMAND} && chmod +x {COMMAND}", stdin=binary)
    if result.exit_code:
        raise InfraError(f"the harness cannot be written: {result.output[-300:]}")


def _lock(key: object) -> asyncio.Lock:
    """A group's episodes start together, and one builds for all. A lock belongs to one event loop."""
    return _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())


async def _build(sandbox: Sandbox, sources: dict[str, str]) -> str | None:
    await write_sources(sandbox, sources)
    result = await sandbox.run("sh build.sh", timeout_s=_TIMEOUT_S)
    if result.limit:
        return f"gcc ran over the {result.limit} limit"
    return (result.output.strip()[-500:] or "gcc failed") if result.exit_code else None


async def _probe(sandbox: Sandbox) -> None:
    if failure := await _build(sandbox, {"probe.c": _PROBE}):
        raise InfraError(f"gcc cannot build with AddressSanitizer ({_INSTALL}): {failure}")
    outcome = await outcome_of(sandbox, COMMAND, b"", _TIMEOUT_S)
    if outcome.crash != _PROBE_CRASH:
        raise InfraError(
            f"AddressSanitizer does not run in the sandbox, or names no source lines ({_INSTALL}). "
            f"For a known crash, {outcome.description}"
        )
