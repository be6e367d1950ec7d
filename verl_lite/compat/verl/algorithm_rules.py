"""Translates those of verl's keys that choose the objective. rules.py has the others."""

import logging
from fnmatch import fnmatchcase
from typing import Any, Literal

from verl_lite.compat.verl.keys import ACTOR, MODEL
from verl_lite.compat.verl.line import CommandLine
from verl_lite.config.parse import parse
from verl_lite.config.schema import Count, NonNegative, Positive
from verl_lite.core.errors import UsageError

log = logging.getLogger(__name__)
# verl's defaults, where the preset cannot hold them because they count only beside another key.
_KL_COEF = 0.001
_CLIP_RATIO = 0.2
_WEIGHT_CAP = 2.0
_KL_NAMES = {"k1": "kl", "k2": "mse", "k3": "low_var_kl"}
_LOSS = "actor.policy_loss.loss_mode"
_AGGREGATION = "actor.loss_agg_mode"
_LOSSES_OF_SEQUENCES = ("gspo", "sapo", "geo_mean")
_THEIR_CORRECTION = "algorithm.rollout_correction"
_OUR_CORRECTION = "algorithm.sampler_correction"
_DISTILLING = "distillation.distillation_loss"


def estimator(line: CommandLine) -> None:
    name = line.get("algorithm.adv_estimator")
    if name in ("grpo_vectorized", "rloo_vectorized"):
        line.set("algorithm.adv_estimator", name.removesuffix("_vectorized"))
    is_verl_script = line.was_typed(f"{MODEL}.path")
    is_teacher_alone = line.unread.get("distillation.enabled") and not _has_task_rewards(line)
    if (
        is_verl_script
        and not is_teacher_alone
        and line.get("rollout.n") == 1
        and line.get("algorithm.adv_estimator") in ("grpo", "rloo")
    ):
        log.warning("With rollout.n=1, %s has no baseline. As in verl, the advantage is the reward itself.", name)
        line.set("algorithm.adv_estimator", "reinforce")
    if name == "gdpo":
        for setting, hint in {"reward_keys": list[str], "reward_weights": list[float]}.items():
            value = line.take(f"algorithm.gdpo_{setting}", hint)
            if value:
                line.set(f"algorithm.adv_kwargs.{setting}", value)


def loss(line: CommandLine) -> None:
    name = line.get(_LOSS)
    if name == "sapo":
        for setting in ("tau_pos", "tau_neg"):
            for key in (f"{ACTOR}.{setting}", f"{ACTOR}.policy_loss.{setting}"):
                value = line.take(key, Positive)
                if value:
                    line.set(f"actor.policy_loss.kwargs.{setting}", value, source=key)
    # verl's own functions for these losses ignore its key, but one that the user has typed under our name holds.
    is_verls_loss = line.was_typed(f"{ACTOR}.policy_loss.loss_mode")
    if name in _LOSSES_OF_SEQUENCES and is_verls_loss and not line.was_typed(_AGGREGATION):
        line.overrule(_AGGREGATION, "seq-mean-token-mean")
    if line.get(_AGGREGATION) != "seq-mean-token-sum-norm":
        return
    key = f"{ACTOR}.loss_scale_factor"
    if key in line.unread:
        line.set("actor.loss_scale_factor", line.take(key, Positive), source=key)


def kl_in_the_loss(line: CommandLine) -> None:
    _switched_coefficient(line, f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", "actor.kl_loss_coef")


def kl_in_the_reward(line: CommandLine) -> None:
    _switched_coefficient(line, "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_reward_coef")
    name = line.get("algorithm.kl_penalty")
    line.set("algorithm.kl_penalty", _KL_NAMES.get(str(name), name))
    if line.get("algorithm.kl_reward_coef"):
        kind = line.take("algorithm.kl_ctrl.type", str, "fixed")
        if kind != "fixed":
            line.refuse("algorithm.kl_ctrl.type", kind, "The coefficient is constant here: use fixed")


def _switched_coefficient(line: CommandLine, switch: str, key: str, our_key: str) -> None:
    """verl has a switch and a coefficient. Here a coefficient of 0 is off."""
    is_on = line.take(switch, bool)
    if is_on:
        source = key if key in line.unread else switch
        line.set(our_key, line.take(key, NonNegative, line.get(our_key) or _KL_COEF), source=source)
    elif is_on is not None:
        line.set(our_key, 0.0, source=switch)


def clipping(line: CommandLine) -> None:
    """In verl, a clip ratio that is set to null takes the value of clip_ratio."""
    shared_ratio = None
    for name in ("clip_ratio_low", "clip_ratio_high"):
        key = f"{ACTOR}.{name}"
        if key not in line.unread:
            continue
        ratio = line.take(key, float)
        if ratio is None:
            shared_ratio = line.take(f"{ACTOR}.clip_ratio", float, default=shared_ratio or _CLIP_RATIO)
            ratio = shared_ratio
        line.set(f"actor.{name}", ratio, source=key)


def overlong_penalty(line: CommandLine) -> None:
    """Only verl's reward manager `dapo` has this penalty. Its limit may differ from that of a response."""
    managers = [line.unread.get(key) for key in ("reward.reward_manager.name", "reward_model.reward_manager")]
    if "dapo" not in managers:
        return
    for section in ("reward.reward_kwargs", "reward_model.reward_kwargs"):
        switch = f"{section}.overlong_buffer_cfg.enable"
        if not line.take(switch, bool):
            continue
        limit = parse(int, line.get("data.max_response_length"), "data.max_response_length")
        buffer_key = f"{section}.overlong_buffer_cfg.len"
        their_buffer = line.take(buffer_key, Count)
        if their_buffer is None:
            raise UsageError(f"{switch} needs {buffer_key}")
        their_limit = line.take(f"{section}.max_resp_len", Count, limit)
        slope = line.take(f"{section}.overlong_buffer_cfg.penalty_factor", NonNegative, 1.0) / their_buffer
        buffer = limit - (their_limit - their_buffer)  # It begins at the same length.
        if buffer > 0 and slope:
            line.set("algorithm.overlong_penalty.buffer_tokens", buffer, source=switch)
            line.set("algorithm.overlong_penalty.factor", slope * buffer, source=switch)


def filter_metric(line: CommandLine) -> None:
    """The default filter compares scores. verl's three names for the reward include the overlong penalty."""
    key = "algorithm.filter_groups.metric"
    metric = line.take(key, str) if line.get("algorithm.filter_groups.enable") else None
    if metric in ("reward", "seq_reward", "seq_final_reward"):
        metric = "reward" if line.get("algorithm.overlong_penalty.buffer_tokens") else "score"
    if metric not in (None, "score"):
        line.set("algorithm.filter_groups.fn", "varied_metric", source=key)
        line.set("algorithm.filter_groups.kwargs.metric", metric, source=key)


def rollout_correction(line: CommandLine) -> None:
    _rejection(line)
    bypass_key = f"{_THEIR_CORRECTION}.bypass_mode"
    if line.take(bypass_key, bool) or line.get(_LOSS) == "bypass_mode":
        if line.get(_LOSS) in ("vanilla", "bypass_mode"):  # Any other loss is the user's choice, and stays.
            loss_type = line.take(f"{_THEIR_CORRECTION}.loss_type", Literal["ppo_clip", "reinforce"], "ppo_clip")
            line.set(_LOSS, "gpg" if loss_type == "reinforce" else "vanilla")
        if line.get(_LOSS) != "gpg":  # The loss's own ratio is then the correction, so verl applies no weights.
            line.set(f"{_OUR_CORRECTION}.bypass", True, source=bypass_key)
            return
    _importance_weights(line)


def _importance_weights(line: CommandLine) -> None:
    old_key = f"{ACTOR}.tis_imp_ratio_cap"
    old_cap = line.take(old_key, float, -1)
    if old_cap > 0:
        line.set(f"{_OUR_CORRECTION}.cap", old_cap, source=old_key)
    key = f"{_THEIR_CORRECTION}.rollout_is"
    if not line.unread.get(key):
        return
    line.set(f"{_OUR_CORRECTION}.level", line.take(key, Literal["token", "sequence"]), source=key)
    threshold_key = f"{key}_threshold"
    limits = _numbers(line.unread.pop(threshold_key, _WEIGHT_CAP), threshold_key)
    if len(limits) == 1:
        line.set(f"{_OUR_CORRECTION}.cap", limits[0], source=key)
    else:
        line.set(f"{_OUR_CORRECTION}.bounds", limits, source=key)
    line.set(f"{_OUR_CORRECTION}.normalise", line.take(f"{key}_batch_normalize", bool, False), source=key)


def _rejection(line: CommandLine) -> None:
    key = f"{_THEIR_CORRECTION}.rollout_rs"
    if not line.unread.get(key):
        return
    names = [name.strip() for name in line.take(key, str).split(",")]
    threshold_key = f"{key}_threshold"
    thresholds = str(line.unread.pop(threshold_key, None)).split(",")
    if len(thresholds) == 1:
        thresholds *= len(names)
    if len(thresholds) != len(names):
        raise UsageError(f"{threshold_key} must have one threshold, or one for each of {', '.join(names)}")
    for name, threshold in zip(names, thresholds, strict=True):
        line.set(f"{_OUR_CORRECTION}.reject.{name}", _numbers(threshold, threshold_key), source=key)


def _numbers(value: Any, key: str) -> list[float]:
    """Read verl's form of a threshold, which is HIGH or LOW_HIGH."""
    try:
        return [float(part) for part in str(value).split("_")]
    except ValueError:
        raise UsageError(f"{key} must be a number, or two as in 0.5_2.0, not {value!r}") from None


def distillation(line: CommandLine) -> None:
    """Our teacher is verl's with the estimator k1 as a policy gradient."""
    switch = "distillation.enabled"
    if not line.take(switch, bool):
        return
    mode = line.take(f"{_DISTILLING}.loss_mode", str, "k3")
    if mode not in ("k1", "kl"):
        line.refuse(f"{_DISTILLING}.loss_mode", mode, "Only k1 is built, with use_policy_gradient=True")
    elif not line.take(f"{_DISTILLING}.use_policy_gradient", bool):
        line.refuse(f"{_DISTILLING}.use_policy_gradient", False, "The gradient of k1 itself teaches nothing: use True")
    _share_the_loss(line)

    _teachers(line, switch)
    line.set("algorithm.teacher_clip", line.take(f"{_DISTILLING}.loss_max_clamp", Positive), source=switch)
    outcome_coef = 0.0
    if line.take(f"{_DISTILLING}.use_task_rewards", bool, True):  # verl weights the teacher, and we all the rest.
        outcome_coef = 1 / line.take(f"{_DISTILLING}.distillation_loss_coef", Positive, 1.0)
    line.set("distill.outcome_coef", outcome_coef, source=switch)
    for key in ("actor.kl_loss_coef", "actor.entropy_coeff"):  # verl counts these as part of the task's loss.
        if not line.was_typed(key):
            set_coefficient = line.set if outcome_coef else line.overrule
            set_coefficient(key, outcome_coef * parse(float, line.get(key), key))


def _has_task_rewards(line: CommandLine) -> bool:
    return line.unread.get(f"{_DISTILLING}.use_task_rewards") is not False


def _teachers(line: CommandLine, switch: str) -> None:
    """With several teachers, each has the `key` of the rows that it teaches."""
    section = "distillation.teacher_models"
    path_keys = [key for key, path in line.unread.items() if path and fnmatchcase(key, f"{section}.*.model_path")]
    if not path_keys:
        raise UsageError(f"{switch} needs {section}.teacher_model.model_path")
    if len(path_keys) == 1:
        line.set("distill.teacher", line.take(path_keys[0], str), source=switch)
        return
    column = line.take("distillation.teacher_key", str, "data_source")
    if column != "data_source":
        line.refuse("distillation.teacher_key", column, "Name the column data_source")
    by_source = {}
    for path_key in path_keys:
        source_key = path_key.removesuffix("model_path") + "key"
        source = line.take(source_key, str)
        if source is None or source in by_source:
            raise UsageError(f"{source_key} must name a data_source that no other teacher has")
        by_source[source] = line.take(path_key, str)
    line.set("distill.teacher_by_source", by_source, source=switch)


def _share_the_loss(line: CommandLine) -> None:
    """In verl the teacher's advantage has a loss of its own. Here it joins the reward's, so the two must agree."""
    settings = {
        "policy_loss_mode": (_LOSS, "vanilla"),
        "clip_ratio_low": ("actor.clip_ratio_low", _CLIP_RATIO),
        "clip_ratio_high": ("actor.clip_ratio_high", _CLIP_RATIO),
    }
    has_rewards = _has_task_rewards(line)
    for name, (our_key, default) in settings.items():
        key = f"{_DISTILLING}.{name}"
        value = line.take(key, type(default), default)
        if not (has_rewards or line.was_typed(our_key)):
            line.overrule(our_key, value)
        elif has_rewards and value != line.get(our_key):
            line.refuse(key, value, f"The teacher and the reward share one loss, which has {line.get(our_key)}")
