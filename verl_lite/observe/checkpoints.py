"""Which checkpoints a run folder has.

The ranks write checkpoints/global_step_N/actor and the hosts its groups, then state.json is added, and then the pointer
file is replaced. Only the pointer makes a checkpoint count, so a save that fails anywhere leaves the one before.
"""

import dataclasses
import json
import re

from verl_lite.config.schema import Config
from verl_lite.errors import UsageError
from verl_lite.observe.run_folder import RunFolder
from verl_lite.observe.shelf import Shelf
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.state import SamplerState

FORMAT_VERSION = 1
_POINTER = "checkpoints/latest_checkpointed_iteration.txt"
_PASS_RATES = "pass_rates.jsonl"


class Checkpoints:
    def __init__(self, folder: RunFolder, config: Config, tasks_fingerprint: str) -> None:
        self._folder, self._trainer = folder, config.trainer
        self._identity = {"model.path": config.model.path, "tasks": [tasks_fingerprint, bool(config.data.sources)]}

    def latest_step(self) -> int:
        """0 if there is no checkpoint."""
        text = self._folder.read(_POINTER)
        if text is not None and not text.strip().isdecimal():
            raise UsageError(f"{self._folder.url}/{_POINTER} must hold the number of a step, not {text!r:.40}")
        return int(text or 0)

    def weights_url(self, step: int) -> str:
        return f"{self._folder.url}/{_name(step)}/actor"

    def shelf(self, step: int, fingerprints: dict[str, str]) -> Shelf:
        return Shelf(self._folder, f"{_name(step)}/groups/", fingerprints)

    def restore(self) -> tuple[int, SamplerState]:
        step = self.latest_step()
        if not step:
            return 0, SamplerState()
        name = f"{_name(step)}/state.json"
        try:
            saved = json.loads(self._folder.read(name) or "")
            if saved["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self._folder.url}/{name} has format {saved['format_version']}; upgrade verl_lite")
            changed = [key for key, value in self._identity.items() if saved["identity"][key] != value]
            state, count = SamplerState.from_json(saved["sampler"]), saved["seen_tasks"]
            lines = (self._folder.read(name := f"{_name(step)}/{_PASS_RATES}") or "").splitlines()
            state = dataclasses.replace(state, tasks=[TaskRecord(**json.loads(line)) for line in lines])
            if len(lines) != count:
                raise ValueError(f"it has {len(lines)} of {count} tasks")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{self._folder.url}/{name} is missing or damaged: {error!r}") from error
        if changed and not self._trainer.resume_allow_changes:
            raise UsageError(
                f"{self._folder.url} has a checkpoint of step {step} that was trained with other "
                f"{' and '.join(changed)}. Use another trainer.run_dir, or set trainer.resume_allow_changes=true"
            )
        return step, state.for_other_tasks() if "tasks" in changed else state

    def begin(self, step: int) -> str:
        """Clears what a failed save left, and returns where the ranks write."""
        assert step > self.latest_step()
        self._remove(step)
        return self.weights_url(step)

    def commit(self, step: int, sampler: SamplerState) -> None:
        records = sorted(sampler.tasks, key=lambda record: record.task_index)
        self._folder.write(f"{_name(step)}/{_PASS_RATES}", "".join(json.dumps(r._asdict()) + "\n" for r in records))
        state = {"format_version": FORMAT_VERSION, "identity": self._identity, "seen_tasks": len(records)}
        state["sampler"] = dataclasses.asdict(dataclasses.replace(sampler, tasks=[]))
        self._folder.write(f"{_name(step)}/state.json", json.dumps(state))
        self._folder.write(_POINTER, str(step))
        if keep := self._trainer.max_actor_ckpt_to_keep:
            paths = self._folder.fs.ls(self._folder.path("checkpoints"), detail=False)
            steps = [int(match[1]) for path in paths if (match := re.search(r"/global_step_(\d+)$", path))]
            complete = [s for s in sorted(steps) if s <= step and self._folder.read(f"{_name(s)}/state.json")]
            for old in complete[:-keep]:
                self._remove(old)

    def _remove(self, step: int) -> None:
        path = self._folder.path(_name(step))
        with self._folder.writing(_name(step)):
            if self._folder.fs.exists(path):
                self._folder.fs.rm(path, recursive=True)


def _name(step: int) -> str:
    return f"checkpoints/global_step_{step}"
