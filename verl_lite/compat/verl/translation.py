"""Turns verl's keys into ours, as the table in keys.py says, and tells the user what became of them."""

import logging
from collections.abc import Sequence
from typing import Any

from verl_lite.compat.verl.arguments import MODEL_PATH, PRESET, is_foreign
from verl_lite.compat.verl.keys import Moved, Refused, known_keys, row_of
from verl_lite.compat.verl.line import CommandLine
from verl_lite.compat.verl.rules import RULES, reconcile
from verl_lite.config.defaults import default_values
from verl_lite.config.keys import VERL_PREFIX, is_our_key
from verl_lite.config.parse import parse
from verl_lite.core.errors import UsageError
from verl_lite.core.problems import Problems
from verl_lite.reward.function import VERL

log = logging.getLogger(__name__)


def take_foreign(values: dict[str, Any], section: str = "") -> dict[str, Any]:
    """Remove verl's keys from `values`, and return them by their dotted names."""
    foreign: dict[str, Any] = {}
    for name, value in list(values.items()):
        key = f"{section}{name}"
        if isinstance(value, dict) and value:
            foreign |= take_foreign(value, f"{key}.")
            if not (value or is_our_key(key)):
                del values[name]
        elif is_foreign(key) or (value in (None, {}) and _is_foreign_section(key)):
            foreign[key] = values.pop(name)
    return foreign


def translate(values: dict[str, Any], foreign: dict[str, Any], overrides: Sequence[str]) -> None:
    """Change `values` to what the `foreign` keys mean. Raise UsageError, naming all that cannot be honoured."""
    line = CommandLine(values, foreign, overrides)
    has_preset = PRESET in overrides
    if not (foreign or has_preset):
        return
    if MODEL_PATH in foreign and "preset" not in line.given:
        raise UsageError(f"{MODEL_PATH} comes from a config group, where it cannot imply a preset: add {PRESET}")
    _require_sections(values, default_values())
    for key, value in list(line.unread.items()):
        row = row_of(key)
        if isinstance(row, Moved):
            _move(line, row, key)
        elif isinstance(row, Refused) and value not in (None, {}, *row.but):
            allowed = [str(option) for option in row.but if type(option) is type(value)]
            if allowed:
                line.refuse(key, value, f"{row.advice}. It may only be {' or '.join(allowed)}")
            else:  # The value is left out, since it may be a secret.
                line.refusals.append(f"{key}: {row.advice}.")
    problems = Problems()
    is_verl_script = has_preset or MODEL_PATH in foreign
    for rule in [*RULES, reconcile] if is_verl_script else RULES:
        with problems.collecting():
            rule(line)
    Problems([*line.refusals, *problems.messages]).raise_any()
    if has_preset:
        _announce(line, is_implied=MODEL_PATH in foreign)
    idle = [*line.unread, *line.idle]
    if idle:
        log.warning("These keys have no effect here: %s.", ", ".join(idle))


def _require_sections(values: dict[str, Any], defaults: dict[str, Any], section: str = "") -> None:
    """Refuse a section that is not a mapping. The rules look into the sections before parsing checks them."""
    for name, default in defaults.items():
        if isinstance(default, dict):
            _require_sections(parse(dict[str, Any], values.get(name), section + name), default, f"{section}{name}.")


def _is_foreign_section(key: str) -> bool:
    return not is_our_key(key) and any(known.startswith(f"{key}.") for known in known_keys())


def _move(line: CommandLine, row: Moved, key: str) -> None:
    value = line.unread.pop(key)
    target = row.to or key.removeprefix(VERL_PREFIX)
    if target.endswith("*"):  # The row moves each entry of a free-form mapping.
        mapping_name = row.keys.split(".")[-2]
        entry = key.partition(f".{mapping_name}.")[2]
        # In verl, null leaves an argument of vLLM at its default.
        if entry and not (value is None and target.startswith("rollout.")):
            line.set(target[:-1] + entry, value, source=key)
    elif value is not None or not row.to:  # A second name for one of our keys is null unless it is used.
        line.set(target, row.values.get(str(value), value), source=key)


def _announce(line: CommandLine, *, is_implied: bool) -> None:
    """Say what will run. It is read from the values, since the command line may have changed what the preset says."""
    staleness = line.get("rollout.max_staleness")
    loss = line.get("actor.policy_loss.loss_mode")
    facts = [
        f"staleness up to {staleness}" if staleness else "synchronous",
        str(line.get("actor.loss_agg_mode")),
        "PPO clip" if loss == "vanilla" else f"the {loss} loss",
        f"{line.get('algorithm.adv_estimator')} with rollout.n={line.get('rollout.n')}",
    ]
    if line.get("algorithm.norm_adv_by_std_in_grpo"):
        facts.append("advantages divided by the deviation")
    if line.get("algorithm.kl_reward_coef"):
        facts.append("KL in the reward")
    if line.get("distill.teacher") or line.get("distill.teacher_by_source"):
        facts.append("a teacher")
    facts.append("equal groups filtered" if line.get("algorithm.filter_groups.enable") else "no filter")
    if line.get("reward.fn") == VERL:
        facts.append("the scorer chosen by data_source")
    if line.get("trainer.save_freq") in (-1, 0) and not line.get("trainer.save_interval_s"):
        facts.append("no checkpoints")
    cause = f", which {MODEL_PATH} implies" if is_implied else ""
    log.info("Using %s%s: %s.", PRESET, cause, ", ".join(facts))
