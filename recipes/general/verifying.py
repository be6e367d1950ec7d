"""Runs a task's verifier in the sidecar, and reads the reward that it wrote."""

import asyncio
import json
import posixpath
import time
from dataclasses import dataclass
from typing import Any

from verl_lite import CommandResult, InfraError, Judge

from .judging import answer_request, relay_variables
from .sandboxes import Files, below, put_files
from .sidecar import NO_TIMEOUT_S, OWN_FOLDER, BridgeError, Sidecar, guest_command, last_words

_FIRST_STATE = f"{OWN_FOLDER}/first"  # The built-in verifier finds the changes by comparing with this.
_DEFAULT_TIMEOUT_S = 900.0
_BUILTIN_TIMEOUT_S = 60.0
_MAX_REASON_CHARS = 200
_SCORE_EVERY_ITEM = {"VERIFY_DETERMINISTIC": "1", "VERIFY_AGENT_JUDGE": "1"}  # The release's verifiers read these.
_PREPARE = 'mkdir -p "$1" "$2" /tmp/agent_output && rm -f "$3" "$4"'


class NoReward(Exception):
    """The verifier crashed, stalled or wrote no valid reward. Either the task or the model's work may be the cause."""


@dataclass(frozen=True)
class Verification:
    """How a task is verified. The two last fields are for the built-in verifier."""

    judge: Judge | None
    timeout_s: float | None  # the row's; it leaves out the time that the judge takes
    binarise: bool
    max_judge_chars: int

    async def score(self, sidecar: Sidecar) -> tuple[float, str]:
        """Return the reward for what the sidecar holds and a line that explains it, or raise NoReward."""
        task = sidecar.task
        verifier = task.manifest.verifier
        await self._upload(sidecar)
        reward_files = [verifier.reward_file, verifier.reward_detail_file]
        await sidecar.sandbox.run(["sh", "-c", _PREPARE, "sh", *map(posixpath.dirname, reward_files), *reward_files])
        try:
            result = await self._run(sidecar)
        except BridgeError as error:
            raise NoReward(f"the verifier cannot reach its judge: {error}") from None
        if result.limit:
            raise NoReward(f"the verifier ran over the {result.limit} limit")

        outcome = await _json_object_in(sidecar, verifier.reward_file)
        reward = outcome.get("reward")
        cause = f"{outcome['reward_error']!s:.200}" if "reward_error" in outcome else None
        if cause and cause.startswith("judge"):
            raise InfraError(f"the verifier had no usable answer from its judge ({cause})")
        if cause or reward is None:
            raise NoReward(f"the verifier gave no reward: {cause or last_words(result)}")
        if not (isinstance(reward, int | float) and 0 <= reward <= 1):
            raise NoReward(f"the verifier's reward is {reward!r:.40}, and not a number from 0 to 1")
        return float(reward), _report_of(reward, await _json_object_in(sidecar, verifier.reward_detail_file))

    async def check_rubric(self, sidecar: Sidecar) -> None:
        """Raise InfraError if the built-in verifier cannot load the rules, or a protected table does not exist."""
        await self._upload(sidecar)
        result = await sidecar.sandbox.run(guest_command("verifier", "check"), stdin=self._job(sidecar))
        if result.exit_code:
            raise InfraError(f"{sidecar.task.path}: the rubric cannot be scored: {last_words(result)}")

    async def _upload(self, sidecar: Sidecar) -> None:
        task = sidecar.task
        files = task.placed(task.manifest.verifier.uploads)
        if task.rubric:
            first_folders: dict[str, Files] = {
                "workspace": task.first_workspace(),
                "system": below(task.files, "system"),
            }
            for name, first_files in first_folders.items():
                files |= {f"{_FIRST_STATE}/{name}/{path}": file for path, file in first_files.items()}
        try:
            await put_files(sidecar.sandbox, files)
        except OSError as error:
            raise NoReward(str(error)) from None

    def _job(self, sidecar: Sidecar) -> str:
        """Return the input of guest/verifier.py."""
        task = sidecar.task
        assert task.rubric
        job = task.rubric.model_dump(include={"items", "check_code"})
        job |= task.manifest.verifier.model_dump(include={"reward_file", "reward_detail_file"})
        job |= {
            "instruction": task.instruction,
            "workspace": task.manifest.cwd,
            "first_state": _FIRST_STATE,
            "protected_files": task.protected_files,
            "protected_tables": task.rubric.protected.tables,
            "binarise": self.binarise,
            "max_judge_chars": self.max_judge_chars,
        }
        return json.dumps(job)

    async def _run(self, sidecar: Sidecar) -> CommandResult:
        """Run the verifier's command, with a relay to the judge if it may need one."""
        task = sidecar.task
        verifier = task.manifest.verifier
        command = guest_command("verifier") if task.rubric else verifier.command
        stdin = self._job(sidecar) if task.rubric else ""
        timeout_s = (
            verifier.timeout_sec or self.timeout_s or (_BUILTIN_TIMEOUT_S if task.rubric else _DEFAULT_TIMEOUT_S)
        )
        variables = _SCORE_EVERY_ITEM | verifier.env
        has_only_rules = task.rubric and not task.meta.has_llm_items()
        if has_only_rules or not self.judge:
            return await sidecar.run(command, variables=variables, timeout_s=timeout_s, stdin=stdin)

        variables |= relay_variables(await sidecar.ask_bridge("open_relay", {}))
        running = asyncio.create_task(sidecar.run(command, variables=variables, timeout_s=NO_TIMEOUT_S, stdin=stdin))
        try:
            result = await _relay_until_done(sidecar, self.judge, running, timeout_s)
        finally:
            await _cancel(running)
        # Such a verifier may have left the item out, so that a slow judge would pass what it should fail.
        if not result.limit and await sidecar.ask_bridge("count_unanswered", {}):
            raise InfraError("the verifier stopped waiting for its judge, and went on without the answer")
        return result


async def _relay_until_done(
    sidecar: Sidecar, judge: Judge, running: asyncio.Task[CommandResult], timeout_s: float
) -> CommandResult:
    """Answer the verifier's questions until it ends, or has used up `timeout_s` between them."""
    seconds_left = timeout_s
    answer = None
    while True:
        asking = asyncio.create_task(sidecar.ask_bridge("next_question", {"last_answer": answer}))
        started_at = time.monotonic()
        try:
            done, _ = await asyncio.wait([running, asking], timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _cancel(asking)
        if running in done:
            return running.result()
        if not done:
            raise NoReward("the verifier ran over the time limit")
        seconds_left -= time.monotonic() - started_at
        answer = await answer_request(judge, **asking.result())


async def _cancel(task: asyncio.Task[Any]) -> None:
    """End a task unless it has ended, which kills the command that it waits for."""
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def _json_object_in(sidecar: Sidecar, path: str) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file is missing or holds anything else."""
    try:
        value = json.loads(await sidecar.sandbox.read_file(path))
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _report_of(reward: float, detail: dict[str, Any]) -> str:
    """Return a line that names the items that are not met, from the `results` in the verifier's detail file."""
    results = detail.get("results")
    if not isinstance(results, list):
        return f"the verifier gives {reward:g}"
    descriptions = []
    for result in results:
        if isinstance(result, dict) and not result.get("passed"):
            name = f"the gate {result.get('id')}" if result.get("gate") else str(result.get("id"))
            reason = str(result.get("message") or "")[:_MAX_REASON_CHARS]
            descriptions.append(f"{name} ({reason})" if reason else name)
    return f"not met: {', '.join(descriptions)}" if descriptions else "every item is met"
