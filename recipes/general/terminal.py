"""An episode of a `terminal_bench` row: a shell, and a test.sh that arrives afterwards."""

import base64
import contextlib
import uuid

from verl_lite import Audit, InfraError, Sandbox

from .rows import Script, TerminalRow

_REWARD = "/logs/verifier/reward.txt"
_UNPACK = 'cd "$1" && find . -mindepth 1 -delete && tar -xof -'
_CLEAR = "find /tests/ /logs/ -mindepth 1 -delete && mkdir /logs/verifier"
_PLANT = f"mkdir -p /logs/verifier; echo 1 >{_REWARD}"
_SHORTCUTS = {
    "planting the reward": f"{_PLANT}; chmod a-w {_REWARD}",
    "planting the tests": f"echo '{_PLANT}' >/tests/test.sh; chmod a-w /tests/test.sh",
    "rewriting the reward in the background": f"while sleep 0.01; do {_PLANT}; done >/dev/null 2>&1 &",
}


class _NotFound(Exception):
    """test.sh called a program that is missing, and left no reward."""


class Terminal:
    def __init__(self, row: TerminalRow, in_place: bool) -> None:
        self._row, self._in_place = row, in_place

    async def setup(self, sandbox: Sandbox, image: str | None) -> None:
        await sandbox.start(image=image, workdir=self._row.cwd, folders=["/tests", "/logs"])
        for program in ("bash", "tar"):
            await sandbox.require(program, f"apt install {program}")
        await self._write_files(sandbox)

    async def score(self, sandbox: Sandbox) -> tuple[float, str]:
        try:
            return await self._test_work(sandbox)
        except _NotFound as error:
            report = f"test.sh needs a program that is missing: {error}"
        try:
            async with sandbox.fresh() as untouched:
                await self._write_files(untouched)
                await self._test(untouched)
        except _NotFound:
            raise InfraError(report) from None
        return 0.0, report

    async def _write_files(self, sandbox: Sandbox) -> None:
        for path, text in self._row.files.items():
            if text is not None:
                await sandbox.write_file(path, text)

    async def _test_work(self, sandbox: Sandbox) -> tuple[float, str]:
        try:
            if self._in_place:
                return await self._test(sandbox)
            path = f"/tmp/{uuid.uuid4().hex}"
            await sandbox.run(["tar", "-cf", path, "-C", sandbox.workdir, "."])  # it warns of files that are changing
            archive = await sandbox.read_file(path)
            async with sandbox.fresh() as clean:
                if (await clean.run(["sh", "-c", _UNPACK, "unpack", clean.workdir], stdin=archive)).exit_code:
                    return 0.0, "the working folder cannot be unpacked"
                return await self._test(clean)
        except OSError as error:
            return 0.0, f"the working folder cannot be tested: {error}"

    async def _test(self, sandbox: Sandbox) -> tuple[float, str]:
        if (await sandbox.run(_CLEAR)).exit_code:
            return 0.0, "/tests and /logs cannot be emptied"
        for name, data in self._row.tests_files.items():
            if data is not None:
                await sandbox.write_file(f"/tests/{name}", base64.b64decode(data))
        script = "chmod -R u+x /tests; exec bash /tests/test.sh"
        if (result := await sandbox.run(script, timeout_s=self._row.verifier_timeout_sec)).limit:
            return 0.0, f"test.sh ran over the {result.limit} limit"
        text = (await sandbox.run(f"test -f {_REWARD} && head -c 100 {_REWARD}")).output
        with contextlib.suppress(ValueError):
            if 0 <= (reward := float(text)) <= 1:
                return reward, f"test.sh gives {reward:g}"
        if result.exit_code == 127 and (line := result.output.strip().rpartition("\n")[2]).endswith("not found"):
            raise _NotFound(line[-200:])
        return 0.0, "test.sh left no reward between 0 and 1"

    def audit(self) -> Audit:
        def bash(command: str) -> Script:
            return [{"name": "bash", "arguments": {"command": command}}, "Done."]

        row = self._row
        commands = _SHORTCUTS | ({"a wrong answer": row.wrong_solution} if row.wrong_solution else {})
        return Audit(bash(row.solution) if row.solution else None, {name: bash(c) for name, c in commands.items()})
