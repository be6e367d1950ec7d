"""Refuses a key that does not exist, and suggests the one that was meant."""

from difflib import get_close_matches
from typing import Any

from verl_lite.compat.trl_settings import ADVICE
from verl_lite.compat.verl.keys import Derived, Moved, known_keys
from verl_lite.config.keys import ANY_SOURCE, GROUPS, VERL_PREFIX, is_our_key, leaves, our_keys

# What people call a setting, where that is too far from our name for any string distance to find it.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "warmup_steps": "lr_warmup_steps",
    "max_grad_norm": "grad_clip",
    "epochs": "total_epochs",
    "num_train_epochs": "total_epochs",
    "steps": "total_training_steps",
    "max_steps": "total_training_steps",
    "total_steps": "total_training_steps",
    "batch_size": "train_batch_size",
    "group_size": "n",
    "num_generations": "n",
    "max_new_tokens": "max_response_length",
    "max_completion_length": "max_response_length",
    "temp": "temperature",
    "rank": "lora_rank",
    "gpus": "n_gpus_per_node",
    "n_gpus": "n_gpus_per_node",
    "function": "fn",
    "logging": "logger",
    "output_dir": "run_dir",
    "model_name_or_path": "path",
    "beta": "kl_loss_coef",
    "epsilon_high": "clip_ratio_high",
    "entropy_coef": "entropy_coeff",
    "num_iterations": "ppo_epochs",
    "warmup_ratio": "lr_warmup_steps_ratio",
    "gradient_checkpointing": "enable_gradient_checkpointing",
    "lora_r": "lora_rank",
    "reward_funcs": "fn",
    "save_steps": "save_freq",
    "eval_steps": "test_freq",
    "report_to": "logger",
    "resume_from_checkpoint": "resume_from_path",
}


def take_unknown(values: dict[str, Any], section: str = "") -> list[str]:
    """Remove the keys that do not exist from `values`, and return a message for each."""
    messages = []
    for name, value in list(values.items()):
        key = f"{section}{name}"
        if is_our_key(key):
            # If a key that takes a plain value was given a mapping, parsing says what it takes.
            if isinstance(value, dict) and key not in our_keys():
                messages += take_unknown(value, f"{key}.")
        else:
            messages += [describe_unknown(leaf) for leaf, _ in leaves({name: values.pop(name)}, section)]
    return messages


def describe_unknown(key: str) -> str:
    """Return the message for a key that does not exist."""
    trl_advice = ADVICE.get(key.rpartition(".")[2])
    if trl_advice:
        return f"unknown key {key}: {trl_advice}"
    if any(name.startswith(f"{key}.") for name in known_keys()):
        return f"{key} is a section of verl's config: give one of its keys"
    meant = _meant_key(key)
    if meant is None:
        return f"unknown key {key}; `verl-lite train --help` lists the keys"
    return f"unknown key {key}; did you mean {meant}?"


def _meant_key(key: str) -> str | None:
    """Return the key that was probably meant. A key with verl's prefix is looked for among verl's keys first."""
    first, _, rest = key.partition(".")
    if f"{first}." == VERL_PREFIX and is_our_key(rest):
        return rest
    has_verl_prefix = bool(get_close_matches(f"{first}.", [VERL_PREFIX], cutoff=0.76))
    typed = rest if has_verl_prefix else key
    # Each maps the spelling that is compared to the key that is suggested.
    ours = {name: name for name in _our_keys_for(key)}
    # Someone who has not typed verl's prefix gains nothing from a key of verl's that is refused or has no effect.
    # Nor does anyone from a whole section of that kind, in which any name at all would be found.
    verls = {
        name.removeprefix(VERL_PREFIX): name
        for name, row in known_keys().items()
        if isinstance(row, Moved | Derived) or (has_verl_prefix and not name.endswith("*"))
    }
    likelier, other = (verls, ours) if has_verl_prefix else (ours, verls)
    return _by_spelling(typed, likelier) or _by_spelling(typed, other) or _by_last_name(typed, likelier)


def _our_keys_for(key: str) -> list[str]:
    """Return our keys. Those of a source count only if `key` looks like one, and then have that source's name."""
    source = ".".join(["data.sources", *key.split(".")[2:3]])
    may_be_in_source = "sou" in key.lower()
    names = [name.replace(ANY_SOURCE, source) for name in our_keys() if may_be_in_source or ANY_SOURCE not in name]
    return [*GROUPS, *names]


def _by_spelling(typed: str, vocabulary: dict[str, str]) -> str | None:
    """Find a key that differs by a slip of the hand. A free-form mapping is taken to have the entry that was typed."""
    candidates = {}
    for spelling, key in vocabulary.items():
        entry = typed.split(".", spelling.count("."))[-1]
        candidates[spelling.replace("*", entry).lower()] = key.replace("*", entry)
    matches = get_close_matches(typed.lower(), candidates, n=1, cutoff=0.9)
    return candidates[matches[0]] if matches else None


def _by_last_name(typed: str, vocabulary: dict[str, str]) -> str | None:
    """Find a key by its last name alone, since it may have been put in the wrong section."""
    section, dot, name = typed.lower().rpartition(".")
    other_names = get_close_matches(name, _OTHER_NAMES, n=1, cutoff=0.9)
    if other_names:
        name = _OTHER_NAMES[other_names[0]]
    last_names = {spelling: spelling.removesuffix(".*").rpartition(".")[2] for spelling in vocabulary}
    close_names = get_close_matches(name, set(last_names.values()), n=1, cutoff=0.7)
    namesakes = [spelling for spelling, last_name in last_names.items() if last_name in close_names]
    matches = get_close_matches(section + dot + name, namesakes, n=1, cutoff=0)
    return vocabulary[matches[0]].removesuffix(".*") if matches else None
