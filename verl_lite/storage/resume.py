"""Where a run starts: at its folder's last checkpoint, if that is of the same run."""

import logging
from dataclasses import dataclass, field

from verl_lite.core.errors import UsageError
from verl_lite.schedule.state import SamplerState
from verl_lite.storage.catalog import Checkpoints
from verl_lite.storage.identity import LORA, ORDER, REPLY_FORMAT, TASKS
from verl_lite.storage.manifest import Manifest, Origin
from verl_lite.storage.objective import FILE_OF, network_in_stored_config, objective_changes, objective_in_stored_config

log = logging.getLogger(__name__)
_QUANTIZATION = "model.load_in_4bit"
_FAILED_AT = "checkpoints/stopped_by_error.txt"


@dataclass(frozen=True)
class Start:
    """Where a run starts. The default is step 0 of a new run."""

    manifest: Manifest | None = None  # of the checkpoint that it resumes
    state: SamplerState = field(default_factory=SamplerState)
    has_other_tasks: bool = False  # The tasks or their order have changed, so the sampler starts afresh.

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0


def find_start(checkpoints: Checkpoints, origin: Origin, *, allow_changes: bool) -> Start:
    """Return where the run starts. Raises UsageError if the folder's checkpoint is of a run that differs."""
    step = checkpoints.latest_step()
    if step is None:
        step = checkpoints.adopt()
    if step is None:
        return Start()
    return start_at(checkpoints, checkpoints.open(step), origin, allow_changes=allow_changes)


def start_at(checkpoints: Checkpoints, manifest: Manifest, origin: Origin, *, allow_changes: bool) -> Start:
    """Return the start from one checkpoint. Raises UsageError if it is of a run that differs."""
    step = manifest.step
    changed = _identity_changes(manifest.origin, origin)
    if changed and step == 0:  # Nothing was trained yet, so nothing is lost by starting anew.
        return Start()
    if step > 0:
        changed += _objective_changes(checkpoints, manifest, origin)
    for key in (LORA, _QUANTIZATION):  # These decide which tensors a checkpoint has, so no change can be allowed.
        if key in changed:
            raise UsageError(f"{checkpoints.folder.url} was trained with another {key}. Use another trainer.run_dir")
    if changed and not allow_changes:
        raise UsageError(
            f"{checkpoints.folder.url} has a checkpoint of step {step} that differs from this run in "
            f"{'; '.join(changed)}. Use another trainer.run_dir, with trainer.init_from to start from these weights, "
            "or set trainer.resume_allow_changes=true to go on in this one"
        )
    if changed:
        log.warning("From step %d on, the run differs in %s.", step + 1, "; ".join(changed))

    state = checkpoints.sampler_state(manifest)
    if TASKS in changed or ORDER in changed:
        return Start(manifest, state.for_other_tasks(), has_other_tasks=True)
    return Start(manifest, state)


def _identity_changes(saved: Origin, origin: Origin) -> list[str]:
    """Return the names of what differs in the model, the tasks and their order."""
    saved_identity = {LORA: "", "trainer.init_from": "", REPLY_FORMAT: ""} | saved.identity  # Older ones lack these.
    changed = [key for key, digest in saved_identity.items() if origin.identity.get(key, digest) != digest]
    if saved.load_in_4bit != origin.load_in_4bit:
        changed.append(_QUANTIZATION)
    return changed


def note_failure(checkpoints: Checkpoints) -> None:
    """Record that an error ended the run, so that its code may be repaired before it resumes from where it is now."""
    step = checkpoints.latest_step()
    if step is not None:
        checkpoints.folder.write(_FAILED_AT, _save_id(checkpoints.manifest(step)))


def _save_id(manifest: Manifest) -> str:
    return f"{manifest.step} {manifest.weights_id} {manifest.sampler}"


def _objective_changes(checkpoints: Checkpoints, manifest: Manifest, origin: Origin) -> list[str]:
    """Describe each change that the user has to allow."""
    recorded = manifest.origin.objective
    stored_config = checkpoints.folder.read("config.yaml") or ""
    saved = recorded or objective_in_stored_config(stored_config, origin.objective)
    saved = saved | network_in_stored_config(stored_config, origin.objective.keys() - recorded.keys())
    changes = objective_changes(saved, origin.objective)
    only_files_changed = changes and all(name.startswith(FILE_OF) for name in changes)
    if only_files_changed and checkpoints.folder.read(_FAILED_AT) == _save_id(manifest):
        log.warning("An error stopped the run, so the change in %s is taken as its repair.", "; ".join(changes))
        return []
    return list(changes.values())


def require_same_model(initial: Origin, origin: Origin) -> None:
    """Refuse weights from trainer.init_from, whose origin is `initial`, if they are of another model.

    The only difference that is allowed is to add LoRA adapters to weights that were trained without any.
    """
    if initial.identity["model.path"] != origin.identity["model.path"]:
        raise UsageError(f"trainer.init_from was trained from {initial.model_path}, and model.path is another model")
    if initial.load_in_4bit != origin.load_in_4bit:
        raise UsageError(
            f"trainer.init_from was trained with {_QUANTIZATION}={str(initial.load_in_4bit).lower()}. "
            "Give the same, or export it and make that model.path"
        )
    if initial.lora_rank and initial.identity[LORA] != origin.identity[LORA]:
        raise UsageError(f"trainer.init_from has another {LORA}. Give the same, or export it and make that model.path")
