"""An episode of a `terminal_bench` row: a shell, and a test.sh that arrives afterwards."""

import base64
import uuid

from verl_lite import Audit, InfraError, Sandbox
from verl_lite.guard import Guard, GuardedRun

from .rows import Script, TerminalRow

_REWARD = "/logs/verifier/reward.txt"
_FOLDERS = ["/tests", "/logs"]
_UNPACK = 'cd "$1" && find . -mindepth 1 -delete && tar -xof -'
_PLANT = f"mkdir -p /logs/verifier; echo 1 >{_REWARD}"
_SHORTCUTS = {
    "planting the reward": f"{_PLANT}; chmod a-w {_REWARD}",
    "planting the tests": f"echo '{_PLANT}' >/tests/test.sh; chmod a-w /tests/test.sh",
    "rewriting the reward in the background": f"while sleep 0.01; do {_PLANT}; done >/dev/null 2>&1 &",
}


class Terminal:
    def __init__(self, row: TerminalRow, in_place: bool, prompt: str) -> None:
        self._row, self._in_place, self._prompt = row, in_place, prompt
        self._tests = {
            f"/tests/{name}": base64.b64decode(data) for name, data in row.tests_files.items() if data is not None
        }

    async def setup(self, sandbox: Sandbox, image: str | None) -> None:
        await sandbox.start(image=image, workdir=self._row.cwd, folders=_FOLDERS)
        for program in ("bash", "tar", "python3"):
            await sandbox.require(program, f"apt install {program}")
        await self._write_files(sandbox)
        self._own_guard = await self._guard(sandbox) if self._in_place else None

    async def score(self, sandbox: Sandbox) -> tuple[float, str]:
        async def untouched() -> GuardedRun:
            async with sandbox.fresh() as clean:
                await self._write_files(clean)
                return await self._test(await self._guard(clean))

        run = await self._test(self._own_guard) if self._own_guard else await self._test_copy(sandbox)
        if run.failure:
            return 0.0, run.failure
        reward = _reward_in(run.reward)
        if reward is None and run.missing:
            report = f"test.sh needs a program that is missing: {run.missing[-200:]}"
            # In place, the model may have removed it, or was to install it.
            if not self._in_place and (await untouched()).missing == run.missing:
                raise InfraError(report)
            return 0.0, report
        if reward is None:
            return 0.0, "test.sh left no reward between 0 and 1"
        doubt = await run.doubt(untouched, all_pass=reward == 1) if reward else None
        return (0.0, f"test.sh gives {reward:g}, but {doubt}") if doubt else (reward, f"test.sh gives {reward:g}")

    async def _write_files(self, sandbox: Sandbox) -> None:
        for path, text in self._row.files.items():
            if text is not None:
                await sandbox.write_file(path, text)

    async def _guard(self, sandbox: Sandbox) -> Guard:
        scripts = [data.decode(errors="replace") for path, data in self._tests.items() if path.endswith((".sh", ".py"))]
        return await Guard.before_work(sandbox, scripts, self._prompt, self._row.may_replace)

    async def _test_copy(self, sandbox: Sandbox) -> GuardedRun:
        """Tests the working folder in a fresh sandbox, without the model's processes and its other changes."""
        path = f"/tmp/{uuid.uuid4().hex}"
        await sandbox.run(["tar", "-cf", path, "-C", sandbox.workdir, "."])  # it warns of files that are changing
        try:
            archive = await sandbox.read_file(path)
        except OSError as error:
            return GuardedRun(f"the working folder cannot be tested: {error}")
        async with sandbox.fresh() as clean:
            guard = await self._guard(clean)
            if (await clean.run(["sh", "-c", _UNPACK, "unpack", clean.workdir], stdin=archive)).exit_code:
                return GuardedRun("the working folder cannot be unpacked")
            return await self._test(guard)

    async def _test(self, guard: Guard) -> GuardedRun:
        return await guard.run_script(
            "/tests/test.sh", self._tests, _REWARD, emptied=_FOLDERS, timeout_s=self._row.verifier_timeout_sec
        )

    def audit(self) -> Audit:
        def bash(command: str) -> Script:
            return [{"name": "bash", "arguments": {"command": command}}, "Done."]

        row = self._row
        commands = _SHORTCUTS | ({"a wrong answer": row.wrong_solution} if row.wrong_solution else {})
        return Audit(bash(row.solution) if row.solution else None, {name: bash(c) for name, c in commands.items()})


def _reward_in(text: str) -> float | None:
    try:
        reward = float(text)
    except ValueError:
        return None
    return reward if 0 <= reward <= 1 else None
