"""The bubblewrap backend: Linux namespaces around the host's own programs."""

import asyncio
import functools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

from verl_lite.assets.copies import mount_points
from verl_lite.config.defaults import RECIPES_DIR
from verl_lite.config.schema import SandboxConfig
from verl_lite.errors import InfraError
from verl_lite.sandbox.channel import BOOTSTRAP, Channel, ProcessChannel

log = logging.getLogger(__name__)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Of /etc, only what programs need in order to start.
_SETTINGS = ("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "passwd", "group", "fonts", "localtime")
# Not the whole prefix, which may be a project's folder or a home.
_PYTHON_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")


async def open_bubblewrap(config: SandboxConfig, writable: list[str]) -> Channel:
    program, options = await asyncio.to_thread(_find_program)
    size = ["--size", str(int(config.disk_mb * 2**20))] if "--size" in options else []
    argv = [program, "--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent", "--new-session"]
    argv += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    if "--disable-userns" in options:
        argv.append("--disable-userns")
    for folder in dict.fromkeys(["/tmp", "/dev/shm", *writable]):  # in memory, so they go when the last process does
        argv += [*size, "--tmpfs", folder]
    programs, hidden = _host_programs()
    argv += programs
    for path, inside in mount_points(config.mounts):
        argv += ["--ro-bind", path, inside]
    for folder in [*hidden, "/dev", "/"]:  # last, since a mount may lie inside
        argv += ["--remount-ro", folder]
    argv += ["--chdir", "/", "--", sys.executable, *BOOTSTRAP]
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    return await ProcessChannel.spawn(argv, {"PATH": path, "HOME": "/tmp", "LANG": "C.UTF-8"})


@functools.cache
def _find_program() -> tuple[str, str]:
    if not (program := shutil.which("bwrap")):
        raise InfraError("bubblewrap is not installed (on Debian or Ubuntu: apt install bubblewrap)")
    options = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
    if "--size" not in options:
        log.warning("This bubblewrap is too old for sandbox.disk_mb, so a command's files can fill the host's memory.")
    return program, options


@functools.cache
def _host_programs() -> tuple[list[str], list[str]]:
    """The arguments, and the folders that they cover with an empty one."""
    argv = []
    for path in _SYSTEM:
        argv += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
    # A virtual environment may reach its interpreter through a link to the installation's folder.
    prefixes = {sys.prefix, sys.base_prefix, str(Path(getattr(sys, "_base_executable", sys.executable)).parents[1])}
    python = [Path(prefix, part) for prefix in sorted(prefixes) for part in _PYTHON_PARTS]
    python = [path for path in python if not any(map(path.is_relative_to, _SYSTEM))]
    for visible in [*python, *(Path("/etc", name) for name in _SETTINGS)]:
        argv += ["--ro-bind-try", str(visible), str(visible)]
    hidden = _answers_under([*python, *(Path(path) for path in _SYSTEM if not os.path.islink(path))])
    for folder in hidden:
        argv += ["--tmpfs", folder]
    return argv, hidden


def _answers_under(mounts: list[Path]) -> list[str]:
    """The package and its recipes. Any visible Python may have a copy installed, and lib64 shows lib a second time."""
    package = Path(__file__).parents[1]
    copies = [package] if RECIPES_DIR.is_relative_to(package) else [package, RECIPES_DIR]
    for lib in (mount / part for mount in mounts for part in ("", "lib", "lib64", "local/lib")):
        copies += lib.glob(f"python*/*-packages/{package.name}")
    places = {
        str(mount / copy.resolve().relative_to(mount.resolve()))
        for copy in copies
        for mount in mounts
        if copy.is_dir() and copy.resolve().is_relative_to(mount.resolve())
    }
    return sorted(places)
