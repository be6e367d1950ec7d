"""Which checkpoints a run folder has.

In checkpoints/global_step_N, the ranks write actor/ and critic/, and the hosts sampler_K/groups/. Then the sampler's
state is added, then manifest.json, and then the pointer file is replaced. Only the pointer makes a checkpoint count, so
a save that fails anywhere leaves the one before. A second save of one step writes a new sampler_K and a new manifest.
"""

import contextlib
import dataclasses
import json
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from verl_lite.checkpoint.checksums import StoredFile, checksum_of, verify_files
from verl_lite.checkpoint.digests import digest_of
from verl_lite.checkpoint.step_folders import MANIFEST, WEIGHTS_FILE, StepFolders, folder_of
from verl_lite.errors import RunError, UsageError
from verl_lite.observe.run_folder import RunFolder
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.state import SamplerState

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
POINTER = "checkpoints/latest_checkpointed_iteration.txt"
_LARGE_BYTES = 2**24


@dataclass(frozen=True)
class Origin:
    """What a run trains. `identity` has a digest of each thing that a resumed run must share with it.

    `objective` is the record of objective.py, which format 1 lacks. The rest is for an export.
    """

    model_path: str
    trust_remote_code: bool
    identity: dict[str, str]
    compute_dtype: str = "float32"  # the saver knows the devices
    expert_format: str | None = None
    template_kwargs: dict[str, object] = dataclasses.field(default_factory=dict)
    lora_rank: int = 0
    lora_alpha: int = 0
    has_plain_base: bool = True  # whether the weights under an adapter are those of model_path
    load_in_4bit: bool = False
    hidden_template_kwargs: list[str] = dataclasses.field(default_factory=list)  # names whose values are not stored
    objective: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """`lineage` has the step and the score of this checkpoint and of the kept ones that led to it, oldest first."""

    step: int
    origin: Origin
    sampler: str
    sizes: dict[str, int]  # of its files, in bytes
    lineage: list[tuple[int, float | None]]
    weights_id: str = ""  # random, since two runs of one config may differ in nothing else that is cheap to read
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # SHA-256 of its files; none in format 1
    format_version: int = FORMAT_VERSION

    @property
    def roles(self) -> list[str]:
        """The models whose weights it has."""
        return [role for role in ("actor", "critic") if f"{role}/.metadata" in self.sizes]


@dataclass(frozen=True)
class Slot:
    """Where a save writes: a new folder, or another sampler in that of the latest checkpoint."""

    step: int
    sampler: str
    is_new: bool

    @property
    def needs_weights(self) -> bool:
        return self.is_new and self.step > 0


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._folders = StepFolders(folder)

    def latest_step(self) -> int | None:
        text = self.folder.read(POINTER)
        if text is not None and not text.strip().isdecimal():
            raise UsageError(f"{self.folder.url}/{POINTER} must hold the number of a step, not {text!r:.40}")
        return None if text is None else int(text)

    def steps(self) -> list[int]:
        """Of all folders, also those of failed saves."""
        return self._folders.steps()

    def weights_url(self, step: int, role: str = "actor") -> str:
        return self._url(step, role)

    def groups(self, of: Manifest | Slot) -> str:
        return f"{folder_of(of.step)}/{of.sampler}/groups/"

    def open(self, step: int) -> Manifest:
        """Raise UsageError unless every file has its size, and all but `large_files` have their checksums."""
        manifest = self.manifest(step)
        found = self.folder.sizes(folder_of(step))
        for name, size in manifest.sizes.items():
            with self._reading(step, name):
                if found.get(name) != size:
                    raise ValueError(f"it has {found.get(name, 0):,} of {size:,} bytes")
        verify_files(self._stored(manifest, [name for name in manifest.sizes if not _is_large(manifest, name)]))
        return manifest

    def large_files(self, manifest: Manifest, roles: list[str]) -> list[StoredFile]:
        """Return the shards that `open` has not read. Whoever loads them verifies them first, on all its nodes."""
        names = [name for name in manifest.sizes if _is_large(manifest, name)]
        return self._stored(manifest, [name for name in names if name.partition("/")[0] in roles])

    def best_step(self) -> int | None:
        """Of those that led to the latest, whose weights may be damaged."""
        return None if (latest := self.latest_step()) is None else _best(self._surviving(self.manifest(latest)))

    def adopt(self) -> int | None:
        """Where there is no pointer, points to the last checkpoint that has a manifest, such as one that was copied."""
        steps = [step for step in self.steps() if self._folders.is_finished(step)]
        if steps:
            self.folder.write(POINTER, str(steps[-1]))
        return max(steps, default=None)

    def sampler_state(self, manifest: Manifest) -> SamplerState:
        with self._reading(manifest.step, f"{manifest.sampler}/state.json") as name:
            state = SamplerState.from_json(json.loads(self.folder.read(name) or ""))
        with self._reading(manifest.step, f"{manifest.sampler}/pass_rates.jsonl") as name:
            lines = (self.folder.read(name) or "").splitlines()
            return dataclasses.replace(state, tasks=[TaskRecord(**json.loads(line)) for line in lines])

    def set_later_aside(self) -> None:
        """After the user has gone back, move this run's checkpoints beyond the pointer out of the new ones' way."""
        latest = self.latest_step()
        later = [step for step in self.steps() if latest is not None and step > latest]
        own = [step for step in later if self._folders.is_own(step) and self._folders.is_finished(step)]
        if own:
            self._folders.set_aside(own)

    def begin(self, step: int) -> Slot:
        """Make room for a save, without deleting anything but what a failed one left."""
        self.set_later_aside()
        if step == self.latest_step():
            numbers = [int(name.removeprefix("sampler_")) for name in self._samplers(step)]
            return Slot(step, f"sampler_{max(numbers, default=0) + 1}", is_new=False)
        self._folders.claim(step)
        return Slot(step, "sampler_1", is_new=True)

    def discard(self, slot: Slot) -> None:
        """Delete what was written for a slot whose commit has not begun."""
        if slot.is_new:
            self._folders.remove(slot.step)
        else:
            self._folders.remove_sampler(slot.step, slot.sampler)

    def commit(
        self,
        slot: Slot,
        origin: Origin,
        state: SamplerState,
        score: float | None,
        keep: int | None,
        written: Mapping[str, str] | None = None,
    ) -> None:
        """Make the checkpoint count, and then delete all but the last `keep` checkpoints and the best.

        `written` has the checksums that the ranks took as they wrote, by URL. Any other file is read for its checksum.
        """
        name, latest = folder_of(slot.step), self.latest_step()
        before = None if latest is None else self.manifest(latest)
        records = sorted(state.tasks, key=lambda record: record.task_index)
        lines = "".join(json.dumps(record._asdict()) + "\n" for record in records)
        self.folder.write(f"{name}/{slot.sampler}/pass_rates.jsonl", lines)
        rest = dataclasses.asdict(dataclasses.replace(state, tasks=[]))
        self.folder.write(f"{name}/{slot.sampler}/state.json", json.dumps(rest))

        sizes, checksums = self._new_files(slot, written or {})
        weights_id = secrets.token_hex(8)
        if before and not slot.is_new:  # from the first save, or damage since then would pass as whole
            sizes |= {file: size for file, size in before.sizes.items() if WEIGHTS_FILE.fullmatch(file)}
            checksums |= {file: own for file, own in before.checksums.items() if WEIGHTS_FILE.fullmatch(file)}
            weights_id = before.weights_id
        if slot.step and "actor/.metadata" not in sizes:
            raise RunError(f"the weights are not in {self.weights_url(slot.step)}; every node must reach that folder")

        scores = dict(self._surviving(before) if before else ())
        scores[slot.step] = scores.get(slot.step) if score is None else score
        kept = {*list(scores)[-(keep or len(scores)) :], _best(list(scores.items()))}
        lineage = [entry for entry in scores.items() if entry[0] in kept]
        manifest = Manifest(slot.step, origin, slot.sampler, sizes, lineage, weights_id, checksums)
        values = json.loads(json.dumps(dataclasses.asdict(manifest)))  # as a reader will have them
        self.folder.write(f"{name}/{MANIFEST}", json.dumps(values | {"checksum": digest_of(values)}, indent=1))
        self.folder.write(POINTER, str(slot.step))
        try:
            self._prune(manifest, scores.keys() - kept)
        except RunError as error:
            log.warning("An old checkpoint stays: %s", error)

    def _new_files(self, slot: Slot, written: Mapping[str, str]) -> tuple[dict[str, int], dict[str, str]]:
        """Return the size and the checksum of each file of this save.

        A group is left out: its archive has checksums, and a damaged one is generated again.
        """
        found = self.folder.sizes(folder_of(slot.step))
        urls = {file: self._url(slot.step, file) for file in found}
        missing = written.keys() - urls.values()
        if missing:
            raise RunError(f"{min(missing)} was written and is not there; every node must reach that folder")
        sampler_files = (f"{slot.sampler}/state.json", f"{slot.sampler}/pass_rates.jsonl")
        files = [file for file in found if file in sampler_files or (slot.is_new and WEIGHTS_FILE.fullmatch(file))]
        checksums = {file: written.get(urls[file]) or checksum_of(urls[file]) for file in files}
        return {file: found[file] for file in files}, checksums

    def _surviving(self, manifest: Manifest) -> list[tuple[int, float | None]]:
        """Of its lineage, which later saves or the user may have pruned."""
        steps = self.steps()
        return [entry for entry in manifest.lineage if entry[0] in steps and self._folders.is_finished(entry[0])]

    def _prune(self, latest: Manifest, old: set[int]) -> None:
        """Delete the `old` steps, the samplers that `latest` replaces, and what failed saves have left."""
        if self._folders.is_own(latest.step):
            for sampler in set(self._samplers(latest.step)) - {latest.sampler}:
                self._folders.remove_sampler(latest.step, sampler)
        for step in set(self.steps()) - dict(latest.lineage).keys():
            if step in old or not self._folders.is_finished(step):
                self._folders.remove(step)

    def _samplers(self, step: int) -> list[str]:
        return [name for name in self.folder.names(folder_of(step)) if re.fullmatch(r"sampler_\d+", name)]

    def _stored(self, manifest: Manifest, names: list[str]) -> list[StoredFile]:
        advice = self._advice(manifest.step)
        return [StoredFile(self._url(manifest.step, name), manifest.checksums.get(name), advice) for name in names]

    def _url(self, step: int, name: str) -> str:
        return f"{self.folder.url}/{folder_of(step)}/{name}"

    def manifest(self, step: int) -> Manifest:
        """Read the manifest alone, without checking the files that it lists."""
        with self._reading(step, MANIFEST) as name:
            if (text := self.folder.read(name)) is None:
                raise ValueError("there is no such file, as after a save that did not finish")
            values = json.loads(text)
            version = values["format_version"]
            if version > FORMAT_VERSION:
                raise UsageError(f"{self.folder.url}/{name} has format {version}; upgrade verl_lite")
            checksum = values.pop("checksum", None)
            if (checksum or version > 1) and checksum != digest_of(values):
                raise ValueError("its bytes are not those that were saved")
            lineage = [(int(number), score) for number, score in values["lineage"]]
            sizes = {file: int(size) for file, size in values["sizes"].items()}
            if values["step"] != step:
                raise ValueError(f"it is of step {values['step']}")
            origin, weights_id = Origin(**values["origin"]), str(values.get("weights_id", ""))
            checksums = values.get("checksums", {})
            return Manifest(step, origin, str(values["sampler"]), sizes, lineage, weights_id, checksums, version)

    @contextlib.contextmanager
    def _reading(self, step: int, file: str) -> Iterator[str]:
        try:
            yield f"{folder_of(step)}/{file}"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise UsageError(f"{self._url(step, file)} is missing or damaged: {cause}{self._advice(step)}") from error

    def _advice(self, damaged_step: int) -> str:
        if damaged_step != self.latest_step():
            return ""
        earlier = [step for step in self.steps() if step < damaged_step]
        previous = next(filter(self._folders.is_finished, reversed(earlier)), None)
        return "" if previous is None else f". To go back to the one before, write {previous} into {POINTER}"


def _is_large(manifest: Manifest, name: str) -> bool:
    return name.endswith(".distcp") and manifest.sizes[name] > _LARGE_BYTES


def _best(lineage: list[tuple[int, float | None]]) -> int | None:
    """The latest of those with the highest score."""
    scored = [(score, step) for step, score in lineage if score is not None and step]
    return max(scored)[1] if scored else None
