"""`verl-lite rubrics`: has the judge write each task's rubrics from rollouts of it.

Training scales scores by these rubrics, which is groupwise reward synthesis (GRS).
"""

import argparse
import asyncio
import json
import logging
from statistics import fmean
from typing import TYPE_CHECKING

import fsspec

from verl_lite.cli.arguments import read_overrides
from verl_lite.config.schema import SAMPLING_KEYS, RewardConfig
from verl_lite.core.errors import InfraError, RunError, UsageError
from verl_lite.core.task import Task, task_key
from verl_lite.core.trajectory import Sequence, Verdict
from verl_lite.preflight.settings.checks import evaluation_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.reward.grading.judge import open_judge, require_judge
from verl_lite.reward.grading.rubrics import read_rubrics, write_rubrics
from verl_lite.reward.grading.transcript import transcript

if TYPE_CHECKING:
    from verl_lite.offline.player import PlayJob

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="verl-lite rubrics", description="Has the judge write rubrics for each task that the file lacks."
    )
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for train, with reward.grs.rubrics=FILE")
    values = compose(read_overrides(parser, arguments))
    # The tasks, the sampling and the harnesses are those of training.
    values["rollout"]["val_kwargs"] = {name: values["rollout"][name] for name in SAMPLING_KEYS}
    values["data"] |= {"val_files": None, "val_fraction": 0.0}
    values["agent"]["val_harness"] = None
    if values["data"]["sources"]:
        raise UsageError("verl-lite rubrics takes one source at a time: give its files as data.train_files")
    if not values["data"]["train_files"]:
        raise UsageError("data.train_files is required: add data.train_files=…")
    config = evaluation_config(values)
    url = config.reward.grs.rubrics
    if not url:
        raise UsageError("reward.grs.rubrics is required: it names the file to write")
    require_judge(config.reward.judge, "verl-lite rubrics")
    writer = _RubricWriter(config.reward, url)

    # This import takes seconds, so a mistake in the arguments is reported before it.
    from verl_lite.offline.player import Player, PlayJob

    async def write(player: Player) -> None:
        harnesses = player.agent_specs.by_source[None].training_harnesses
        tasks = [task for task in player.tasks if writer.claim(task)]
        jobs = [PlayJob(index, task, harnesses[index % len(harnesses)]) for index, task in enumerate(tasks)]
        try:
            await player.play(jobs, writer.add)
        finally:
            await writer.judge.close()

    asyncio.run(write(Player(config, training=True)))
    log.info(f"{url} has {writer.written} new tasks. {writer.too_hard} are below reward.grs.min_pass_rate.")
    if writer.failures:
        raise RunError(
            f"{len(writer.failures)} tasks got none, last because {writer.failures[-1]}. Run it again for them"
        )


class _RubricWriter:
    """Appends a line to the file for each task, so that an interrupted command keeps its work."""

    def __init__(self, config: RewardConfig, url: str) -> None:
        self.written = 0
        self.too_hard = 0
        self.failures: list[str] = []
        self._config = config
        try:
            self._fs, self._path = fsspec.url_to_fs(url)
            self._fs.makedirs(self._path.rpartition("/")[0], exist_ok=True)
            self._append("")
        except (OSError, ImportError, ValueError) as error:
            raise UsageError(f"reward.grs.rubrics: cannot write {url}: {error}") from error
        self._known = set(read_rubrics(url))
        if self._known and not self._fs.cat_file(self._path, start=-1).endswith(b"\n"):
            self._append("\n")
        self.judge = open_judge(config.judge)
        self._slots = asyncio.Semaphore(config.judge.max_concurrent)

    def claim(self, task: Task) -> bool:
        """Return whether the task needs rubrics: the file lacks it, and no equal task has been claimed."""
        key = task_key(task)
        is_new = key not in self._known
        self._known.add(key)
        return is_new

    async def add(self, job: "PlayJob", played: list[tuple[Sequence, Verdict]]) -> None:
        """Have the judge write a task's rubrics from these episodes, unless too few of them passed."""
        task = job.task
        scored = [(episode, episode.passed) for episode, _ in played if episode.score is not None]
        if not scored:
            self.failures.append("no episode got a score; see `verl-lite eval`")
            return
        pass_rate = fmean(passed for _, passed in scored)
        if pass_rate < self._config.grs.min_pass_rate:
            self.too_hard += 1
            return

        chars_each = self._config.judge.max_chars // len(scored)
        attempts = [
            {"passed": passed} | transcript(episode, chars_each, has_prompt=bool(task.prompt))
            for episode, passed in scored
        ]
        try:
            # No training step is waiting here, so time in the queue should not count against the judge's deadline.
            async with self._slots:
                rubrics = await write_rubrics(self.judge, task, attempts)
        except InfraError as error:
            self.failures.append(str(error))
            return
        line = {"task": task_key(task), "prompt": task.headline[:200], "pass_rate": pass_rate}
        self._append(json.dumps(line | rubrics.model_dump()) + "\n")
        self.written += 1

    def _append(self, text: str) -> None:
        with self._fs.open(self._path, "ab") as file:
            file.write(text.encode())
