"""Finished groups that are stored for replay, as FINGERPRINT/DRAW.npz.

A source's fingerprint covers what decides its episodes and their scores, so a group is found only by a run that
could have produced it.
"""

import dataclasses
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.schema import SAMPLING_KEYS, Config
from verl_lite.data.task import Task, task_key
from verl_lite.checkpoint.group_files import pack_group, unpack_group
from verl_lite.observe.run_folder import RunFolder
from verl_lite.plugins import is_plugin
from verl_lite.trajectory import Sample

_ROLLOUT_KEYS = (*SAMPLING_KEYS, "candidate_replay", "candidate_cap", "enable_rollout_routing_replay")
_RESOURCE_KEYS = ("max_concurrent", "num_workers")


@dataclass(frozen=True)
class Shelf:
    folder: RunFolder
    prefix: str
    fingerprints: dict[str, str]  # by the source of a task

    def names(self, source: str | None = None) -> list[str]:
        """Of the files that this run may use, in all or for one source."""
        folder, names = self.folder, list[str]()
        for fingerprint in {self.fingerprints[source]} if source else set(self.fingerprints.values()):
            if folder.fs.exists(path := folder.path(parent := self.prefix + fingerprint)):
                names += [f"{parent}/{file.rpartition('/')[2]}" for file in folder.fs.ls(path, detail=False)]
        return sorted(name for name in names if name.endswith(".npz"))

    def write(self, sample: Sample) -> None:
        self.folder.write(
            f"{self.prefix}{self.fingerprints[sample.draw.source]}/{sample.draw.id}.npz", pack_group(sample)
        )

    def read(self, name: str) -> Sample | str:
        """The group, or why it cannot be read."""
        try:
            return unpack_group(self.folder.fs.cat_file(self.folder.path(name)))
        except Exception as error:  # of the file system, the archive or the JSON
            return f"{self.folder.url}/{name} cannot be read: {error!r}"


def fingerprints(config: Config, tasks: list[Task]) -> dict[str, str]:
    """For each source of the training `tasks`."""
    model = Path(config.model.path)
    files = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in model.glob("*") if f.is_file())
    common: list[object] = [config.model.path, files, config.data.apply_chat_template_kwargs]
    common += [getattr(config.rollout, key) for key in _ROLLOUT_KEYS]
    common += [config.actor.expert_format, dataclasses.asdict(config.algorithm.penalties)]
    digests = defaultdict[str, Any](hashlib.sha256)
    for index, task in enumerate(tasks):
        digests[config.mixed_as(task.source)].update(
            f"{index} {task.source} {task.data_source} {task_key(task)}".encode()
        )
    by_name = {name: _fingerprint(config.of_source(name), [own.hexdigest(), common]) for name, own in digests.items()}
    return {source: by_name[config.mixed_as(source)] for source in {task.source for task in tasks}}


def _fingerprint(config: Config, common: object) -> str:
    sections = [
        {key: value for key, value in dataclasses.asdict(section).items() if key not in _RESOURCE_KEYS}
        for section in (config.agent, config.sandbox, config.reward)
    ]
    limits = config.data.max_prompt_length, config.data.max_response_length
    digest = hashlib.sha256(json.dumps([common, limits, sections], default=str).encode())
    for path in _files_named(sections):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _files_named(value: Any) -> Iterator[Path]:
    """Plug-ins, scripts, harnesses and rubrics, whose paths are absolute by now."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _files_named(item)
    elif isinstance(value, str) and value.startswith("/"):
        path = value.rpartition(":")[0] if is_plugin(value) else value
        if path.endswith((".py", ".sh", ".js", ".mjs", ".yaml", ".yml", ".jsonl")) and os.path.isfile(path):
            yield Path(path)
