"""Records what a run optimises, so that a resume with another objective can be refused.

Each key of a listed section counts unless it is exempt, so a key that is added later counts too. Numbers and choices
are recorded as they are, so that a refusal can quote them. Any other value may hold a secret, and is only a digest.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from verl_lite.config.defaults import default_config
from verl_lite.config.keys import leaves
from verl_lite.config.parse import key_types
from verl_lite.config.schema import SAMPLING_KEYS, Config, SourceSpec
from verl_lite.core.plugins import find_module_file, is_import_path
from verl_lite.storage.digests import digest_of, model_digest
from verl_lite.storage.portable import digests_of_named_files, without_places_and_keys

Objective = dict[str, str]
FILE_OF = "the file of "  # With this before a key, the entry is for the contents of the file that the value names.

_RUN_KEYS = (
    *(f"rollout.{key}" for key in SAMPLING_KEYS),
    *("rollout.candidate_replay", "rollout.candidate_cap", "rollout.enable_rollout_routing_replay"),
    *("actor.policy_loss", "actor.loss_agg_mode", "actor.clip_ratio_low", "actor.clip_ratio_high"),
    *("actor.clip_ratio_c", "actor.kl_loss_coef", "actor.kl_loss_type", "actor.entropy_coeff", "actor.expert_format"),
    *("actor.loss_scale_factor", "data.long_prompts"),
    *("critic.model", "critic.cliprange_value", "algorithm", "data.apply_chat_template_kwargs"),
)
_NETWORK = "sandbox.network"
_SOURCE_KEYS = (
    "reward",
    "distill",
    "agent",
    "sandbox.image",
    "sandbox.variables",
    _NETWORK,
    "data.max_response_length",
)
# These say where, how fast or how patiently the work is done, or are not read in training.
_EXEMPT = re.compile(
    r".*(timeout_s|\.num_workers|\.max_concurrent)|algorithm\.max_rejected_groups|agent\.(sandbox|val_harness)"
    r"|agent\.user\.(base_url|api_key_env)"
    r"|reward\.(model\.device|grs\.min_pass_rate|judge\.(base_url|api_key_env|max_retries|max_tokens|max_chars))"
)
# These may name code as package.module:NAME.
_CODE_KEYS = (
    *("actor.policy_loss.loss_mode", "algorithm.adv_estimator", "algorithm.filter_groups.fn"),
    *("reward.fn", "agent.env"),
)
_MODEL_KEYS = ("critic.model.path", "distill.teacher", "reward.model.path")
# In these sections, text is one of a few fixed words unless it names a plug-in, and so holds no secret.
_CHOICE_SECTIONS = ("actor.", "algorithm.", "data.long_prompts")
_SOURCE_PREFIX = re.compile(r"data\.sources\.[^.]+\.")
# The defaults of these keys have changed since format 1, so a difference need not be the user's doing.
_CHANGED_DEFAULTS = ("reward.timeout_score", "reward.gar.enable")
_DIGEST = "digest:"


def objective_of(config: Config) -> Objective:
    """Return the recorded value of each key that decides what the run learns."""
    objective = _entries(config, _RUN_KEYS, prefix="")
    for name, source in config.source_specs.items():
        is_trained_on = source.data.train_files or not config.data.sources  # Other sources are only validated.
        if is_trained_on:
            objective |= _entries(source, _SOURCE_KEYS, prefix=f"data.sources.{name}." if name else "")
    return objective


def objective_changes(saved: Objective, current: Objective) -> dict[str, str]:
    """Describe each entry that differs, by its name. A key that did not exist then had its default."""
    defaults = objective_of(default_config({}))
    changes = {}
    for name, value in current.items():
        default = defaults.get(_SOURCE_PREFIX.sub("", name), value)
        before = saved.get(name, default)
        if before != value:
            is_quotable = not (before.startswith(_DIGEST) or value.startswith(_DIGEST))
            changes[name] = f"{name} ({before}, now {value})" if is_quotable else name
    return changes


def objective_in_stored_config(text: str, current: Objective) -> Objective:
    """Recover what a checkpoint of format 1 did not record from its run's config.yaml.

    That tells the numbers, the choices and the name of the reward. The rest is taken to be as it is now.
    """
    stored = _values_in(text)
    objective = dict(current)
    for name in current.keys() & stored.keys():
        key = _SOURCE_PREFIX.sub("", name)
        value = stored[name]
        if key in _CHANGED_DEFAULTS or "${" in str(value):
            continue
        if key == "reward.fn":
            objective[name] = _recorded(key, value.rpartition("/")[2] if isinstance(value, str) else value)
        elif key.startswith(_CHOICE_SECTIONS) or not current[name].startswith(_DIGEST):
            objective[name] = _recorded(key, value)
    return objective


def network_in_stored_config(text: str, unrecorded: Iterable[str]) -> Objective:
    """Recover the entries for sandbox.network among those that a checkpoint lacks from its run's config.yaml.

    A run from before that key had no network.
    """
    stored = _values_in(text)
    names = [name for name in unrecorded if _SOURCE_PREFIX.sub("", name) == _NETWORK]
    return {name: _recorded(_NETWORK, stored.get(name, stored.get(_NETWORK))) for name in names}


def _values_in(text: str) -> dict[str, Any]:
    """Return the values of a config.yaml by their keys, or none if it cannot be read."""
    try:
        return dict(leaves(yaml.safe_load(text)))
    except (yaml.YAMLError, AttributeError):
        return {}


def _entries(config: Config | SourceSpec, keys: tuple[str, ...], prefix: str) -> Objective:
    """Return the entries for all that is under `keys`, each with `prefix` before its name."""
    entries = {}
    for key, value in _keys_under(config, ""):
        is_listed = any(key == listed or key.startswith(f"{listed}.") for listed in keys)
        if not is_listed or _EXEMPT.fullmatch(key):
            continue
        name = prefix + (key.removeprefix("data.") if prefix else key)
        entries[name] = _recorded(key, value)
        contents = _digests_of_files(key, value)
        if contents:
            entries[FILE_OF + name] = _DIGEST + digest_of(contents)
    return entries


def _digests_of_files(key: str, value: Any) -> list[str]:
    """Return a digest of each file that a value names, by its path or as a module."""
    if isinstance(value, tuple):  # It is a list of reward functions, in which the order decides the weights.
        return [digest for spec in value for digest in _digests_of_files(key, spec)]
    if key in _CODE_KEYS and value and is_import_path(value):
        file = find_module_file(value)
        return digests_of_named_files(str(file.absolute())) if file else []
    return digests_of_named_files(value, is_rubrics=key == "reward.grs.rubrics")


def _keys_under(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each key under a section with its value. A free-form map is one value."""
    for name in key_types(type(section)):
        value = getattr(section, name)
        if dataclasses.is_dataclass(value):
            yield from _keys_under(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _recorded(key: str, value: Any) -> str:
    """Return a value as it is recorded: as text if it is safe to quote, and otherwise as a digest."""
    if key in _MODEL_KEYS and value:
        return _DIGEST + digest_of(model_digest(value))
    if key == "distill.teacher_by_source":
        return _DIGEST + digest_of({source: model_digest(path) for source, path in value.items()})
    if key == _NETWORK:  # Null gives no sandbox the network, just as false does.
        return json.dumps(bool(value))
    is_numeric = all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))
    if value is None or is_numeric or (key.startswith(_CHOICE_SECTIONS) and _is_choice(value)):
        return json.dumps(value).replace('"', "")
    return _DIGEST + digest_of(without_places_and_keys(value))


def _is_choice(value: Any) -> bool:
    """Return whether a value is a word or a list of words, and so neither a plug-in nor its settings."""
    words = value if isinstance(value, list) else [value]
    return all(isinstance(word, str) and ":" not in word for word in words)
