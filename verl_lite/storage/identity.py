"""Digests that say whether a run may use what another stored.

They depend on contents and not on paths, since a job's files may be somewhere else each time that it is submitted.
"""

import dataclasses
import hashlib
import json
import os
import re
import zlib
from collections import defaultdict
from typing import Any

from verl_lite.algo.method import Method
from verl_lite.config.defaults import default_config
from verl_lite.config.hiding import without_secrets
from verl_lite.config.schema import ADAPTER_WEIGHTS, SAMPLING_KEYS, UNMIXED, Config
from verl_lite.core.task import Task, task_key
from verl_lite.data.dataset import Dataset
from verl_lite.storage.digests import digest_of, file_digest, model_digest
from verl_lite.storage.manifest import FORMAT_VERSION, Manifest, Origin
from verl_lite.storage.objective import objective_of

# Keys of Origin.identity. They are stored in manifests, and quoted in messages.
TASKS = "tasks"
ORDER = "trainer.seed or data.shuffle"
LORA = "model.lora_rank, lora_alpha or target_modules"
REPLY_FORMAT = "the format of tool calls and reasoning"

_ROLLOUT_KEYS = (*SAMPLING_KEYS, "candidate_replay", "candidate_cap", "enable_rollout_routing_replay")
_DATA_KEYS = ("max_prompt_length", "long_prompts", "max_response_length", "apply_chat_template_kwargs")
# These change how fast episodes come or where they run, and not what they are.
_RESOURCE_KEYS = ("max_concurrent", "num_workers", "kubernetes")
# A plug-in, script, harness or file of rubrics, alone or as a word of a command. Their paths are absolute by now.
_NAMED_FILE = re.compile(r"(?:^/[^:]*|/[^\s:']*|(?<=')/[^']*)\.(?:py|sh|js|mjs|ya?ml|jsonl)\b")


def origin_of(config: Config, dataset: Dataset, initial: Manifest | None, reply_format: str = "") -> Origin:
    """Return what a checkpoint records about the run.

    `initial` is the checkpoint of trainer.init_from. `reply_format` names the model family's own format, if it is used.
    """
    model = config.model
    lora_settings = [model.lora_rank, model.lora_alpha, sorted(model.target_modules)] if model.lora_rank else None
    if lora_settings and (model.exclude_modules or model.lora_adapter_path):
        lora_settings += [sorted(model.exclude_modules), _adapter_digest(config)]
    identity = {
        "model.path": model_digest(config.model.path),
        TASKS: digest_of([dataset.fingerprint(), bool(config.data.sources)]),
        "extra_info": digest_of([_checksum_without_folders(task.extra_info) for task in dataset.train]),
        LORA: digest_of(lora_settings) if lora_settings else "",
        "trainer.init_from": digest_of([initial.step, initial.weights_id]) if initial else "",
        ORDER: digest_of([config.trainer.seed, config.data.shuffle]),
        REPLY_FORMAT: reply_format,
    }
    given = config.data.apply_chat_template_kwargs
    storable = without_secrets(config)["data"]["apply_chat_template_kwargs"]
    # An export needs the template. Any other entry that the stored config hides might be a secret.
    template_kwargs = {name: item for name, item in given.items() if name == "chat_template" or storable[name] == item}
    return Origin(
        model_path=model.path,
        trust_remote_code=model.trust_remote_code,
        identity=identity,
        expert_format=config.actor.expert_format,
        template_kwargs=template_kwargs,
        lora_rank=model.lora_rank,
        lora_alpha=model.lora_alpha,
        has_plain_base=not initial or bool(initial.origin.lora_rank and initial.origin.has_plain_base),
        load_in_4bit=model.load_in_4bit,
        hidden_template_kwargs=sorted(given.keys() - template_kwargs.keys()),
        objective=objective_of(config),
    )


def fingerprints(
    config: Config, tasks: list[Task], initial: str = "", *, format_version: int = FORMAT_VERSION
) -> dict[str, str]:
    """Return, for each source of the training `tasks`, a digest of all that decides its episodes and their scores.

    `initial` is the digest of trainer.init_from.
    """
    model = model_digest(config.model.path) + initial
    defaults = _episode_settings(default_config({}), UNMIXED)
    if format_version == 1:
        defaults["reward"]["timeout_score"] = None  # This was the default then, so today's default counted as a change.

    task_digests = defaultdict[str, Any](hashlib.sha256)  # by the name of the source in the mix
    for index, task in enumerate(tasks):
        description = f"{index} {task.source} {task.data_source} {task_key(task)}"
        task_digests[config.mixed_as(task.source)].update(description.encode())

    by_name = {}
    for name, task_digest in task_digests.items():
        settings = _without_defaults(_episode_settings(config, name), defaults)
        by_name[name] = digest_of([model, task_digest.hexdigest(), settings])
    return {source: by_name[config.mixed_as(source)] for source in {task.source for task in tasks}}


def _adapter_digest(config: Config) -> str:
    folder = config.model.lora_adapter_path
    return file_digest(os.path.join(folder, ADAPTER_WEIGHTS)) if folder else ""


def _episode_settings(config: Config, source_name: str) -> dict[str, Any]:
    """Return the settings that decide a source's episodes and their scores."""
    source = config.source_spec(source_name)
    sections = {}
    for name in ("agent", "sandbox", "reward"):
        section = dataclasses.asdict(getattr(source, name))
        sections[name] = {key: value for key, value in section.items() if key not in _RESOURCE_KEYS}
    del sections["reward"]["judge"]["outage_timeout_s"]  # Raising it after an outage must not cost the stored groups.
    return sections | {
        "rollout": {key: getattr(config.rollout, key) for key in _ROLLOUT_KEYS},
        "data": {key: getattr(source.data, key) for key in _DATA_KEYS},
        "greedy_episode": Method(config).plays_greedy_episode(source_name),
        "adapter": _adapter_digest(config),
        "expert_format": config.actor.expert_format,
        "load_in_4bit": config.model.load_in_4bit,
        "penalties": dataclasses.asdict(config.algorithm.penalties),
    }


def _without_defaults(value: Any, default: Any) -> Any:
    """Return the settings that differ from their defaults, with each named file replaced by its digest.

    A key that a later release adds has its default, and so changes no fingerprint.
    """
    if isinstance(value, dict):
        defaults = default if isinstance(default, dict) else {}
        return {
            str(key): _without_defaults(item, defaults.get(key))
            for key, item in value.items()
            if key not in defaults or item != defaults[key]
        }
    if isinstance(value, list | tuple):
        return [_without_defaults(item, None) for item in value]
    if isinstance(value, str):
        return _NAMED_FILE.sub(lambda path: file_digest(path[0]) if os.path.isfile(path[0]) else path[0], value)
    return value


def _checksum_without_folders(extra_info: dict[str, Any]) -> int:
    """Return a checksum of a task's extra_info, in which an absolute path counts by its last name only."""
    text = json.dumps(extra_info, sort_keys=True, default=str)
    return zlib.crc32(re.sub(r'"/[^"]*/', '"', text).encode())
