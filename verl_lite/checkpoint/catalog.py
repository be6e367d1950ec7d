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
from collections.abc import Iterator
from dataclasses import dataclass

from verl_lite.errors import RunError, UsageError
from verl_lite.observe.run_folder import RunFolder
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.state import SamplerState

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
POINTER = "checkpoints/latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Origin:
    """What a run trains. `identity` has a digest of each thing that a resumed run must share with it.

    The rest is for an export, and is as it was when the checkpoint was saved: a resumed run may change it.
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


@dataclass(frozen=True)
class Manifest:
    """`lineage` has the step and the score of this checkpoint and of the kept ones that led to it, oldest first."""

    step: int
    origin: Origin
    sampler: str
    sizes: dict[str, int]  # of its files, in bytes
    lineage: list[tuple[int, float | None]]
    weights_id: str = ""  # random, since two runs of one config may differ in nothing else that is cheap to read
    format_version: int = FORMAT_VERSION

    @property
    def roles(self) -> list[str]:
        """The models whose weights it has."""
        return [role for role in ("actor", "critic") if f"{role}/.metadata" in self.sizes]


@dataclass(frozen=True)
class Slot:
    """Where a save writes. Step 0 needs no weights, and neither does a step that has a checkpoint."""

    step: int
    sampler: str
    needs_weights: bool


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def latest_step(self) -> int | None:
        text = self.folder.read(POINTER)
        if text is not None and not text.strip().isdecimal():
            raise UsageError(f"{self.folder.url}/{POINTER} must hold the number of a step, not {text!r:.40}")
        return None if text is None else int(text)

    def steps(self) -> list[int]:
        """Of all folders, also those of failed saves."""
        names = self.folder.names("checkpoints")
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"global_step_(\d+)", name)))

    def weights_url(self, step: int, role: str = "actor") -> str:
        return f"{self.folder.url}/{_name(step)}/{role}"

    def groups(self, of: Manifest | Slot) -> str:
        return f"{_name(of.step)}/{of.sampler}/groups/"

    def open(self, step: int) -> Manifest:
        """Raises UsageError unless every file is whole."""
        manifest = self._manifest(step)
        found = self.folder.sizes(_name(step))
        for name, size in manifest.sizes.items():
            with self._reading(step, name):
                if found.get(name) != size:
                    raise ValueError(f"it has {found.get(name, 0):,} of {size:,} bytes")
        return manifest

    def best_step(self) -> int | None:
        """Of those that led to the latest, whose weights may be damaged."""
        return None if (latest := self.latest_step()) is None else _best(self._surviving(self._manifest(latest)))

    def adopt(self) -> int | None:
        """Where there is no pointer, points to the last checkpoint that has a manifest, such as one that was copied."""
        steps = [step for step in self.steps() if self.folder.read(f"{_name(step)}/manifest.json") is not None]
        if steps:
            self.folder.write(POINTER, str(steps[-1]))
        return max(steps, default=None)

    def sampler_state(self, manifest: Manifest) -> SamplerState:
        with self._reading(manifest.step, f"{manifest.sampler}/state.json") as name:
            state = SamplerState.from_json(json.loads(self.folder.read(name) or ""))
        with self._reading(manifest.step, f"{manifest.sampler}/pass_rates.jsonl") as name:
            lines = (self.folder.read(name) or "").splitlines()
            return dataclasses.replace(state, tasks=[TaskRecord(**json.loads(line)) for line in lines])

    def begin(self, step: int) -> Slot:
        """Clears what a failed save left."""
        if step == self.latest_step():
            slot = Slot(step, f"sampler_{int(self._manifest(step).sampler.removeprefix('sampler_')) + 1}", False)
        else:
            slot = Slot(step, "sampler_1", step > 0)
        self.discard(slot)
        return slot

    def discard(self, slot: Slot) -> None:
        """Of a slot whose commit has not begun."""
        self._remove(slot.step) if slot.needs_weights else self.folder.remove(f"{_name(slot.step)}/{slot.sampler}")

    def commit(self, slot: Slot, origin: Origin, state: SamplerState, score: float | None, keep: int | None) -> None:
        """Then deletes all but the last `keep` checkpoints and the best."""
        name, latest = _name(slot.step), self.latest_step()
        before = None if latest is None else self._manifest(latest)
        records = sorted(state.tasks, key=lambda record: record.task_index)
        lines = "".join(json.dumps(record._asdict()) + "\n" for record in records)
        self.folder.write(f"{name}/{slot.sampler}/pass_rates.jsonl", lines)
        rest = dataclasses.asdict(dataclasses.replace(state, tasks=[]))
        self.folder.write(f"{name}/{slot.sampler}/state.json", json.dumps(rest))

        scores = dict(self._surviving(before) if before else ())
        scores[slot.step] = scores.get(slot.step) if score is None else score
        lineage = list(scores.items())
        kept = {*list(scores)[-(keep or len(scores)) :], _best(lineage)}
        # A group is left out: its archive has checksums, and a damaged one is generated again.
        own = re.compile(rf"(actor|critic)/.*|{slot.sampler}/[^/]*")
        sizes = {file: size for file, size in self.folder.sizes(name).items() if own.fullmatch(file)}
        if slot.step and "actor/.metadata" not in sizes:
            raise RunError(f"the weights are not in {self.weights_url(slot.step)}; every node must reach that folder")
        if before and before.step == slot.step:  # or damage since the first save would pass as whole
            sizes |= {file: size for file, size in before.sizes.items() if file.startswith(("actor/", "critic/"))}
        weights_id = before.weights_id if before and before.step == slot.step else secrets.token_hex(8)
        manifest = Manifest(slot.step, origin, slot.sampler, sizes, [e for e in lineage if e[0] in kept], weights_id)
        self.folder.write(f"{name}/manifest.json", json.dumps(dataclasses.asdict(manifest), indent=1))
        self.folder.write(POINTER, str(slot.step))
        try:
            self._prune(manifest, scores.keys() - kept)
        except RunError as error:
            log.warning("An old checkpoint stays: %s", error)

    def _surviving(self, manifest: Manifest) -> list[tuple[int, float | None]]:
        """Of its lineage, which later saves or the user may have pruned."""
        steps = self.steps()
        return [entry for entry in manifest.lineage if entry[0] in steps]

    def _prune(self, latest: Manifest, old: set[int]) -> None:
        """A whole checkpoint of another lineage stays, as after going back to an earlier step."""
        for name in self.folder.names(_name(latest.step)):
            if name.startswith("sampler_") and name != latest.sampler:
                self.folder.remove(f"{_name(latest.step)}/{name}")
        for step in set(self.steps()) - dict(latest.lineage).keys():
            if step in old or self.folder.read(f"{_name(step)}/manifest.json") is None:
                self._remove(step)

    def _manifest(self, step: int) -> Manifest:
        with self._reading(step, "manifest.json") as name:
            if (text := self.folder.read(name)) is None:
                raise ValueError("there is no such file, as after a save that did not finish")
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self.folder.url}/{name} has format {values['format_version']}; upgrade verl_lite")
            lineage = [(int(number), score) for number, score in values["lineage"]]
            sizes = {file: int(size) for file, size in values["sizes"].items()}
            if values["step"] != step:
                raise ValueError(f"it is of step {values['step']}")
            origin, weights_id = Origin(**values["origin"]), str(values.get("weights_id", ""))
            return Manifest(step, origin, str(values["sampler"]), sizes, lineage, weights_id)

    @contextlib.contextmanager
    def _reading(self, step: int, file: str) -> Iterator[str]:
        try:
            yield f"{_name(step)}/{file}"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            earlier = [other for other in self.steps() if other < step] if step == self.latest_step() else []
            advice = f". To go back to the one before, write {earlier[-1]} into {POINTER}" if earlier else ""
            cause = error if type(error) is ValueError else repr(error)
            raise UsageError(
                f"{self.folder.url}/{_name(step)}/{file} is missing or damaged: {cause}{advice}"
            ) from error

    def _remove(self, step: int) -> None:
        self.folder.remove(f"{_name(step)}/manifest.json")  # first, so that no part of it passes as whole
        self.folder.remove(_name(step))


def _best(lineage: list[tuple[int, float | None]]) -> int | None:
    """The latest of those with the highest score."""
    scored = [(score, step) for step, score in lineage if score is not None and step]
    return max(scored)[1] if scored else None


def _name(step: int) -> str:
    return f"checkpoints/global_step_{step}"
