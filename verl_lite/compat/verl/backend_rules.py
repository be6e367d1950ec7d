"""Lets a script for another trainer or engine run on FSDP2 and vLLM, where that changes nothing that is learned."""

import logging
import os

from verl_lite.compat.verl.keys import ACTOR, MODEL, ROLLOUT
from verl_lite.compat.verl.line import CommandLine
from verl_lite.config.parse import parse
from verl_lite.config.schema import Count, Natural, NonNegative
from verl_lite.core.plugins import is_import_path, is_plugin

log = logging.getLogger(__name__)
_ENGINES = {"vllm": "auto", "hf": "torch", "auto": "auto", "torch": "torch"}
_OTHER_ENGINES = {"sglang": "SGLang", "trtllm": "TensorRT-LLM"}
_OTHER_TRAINERS = {"megatron": "Megatron", "veomni": "VeOmni", "torchtitan": "torchtitan"}
_DEFAULT_SCHEDULES = {"veomni": "cosine", "torchtitan": "linear"}  # The others keep the rate constant.
_RAY_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars."
_VARIABLES_OF_VERL = ("VERL_", "TRANSFER_QUEUE_", "HCCL_", "ASCEND_", "VLLM_ASCEND_", "VLLM_USE_V1", "NVTE_", "SGLANG_")


def engine(line: CommandLine) -> None:
    key = f"{ROLLOUT}.name"
    name = line.take(key, str)
    if name in _OTHER_ENGINES:
        log.info("The script names %s. vLLM samples in its place, from the same distribution.", _OTHER_ENGINES[name])
        name = "vllm"
    if name in _ENGINES:
        line.set("rollout.name", _ENGINES[name], source=key)
    elif name and (is_plugin(name) or is_import_path(name)):
        line.set("rollout.name", name, source=key)
    elif name:
        line.refuse(key, name, f"It must be one of {', '.join([*_ENGINES, *_OTHER_ENGINES])}, or FILE.py:NAME")


def trainer(line: CommandLine) -> None:
    chosen = [line.unread.get(key) for key in ("model_engine", f"{ACTOR}.strategy")]
    for name, title in _OTHER_TRAINERS.items():
        if name in chosen or any(f".{name}." in key for key in line.unread):
            log.info("The script is for %s. FSDP2 trains in its place, and the memory plan splits the model.", title)
            _default_schedule(line, _DEFAULT_SCHEDULES.get(name))
    for key in (
        f"{ACTOR}.router_replay.mode",
        f"{ACTOR}.megatron.router_replay.mode",
        f"{ACTOR}.veomni.router_replay.mode",
    ):
        if line.unread.get(key) == "R3":
            line.set("rollout.enable_rollout_routing_replay", bool(line.take(key, str)), source=key)


def _default_schedule(line: CommandLine, schedule: str | None) -> None:
    roles = ["actor", "critic"] if line.get("algorithm.adv_estimator") == "gae" else ["actor"]
    for key in (f"{role}.optim.lr_scheduler_type" for role in roles):
        if schedule and key not in line.given:
            line.set(key, schedule)


def decay(line: CommandLine) -> None:
    """Read the keys that count only if the rate falls. Megatron gives the last rate, where FSDP gives its share."""
    for role, ours in ((ACTOR, "actor"), ("critic", "critic")):
        if line.get(f"{ours}.optim.lr_scheduler_type") == "constant":
            continue
        for key in (f"{role}.optim.min_lr", f"{role}.optim.lr_min"):
            if key in line.unread:
                rate = parse(float, line.get(f"{ours}.optim.lr"), f"{ours}.optim.lr")
                line.set(f"{ours}.optim.min_lr_ratio", line.take(key, NonNegative, 0.0) / (rate or 1), source=key)
        run_steps = line.get("trainer.total_training_steps")
        usual = {"num_cycles": (0.5,), "total_training_steps": (-1, run_steps), "lr_decay_steps": (run_steps,)}
        for name, allowed in usual.items():
            value = line.unread.get(f"{role}.optim.{name}")
            if value not in (None, *allowed):
                line.refuse(f"{role}.optim.{name}", value, "The rate falls once, over all steps of the run")


def megatron_adapters(line: CommandLine) -> None:
    """Megatron's adapters have keys of their own. By default they cover every linear map, with an alpha of 32."""
    key = f"{MODEL}.lora.rank"
    rank = 0 if line.get("model.lora_rank") else line.take(key, Natural)
    if rank:
        line.set("model.lora_rank", rank, source=key)
        line.set("model.lora_alpha", line.take(f"{MODEL}.lora.alpha", Count, 32), source=key)


def ray_variables(line: CommandLine) -> None:
    """A variable that is not verl's own may be one that the user's code reads, so it must reach the workers."""
    for key, value in line.unread.items():
        name = key.removeprefix(_RAY_VARIABLES)
        if name != key and not name.startswith(_VARIABLES_OF_VERL) and os.environ.get(name) != str(value):
            line.refusals.append(f"{key}: Export {name} in the shell. On a cluster, do so before Ray starts.")
