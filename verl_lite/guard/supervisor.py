"""Runs in a sandbox, as the parent of the tests. It reads a JSON request from stdin, and prints a JSON answer.

The code under test cannot trace this process or open its pipes. It can kill it, and then there is no answer.
This file is sent as source, so it keeps to the standard library of Python 3.7.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
from typing import Any

PR_SET_DUMPABLE = 4
OUTPUT_BYTES = 2000
POLL_S = 0.02


def survey(words: list[str]) -> dict[str, Any]:
    """Finds the programs among `words`, before the model's work is there. Those in the working folder are its own."""
    programs = {word: shutil.which(word) for word in words}
    marks = {word: mark_of(path) for word, path in programs.items() if path and not is_in_workdir(path)}
    return {"python": sys.executable, "shell": shutil.which("bash") or shutil.which("sh"), "programs": marks}


def is_in_workdir(path: str) -> bool:
    return os.path.abspath(path).startswith(os.path.join(os.getcwd(), ""))


def mark_of(path: str | None) -> list[int] | None:
    """Changes with any write, move or chmod, and no process without privileges can set it back."""
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def replaced_programs(programs: dict[str, list[int]]) -> list[str]:
    return [f"the program {name}" for name, mark in programs.items() if mark_of(shutil.which(name)) != mark]


def run(
    command: str,
    shell: str,
    files: dict[str, str],
    watched: list[str],
    programs: dict[str, list[int]],
    emptied: list[str],
    script: str | None,
    hides_script: bool,
    reward_file: str | None,
) -> dict[str, Any]:
    """Writes `files` and runs `command`, or the file `script`. The answer says what was changed on the way."""
    changed = replaced_programs(programs)
    for folder in emptied:
        empty(folder)
    contents = {path: base64.b64decode(data) for path, data in files.items()}
    vault = Vault(reward_file, contents) if reward_file else None

    with tempfile.TemporaryFile() as script_text:
        if script and hides_script:
            # The shell reads the script's text from a file with no name, and closes it before it runs any of it.
            script_text.write(contents[script])
            script_text.seek(0)
            number = script_text.fileno()
            contents[script] = f"IFS= read -rd '' _text <&{number}; exec {number}<&-; eval \"$_text\"\n".encode()
        for path, data in contents.items():
            write(path, data, is_executable=bool(script))
        marks = {path: mark_of(path) for path in [*contents, *watched]}
        arguments = [script] if script else ["-c", command]
        process = start_shell(shell, arguments, script_text.fileno() if hides_script else None)
    output = tail_of(process)

    changed += replaced_programs(programs)
    for path, mark in marks.items():
        if mark_of(path) != mark:
            is_same = path in contents and read(path, len(contents[path]) + 1) == contents[path]
            changed.append(f"the mode or time of {path}" if is_same else path)
    if vault and not vault.is_shut():
        changed.append("the reward's folder")
    reward = read(vault.path, 100).decode(errors="replace") if vault else ""
    return {"exit_code": process.returncode, "output": output, "changed": changed, "reward": reward}


class Vault:
    """Moves the reward's file to a folder with a secret name, inside one that cannot be listed.

    The tests' files in `contents` are rewritten to name the new place.
    """

    def __init__(self, reward_file: str, contents: dict[str, bytes]) -> None:
        folder, name = os.path.split(reward_file)
        os.makedirs(folder, exist_ok=True)
        self._outer = tempfile.mkdtemp(dir=os.path.dirname(folder))
        inner = os.path.join(self._outer, os.urandom(16).hex())
        os.mkdir(inner)
        os.chmod(self._outer, 0o100)
        self._mark = mark_of(self._outer)

        secret = os.path.join(inner, name)
        places = {reward_file.encode(): secret.encode(), name.encode(): os.path.relpath(secret, folder).encode()}
        mention = re.compile(re.escape(reward_file.encode()) + rb"|(?<![\w.-])" + re.escape(name.encode()))

        def rewrite(line: bytes) -> bytes:
            """Not a comment, which would give the secret away for nothing."""
            return line if line.lstrip().startswith(b"#") else mention.sub(lambda found: places[found.group()], line)

        texts = {path: data for path, data in contents.items() if b"\0" not in data}
        rewritten = {path: b"".join(map(rewrite, data.splitlines(True))) for path, data in texts.items()}
        contents.update(rewritten)
        self.path = reward_file if rewritten == texts else secret  # if they never name it, a program of the image does

    def is_shut(self) -> bool:
        """Its owner can make it readable, but not unnoticed."""
        return mark_of(self._outer) == self._mark


def start_shell(shell: str, arguments: list[str], kept: int | None) -> Any:
    """For a hidden script it runs a copy of the shell that cannot be read, since Linux lets nobody trace that."""
    with tempfile.TemporaryDirectory() as folder:
        if kept is not None:
            shell = shutil.copy(shell, folder)
            os.chmod(shell, 0o100)
        return subprocess.Popen(
            [os.path.basename(shell), *arguments],
            executable=shell,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=[] if kept is None else [kept],
        )


def tail_of(process: Any) -> str:
    """Waits for the process, but not for those that it leaves behind."""
    output = b""
    has_ended = False
    while not has_ended:
        has_ended = process.poll() is not None
        if select.select([process.stdout], [], [], 0 if has_ended else POLL_S)[0]:
            chunk = process.stdout.read(2**20)  # all that a pipe can hold
            output = (output + chunk)[-OUTPUT_BYTES:]
            if not chunk:
                break
    process.wait()
    return output.decode(errors="replace")


def empty(folder: str) -> None:
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        else:
            os.remove(entry.path)


def write(path: str, data: bytes, is_executable: bool) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
    if is_executable:
        os.chmod(path, 0o755)


def read(path: str, most: int) -> bytes:
    """Empty unless it is a regular file."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(most)


if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
    json.dump(globals()[sys.argv[1]](**json.load(sys.stdin)), sys.stdout)
