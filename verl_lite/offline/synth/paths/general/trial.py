"""Plays a draft of a task's folder with scripts, through the general recipe's own sandboxes, servers and verifier."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from verl_lite.agent.environment import Script
from verl_lite.agent.runner import Played, Runner
from verl_lite.agent.spec import AgentSpecs
from verl_lite.config.planned import with_values
from verl_lite.core.errors import InfraError, UsageError
from verl_lite.offline.audit.outcomes import explanation, tool_results, why_misplayed
from verl_lite.offline.scripted import for_scripts, open_runner, play_scripts
from verl_lite.offline.synth.paths.general.jury import Ballot, Jury
from verl_lite.offline.synth.paths.general.layout import FolderFiles, build_database, unscored_files
from verl_lite.offline.synth.protocol import Workshop
from verl_lite.offline.synth.writing.files import write_folder
from verl_lite.offline.synth.writing.repairing import Flaw
from verl_lite.reward.grading.judge import Judge

_SAMPLING_TEMPERATURE = 1.0  # A greedy judge would repeat itself even on an item that it finds unclear.
_SOUND_TOOLS = "def ping() -> str:\n    return 'pong'\n"
_CANNOT_RUN = "the task does not run"


@dataclass(frozen=True)
class Outcome:
    """How one script went."""

    passes: bool
    report: str  # the verifier's, which names the items that are not met
    results: list[str]  # of the calls, in their order
    ballot: Ballot

    def fails(self, item: str) -> bool:
        """Return whether the report names an item of the rubric as not met."""
        return bool(re.search(rf"(^not met:|,) (the gate )?{re.escape(item)}($|,| \()", self.report))


class Trial:
    """Plays one script at a time."""

    def __init__(self, workshop: Workshop, runner: Runner, judge: Judge, scratch: Path) -> None:
        self.workshop = workshop
        self._runner = runner
        self._judge = judge
        self._scratch = scratch

    async def play(self, files: FolderFiles, script: Script) -> Outcome:
        """Return how the script went. Raise Flaw if the files do not run, and InfraError if that is not their fault."""
        played, ballot = await self._play(files, script)
        if played[1].score is None:
            await self._require_sound_task_to_run()
            played, ballot = await self._play(files, script)  # The first failure may have been a passing one.
        episode, verdict = played
        if verdict.score is None or verdict.is_failed_attempt:
            cause = explanation(played).replace(f"{self._scratch}/task: ", "")
            raise Flaw(_CANNOT_RUN, "The tools or the rules fail to load or to run.", cause)
        mistake = why_misplayed(episode)
        if mistake:
            raise Flaw("a call fails", "A list of calls cannot be played.", mistake)
        return Outcome(verdict.score == 1, explanation(played), tool_results(episode), ballot)

    async def _play(self, files: FolderFiles, script: Script) -> tuple[Played, Ballot]:
        folder = self._scratch / "task"
        await asyncio.to_thread(write_folder, folder, files)
        row = {"env_task_dir": str(folder), "reward_binary_fullscore": True}
        try:
            task = self._runner.agent_specs.by_source[None].reader(None).parse(row, f"{folder}, row 1")
        except UsageError as error:
            raise Flaw(_CANNOT_RUN, "The task's files are refused.", str(error).rpartition(f"{folder}: ")[2]) from None
        jury = Jury(self._judge)
        self._runner.judge = jury
        played, *_ = await play_scripts(self._runner, task, [script])
        if jury.ballot.errors:
            raise jury.ballot.errors[0]
        return played, jury.ballot

    async def _require_sound_task_to_run(self) -> None:
        """Raise InfraError if a task that is known to be sound gets no score either."""
        try:
            database = await build_database(self.workshop, "CREATE TABLE notes (text)")
        except Flaw as flaw:
            raise InfraError(f"the sandbox's python3 cannot use SQLite: {flaw.evidence}") from None
        played, _ = await self._play(unscored_files("sound", _SOUND_TOOLS, database), ["Done."])
        if played[1].score != 1:
            raise InfraError(f"no general task runs here: {explanation(played)}")


@contextlib.asynccontextmanager
async def open_trial(workshop: Workshop) -> AsyncIterator[Trial]:
    """Yield a trial whose judgements count in the writer's usage."""
    assert workshop.writer  # The path sets needs_writer.
    config = for_scripts(workshop.config)
    if config.reward.judge.temperature == 0:
        config = with_values(config, {"reward.judge.temperature": _SAMPLING_TEMPERATURE})
    # No sandbox sees the output folder, so none can read a draft's rubric.
    with tempfile.TemporaryDirectory(dir=workshop.out, prefix=".draft-") as scratch:
        async with open_runner(AgentSpecs(config)) as runner:
            assert runner.judge
            yield Trial(workshop, runner, runner.judge.counting_in(workshop.writer.usage), Path(scratch))
