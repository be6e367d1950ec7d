"""Takes the LoRA settings of a run from the adapter that model.lora_adapter_path names."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from verl_lite.config.parse import parse
from verl_lite.config.schema import ADAPTER_WEIGHTS, Count, ModelConfig, Positive
from verl_lite.core.errors import UsageError

log = logging.getLogger(__name__)
_KEY = "model.lora_adapter_path"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# With any of these, peft computes something else than W + (α/r)·B·A.
_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others, such as PiSSA, change the base weights.


def with_adapter_settings(model: ModelConfig) -> ModelConfig:
    """Return the section with the adapter's rank, alpha and maps. As in peft, they take the place of any others."""
    if not model.lora_adapter_path:
        return model
    folder = Path(model.lora_adapter_path).expanduser().absolute()
    try:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        rank = parse(Count, settings["r"], f"{_KEY}: the adapter's r")
        alpha = parse(Positive, settings["lora_alpha"], f"{_KEY}: the adapter's lora_alpha")
        with safe_open(folder / ADAPTER_WEIGHTS, "np") as file:
            names = file.keys()
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UsageError(
            f"{_KEY}: cannot read adapter_config.json and {ADAPTER_WEIGHTS} in {folder}: {error!r}"
        ) from error

    factors = {name: _FACTOR.fullmatch(name) for name in names}
    unsupported = [name for name in _VARIANTS if settings.get(name)]
    unsupported += [name for name, match in factors.items() if not match]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.append(f"init_lora_weights={settings['init_lora_weights']}")
    if not alpha.is_integer():
        unsupported.append(f"lora_alpha={alpha}")
    if unsupported:
        raise UsageError(f"{_KEY}: the adapter has {unsupported[0]}, which is not built. Merge it into the model")
    maps = sorted({match[1] for match in factors.values() if match})
    log.info("%s gives the rank %d, the alpha %d and %d linear maps.", _KEY, rank, alpha, len(maps))
    return replace(
        model,
        lora_adapter_path=str(folder),
        lora_rank=rank,
        lora_alpha=int(alpha),
        target_modules=maps,
        exclude_modules=[],
    )
