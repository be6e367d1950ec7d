"""An evaluation: every task under every harness, with its files and summaries."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from typing import Any

from verl_lite.agent.runner import Played
from verl_lite.agent.spec import AgentSpecs
from verl_lite.config.schema import Config
from verl_lite.core.images import in_openai_form
from verl_lite.core.task import task_key
from verl_lite.core.trajectory import Verdict
from verl_lite.metrics.episode_log import episode_fields, images_in_line
from verl_lite.metrics.harness_gap import harness_gap
from verl_lite.offline.evaluation.files import EvalFiles
from verl_lite.offline.evaluation.report import Attempt, describe, summarise
from verl_lite.offline.player import Player, PlayJob
from verl_lite.storage.run_folder import RunFolder, as_redacted_line

log = logging.getLogger(__name__)


def evaluate(config: Config) -> tuple[RunFolder, list[dict[str, Any]]]:
    """Play every task and write the results. Return their folder, and a summary for each source and harness."""
    player = Player(config)
    sampling = config.rollout.val_kwargs
    jobs = []
    for index, task in enumerate(player.tasks):
        jobs += [PlayJob(index, task, harness) for harness in player.agent_specs.of(task).validation_harnesses]
    names = ", ".join(dict.fromkeys(job.harness.name for job in jobs))
    with contextlib.ExitStack() as stack:
        files = EvalFiles(config, stack)
        evaluation = _Evaluation(player.agent_specs, files)
        log.info(
            f"Evaluating {config.model.path} on {len(player.tasks)} tasks under {names}: "
            f"{sampling.n} episode(s) each at temperature {sampling.temperature:g} (rollout.val_kwargs)."
        )
        asyncio.run(player.play(jobs, evaluation.record))
    return files.folder, evaluation.finish()


class _Evaluation:
    """Collects the results as they come, and sums them up at the end."""

    def __init__(self, agent_specs: AgentSpecs, files: EvalFiles) -> None:
        self._agent_specs = agent_specs
        self._config = agent_specs.config
        self._files = files
        # By source and harness, the attempts at each task by its index.
        self._attempts: defaultdict[tuple[str, str], dict[int, list[Attempt]]] = defaultdict(dict)
        self._held_out: set[tuple[str, str]] = set()  # those keys whose harness training does not use

    def finish(self) -> list[dict[str, Any]]:
        """Write, print and return the summaries."""
        summaries = [
            {"source": source, "harness": harness} | summarise(list(tasks.values())) | self._gap(source, harness)
            for (source, harness), tasks in sorted(self._attempts.items())
        ]
        self._files.folder.write("summary.jsonl", "".join(map(as_redacted_line, summaries)))
        for summary in summaries:
            log.info("%s", describe(summary))
            if summary["failed"]:
                commonest_error = next(iter(summary["errors"]))
                log.warning(
                    "%d of those %d episodes could not be graded and count as wrong, most often for: %s",
                    summary["failed"],
                    summary["episodes"],
                    commonest_error,
                )
        if self._config.eval.sft_file:
            log.info("%d conversations are in %s", self._files.sft_lines, self._config.eval.sft_file)
        log.info("The results are in %s", self._files.folder.url)
        return summaries

    async def record(self, job: PlayJob, played: list[Played]) -> None:
        """Write the episodes of a group that has been played. Those that passed also go to eval.sft_file."""
        source = job.task.source
        attempts_of_players = defaultdict(list)
        for sequence, verdict in played:
            attempt = Attempt(verdict, sequence.ending, sequence.turns, sequence.response_length, sequence.pass_score)
            attempts_of_players[sequence.player].append(attempt)
            task_fields = {"task_index": job.task_index, "task": task_key(job.task), "source": source}
            self._files.add_episode(task_fields | episode_fields(sequence, verdict), images_in_line(sequence))
            if attempt.passed:
                for conversation in sequence.conversations:
                    messages = [in_openai_form(message) for message in conversation.messages]
                    self._files.add_sft({"messages": messages, "tools": conversation.tools, "data_source": source})
        for player, attempts in attempts_of_players.items():
            name = source if player is None else f"{source}/player {player}"
            self._attempts[name, job.harness.name][job.task_index] = attempts
            if job.harness.name in self._agent_specs.of(job.task).held_out_harness_names:
                self._held_out.add((name, job.harness.name))

    def _gap(self, source: str, harness: str) -> dict[str, Any]:
        """Return the field harness_gap, for a held-out harness whose tasks were played under a trained one too."""
        if (source, harness) not in self._held_out:
            return {}
        trained: defaultdict[int, list[Verdict]] = defaultdict(list)
        for (other_source, other_harness), tasks in self._attempts.items():
            if other_source == source and (source, other_harness) not in self._held_out:
                for index, attempts in tasks.items():
                    trained[index] += [attempt.verdict for attempt in attempts]
        own_tasks = self._attempts[source, harness]
        shared = sorted(own_tasks.keys() & trained.keys())  # A player may not have had a turn in every game.
        if not shared:
            return {}
        held_out = [[attempt.verdict for attempt in own_tasks[index]] for index in shared]
        return {"harness_gap": harness_gap([trained[index] for index in shared], held_out)}
