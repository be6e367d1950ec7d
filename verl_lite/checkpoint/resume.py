"""Where a run starts: at its folder's last checkpoint, if that is of the same run."""

from dataclasses import dataclass, field

from verl_lite.checkpoint.catalog import Checkpoints, Manifest, Origin
from verl_lite.checkpoint.identity import LORA, ORDER, TASKS
from verl_lite.errors import UsageError
from verl_lite.schedule.state import SamplerState

_QUANTIZATION = "model.load_in_4bit"


@dataclass(frozen=True)
class Start:
    manifest: Manifest | None = None
    state: SamplerState = field(default_factory=SamplerState)
    has_other_tasks: bool = False

    @property
    def step(self) -> int:
        return self.manifest.step if self.manifest else 0


def find_start(checkpoints: Checkpoints, origin: Origin, *, allow_changes: bool) -> Start:
    if (step := checkpoints.latest_step()) is None and (step := checkpoints.adopt()) is None:
        return Start()
    manifest = checkpoints.open(step)
    saved = {LORA: "", "trainer.init_from": ""} | manifest.origin.identity
    changed = [key for key, digest in saved.items() if origin.identity.get(key, digest) != digest]
    if manifest.origin.load_in_4bit != origin.load_in_4bit:
        changed.append(_QUANTIZATION)
    if changed and not step:  # nothing was trained yet
        return Start()
    for key in (LORA, _QUANTIZATION):  # these decide which tensors a checkpoint has, so no change can be allowed
        if key in changed:
            raise UsageError(f"{checkpoints.folder.url} was trained with another {key}. Use another trainer.run_dir")
    if changed and not allow_changes:
        raise UsageError(
            f"{checkpoints.folder.url} has a checkpoint of step {step} that was trained with other "
            f"{' and '.join(changed)}. Use another trainer.run_dir, or set trainer.resume_allow_changes=true"
        )
    state = checkpoints.sampler_state(manifest)
    return Start(manifest, state.for_other_tasks(), True) if {TASKS, ORDER} & {*changed} else Start(manifest, state)


def require_same_model(initial: Origin, origin: Origin) -> None:
    """`initial` is that of trainer.init_from. A run without adapters may be given some, and that is all."""
    if initial.identity["model.path"] != origin.identity["model.path"]:
        raise UsageError(f"trainer.init_from was trained from {initial.model_path}, and model.path is another model")
    if initial.load_in_4bit != origin.load_in_4bit:
        raise UsageError(
            f"trainer.init_from was trained with {_QUANTIZATION}={str(initial.load_in_4bit).lower()}. "
            "Give the same, or export it and make that model.path"
        )
    if initial.lora_rank and initial.identity[LORA] != origin.identity[LORA]:
        raise UsageError(f"trainer.init_from has another {LORA}. Give the same, or export it and make that model.path")
