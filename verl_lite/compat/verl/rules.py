"""Translates those of verl's keys whose meaning depends on other keys. Two files beside this have further rules."""

import logging
from typing import Literal

import fsspec

from verl_lite.algo.estimator import BUILT_IN_ESTIMATORS
from verl_lite.compat.verl import algorithm_rules, backend_rules
from verl_lite.compat.verl.keys import MODEL, REF, ROLLOUT, TURNS
from verl_lite.compat.verl.line import CommandLine
from verl_lite.config.defaults import default_values
from verl_lite.config.keys import leaves
from verl_lite.config.parse import parse
from verl_lite.config.schema import Count
from verl_lite.reward.function import MODEL as REWARD_MODEL
from verl_lite.reward.function import VERL

log = logging.getLogger(__name__)
# verl's defaults, where the preset cannot hold them because they count only beside another key.
_TOOL_LIMITS = {"agent.max_observation_chars": 256, "agent.max_turn_calls": 1}
_CRITIC_DEFAULTS = {"optim.weight_decay": 0.01, "optim.betas": [0.9, 0.999], "model.lora_rank": 0}
_LATEST_FILE = "latest_checkpointed_iteration.txt"


def reconcile(line: CommandLine) -> None:
    """Give verl's meaning to the keys that both have. verl ignores those that are unused, and we would refuse them."""
    defaults = dict(leaves(default_values()))
    unused: list[str] = []
    estimator = line.get("algorithm.adv_estimator")
    # A plug-in estimator may take any of these keys, so it keeps those that the user set. The preset's division by the
    # deviation is only meant for GRPO.
    normalising = "algorithm.norm_adv_by_std_in_grpo"
    is_built_in = str(estimator) in BUILT_IN_ESTIMATORS
    if estimator not in ("grpo", "gdpo") and (is_built_in or normalising not in line.given):
        unused += [normalising]
    if is_built_in and estimator != "gae":
        unused += ["algorithm.lam", *(key for key in defaults if key.startswith("critic."))]
        if estimator not in ("reinforce_plus_plus", "turn_grpo"):
            unused += ["algorithm.gamma"]
    if not line.get("algorithm.kl_reward_coef"):
        unused += ["algorithm.kl_penalty"]
    for role in ("actor", "critic"):
        if line.get(f"{role}.optim.lr_scheduler_type") == "constant":
            unused += [f"{role}.optim.min_lr_ratio"]
    if not (line.get("model.lora_rank") or line.get("model.lora_adapter_path")):
        unused += ["model.lora_alpha", "model.target_modules", "model.exclude_modules"]
    elif "actor.freeze_router" not in line.given:
        line.set("actor.freeze_router", True)
    for key in dict.fromkeys(unused):
        if key in line.given:
            line.idle.append(key)
        line.set(key, defaults[key])

    batch = line.get("data.train_batch_size")
    mini_batch = line.get("actor.ppo_mini_batch_size")
    if "actor.ppo_mini_batch_size" not in line.given and isinstance(batch, int) and batch < (mini_batch or 0):
        line.set("actor.ppo_mini_batch_size", None)
    if line.get("trainer.max_actor_ckpt_to_keep") in (-1, 0):
        line.set("trainer.max_actor_ckpt_to_keep", None)
    if not (line.get("reward.fn") or line.get("agent.env") or "reward.fn" in line.given):
        line.set("reward.fn", VERL)
        line.idle += [f"reward_kwargs.{name}" for name in line.get("reward.kwargs") or ()]
        line.set("reward.kwargs", {})
    if line.get("algorithm.adv_estimator") == "gae":
        _compare_critic(line)


def _nulls(line: CommandLine) -> None:
    """In verl, null leaves each of these at its default."""
    defaults = dict(leaves(default_values()))
    names = ("lr_warmup_steps", "lr_warmup_steps_ratio", "lr_scheduler_type", "min_lr_ratio")
    for key in ["actor.ppo_epochs", *(f"{role}.optim.{name}" for role in ("actor", "critic") for name in names)]:
        if line.get(key) is None:
            line.set(key, defaults[key])


def _paths(line: CommandLine) -> None:
    for key in (f"{MODEL}.tokenizer_path", "critic.model.tokenizer_path", f"{REF}.model.path"):
        allowed = [line.get("model.path")]
        if key.startswith("critic."):
            allowed.append(line.get("critic.model.path"))
        path = line.unread.get(key)
        if path not in (None, False, *allowed):
            line.refuse(key, path, "The tokenizer and the reference are those of the model's own folder")


def _reward(line: CommandLine) -> None:
    sections = "custom_reward_function", "reward.custom_reward_function"
    for section in sections:
        key = f"{section}.path"
        path = line.take(key, str)
        if path:
            names = [line.take(f"{either}.name", str) for either in sections]
            name = next(filter(None, names), "compute_score")
            if not path.endswith(".py"):
                line.refuse(key, path, "Give the path of a .py file")
            line.set("reward.fn", f"{path.removeprefix('file://')}:{name}", source=key)
            return


def _reward_model(line: CommandLine) -> None:
    """Beside a reward function, verl's reward model is a judge that the function calls."""
    for section in ("reward.reward_model", "reward_model"):
        switch = f"{section}.enable"
        if not line.take(switch, bool):
            continue
        if line.get("reward.fn") not in (None, REWARD_MODEL):
            line.refuse(switch, True, "A reward function cannot call the model: serve it, and see reward.judge")
            return
        path = line.take(f"{section}.model_path", str) or line.take(f"{section}.model.path", str)
        line.set("reward.fn", REWARD_MODEL, source=switch)
        line.set("reward.model.path", path, source=switch)
        if line.get("trainer.n_gpus_per_node") != 0 and not line.was_typed("reward.model.device"):
            line.set("reward.model.device", "cuda")


def _warm_up(line: CommandLine) -> None:
    """In verl, the ratio decides unless the number of steps is above 0."""
    for role in ("actor", "critic"):
        steps_key = f"{role}.optim.lr_warmup_steps"
        ratio_key = f"{steps_key}_ratio"
        if line.get(steps_key) == -1:
            line.set(steps_key, 0)
        if line.get(steps_key) and line.get(ratio_key):
            line.set(ratio_key, 0.0)
            line.idle.append(ratio_key)


def _trackers(line: CommandLine) -> None:
    """verl's tracker `file` writes the metrics as JSON lines, which every run folder has."""
    names = line.get("trainer.logger")
    names = names if isinstance(names, list) else [names]
    if "file" in names:
        line.set("trainer.logger", [name for name in names if name != "file"])


def _validation(line: CommandLine) -> None:
    key = f"{ROLLOUT}.val_kwargs.do_sample"
    if line.take(key, bool) is False:
        line.set("rollout.val_kwargs.temperature", 0.0, source=key)


def _lengths(line: CommandLine) -> None:
    key = f"{ROLLOUT}.max_model_len"
    limit = line.unread.get(key)
    if limit is not None:
        needed = sum(
            parse(int, line.get(name), name) for name in ("data.max_prompt_length", "data.max_response_length")
        )
        if parse(int, limit, key) < needed:
            line.refuse(key, limit, f"It would cut episodes of up to {needed} tokens: lower data.max_response_length")


def _truncation(line: CommandLine) -> None:
    key = "data.truncation"
    side = line.unread.get(key)
    if side in (None, "error") or line.unread.get("data.filter_overlong_prompts"):
        return
    if side == "left":
        line.set("data.long_prompts", "keep_end", source=key)
        del line.unread[key]
    else:
        line.refuse(key, side, "A prompt keeps its end, where the reply begins: use left")


def _tools(line: CommandLine) -> None:
    key = f"{ROLLOUT}.agent.default_agent_loop"
    loop = line.take(key, str)
    if loop not in (None, "single_turn_agent", "tool_agent"):
        line.refuse(key, loop, "Use tool_agent, or write the loop as agent.env or agent.command")
    is_on = loop == "tool_agent" or line.unread.get(f"{TURNS}.enable") is not False
    path = line.take(f"{TURNS}.tool_config_path", str) if is_on else None
    if path:
        line.take(f"{TURNS}.enable", bool)
        line.set("agent.tools", [*parse(list[str], line.get("agent.tools"), "agent.tools"), f"verl:{path}"])
        for our_key, default in _TOOL_LIMITS.items():
            if our_key not in line.given:
                line.set(our_key, default)
    if line.get("agent.tools") or line.get("agent.env") or line.get("agent.harness"):
        _turn_limit(line)


def _turn_limit(line: CommandLine) -> None:
    """Take the tightest of verl's three limits. After the last user turn, the model has one more."""
    extra_turns = {f"{TURNS}.max_assistant_turns": 0, f"{TURNS}.max_turns": 0, f"{TURNS}.max_user_turns": 1}
    limits = []
    for key, extra in extra_turns.items():
        turns = line.take(key, Count)
        if turns:
            limits.append((turns + extra, key))
    if limits:
        max_turns, key = min(limits)
        line.set("agent.max_turns", max_turns, source=key)


def _actor_key(name: str) -> str:
    """Return our key that decides the critic's setting `name`."""
    return name if name.startswith("model.") else f"actor.{name}"


def _critic(line: CommandLine) -> None:
    """Refuse a setting of the critic that differs from the actor's, where the two share it here."""
    if line.get("algorithm.adv_estimator") != "gae":
        return
    if line.take("critic.enable", bool) is False:
        line.refuse("critic.enable", False, "algorithm.adv_estimator=gae needs a critic")
    adapters = ("model.lora_alpha", "model.target_modules") if line.get("model.lora_rank") else ()
    for name in ("ppo_mini_batch_size", "loss_agg_mode", *_CRITIC_DEFAULTS, *adapters):
        value = line.unread.pop(f"critic.{name}", None)
        actor_value = line.get(_actor_key(name))
        if value not in (None, actor_value):
            line.refuse(f"critic.{name}", value, f"The critic has the actor's, which is {actor_value}")


def _compare_critic(line: CommandLine) -> None:
    """Warn where the critic takes a value from the actor that is not verl's default for a critic."""
    for name, default in _CRITIC_DEFAULTS.items():
        actor_value = line.get(_actor_key(name))
        if f"critic.{name}" not in line.given and actor_value != default:
            log.warning("The critic has the actor's %s, %s. In verl it would have %s.", name, actor_value, default)


def _resuming(line: CommandLine) -> None:
    """Refuse the ways of resuming that would not do here what they do in verl."""
    has_mode = "trainer.resume_mode" in line.unread
    mode = line.take("trainer.resume_mode", Literal["auto", "disable", "resume_path"], "auto")
    folder = line.get("trainer.run_dir")
    project = line.get("trainer.project_name")
    name = line.get("trainer.experiment_name")
    if mode == "resume_path" and not line.get("trainer.resume_from_path"):
        line.refuse("trainer.resume_mode", mode, "It needs trainer.resume_from_path")
    is_verl_script = line.was_typed(f"{MODEL}.path") or has_mode
    if mode != "resume_path" and is_verl_script and line.get("trainer.resume_from_path"):
        line.set("trainer.resume_from_path", None)  # verl reads it only in that mode.
        line.idle.append("trainer.resume_from_path")
    run_dir = folder or (name and f"runs/{project}/{name}")
    pointers = [f"{run_dir}{job}/checkpoints/{_LATEST_FILE}" for job in ("", "/job_0")]
    if mode == "disable" and run_dir and any(map(_exists, pointers)):
        line.refuse("trainer.resume_mode", mode, f"{run_dir} has a checkpoint: remove it, or choose another folder")
    if "trainer.default_local_dir" in line.given and folder and _exists(f"{folder}/{_LATEST_FILE}"):
        line.refuse("trainer.default_local_dir", folder, "It has verl's checkpoints, which cannot be resumed here")


def _exists(url: str) -> bool:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        return bool(filesystem.exists(path))
    except (ImportError, ValueError, OSError):  # Opening the run folder will say what is wrong with it.
        return False


# These read the keys that the table in keys.py marks as `Derived`. A rule may read what one before it has set.
RULES = (
    _nulls,
    backend_rules.engine,
    backend_rules.trainer,
    backend_rules.decay,
    backend_rules.megatron_adapters,
    backend_rules.ray_variables,
    algorithm_rules.estimator,
    algorithm_rules.rollout_correction,
    algorithm_rules.kl_in_the_loss,
    algorithm_rules.kl_in_the_reward,
    algorithm_rules.clipping,
    algorithm_rules.overlong_penalty,
    algorithm_rules.filter_metric,
    algorithm_rules.distillation,
    algorithm_rules.loss,
    _paths,
    _reward,
    _reward_model,
    _warm_up,
    _trackers,
    _validation,
    _lengths,
    _truncation,
    _tools,
    _critic,
    _resuming,
)
