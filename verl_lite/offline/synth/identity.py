"""Records the inputs and settings that decide which tasks a folder gets, so that a run with others is refused.

Numbers and choices are kept as they are, so that a refusal can quote them. Any other value may hold a secret, and is
only a digest. Where an input lies does not count, and neither do deadlines, `limit` and `num_workers`.
"""

import json
import os
import re
from pathlib import Path

from verl_lite.config.planned import value_of
from verl_lite.config.schema import SAMPLING_KEYS, Config
from verl_lite.core.errors import InfraError, UsageError
from verl_lite.offline.synth.settings import output_path, plays_policy
from verl_lite.offline.synth.snapshots import git
from verl_lite.storage.digests import digest_of, file_digest, model_digest
from verl_lite.storage.portable import without_places_and_keys

Settings = dict[str, str]
_WORKER_KEYS = (
    *("synth.test_command", "synth.rounds", "synth.tasks_per_input", "audit.reruns", "audit.mutants"),
    *("reward.judge.model", "agent.env", "agent.env_kwargs", "agent.sandbox"),
    *("sandbox.image", "sandbox.mounts", "sandbox.variables", "sandbox.network"),
)
_POLICY_KEYS = (
    *("audit.review_attempts", "audit.hack_attempts", "audit.hack_rounds", "audit.mixed_attempts"),
    *(f"rollout.{key}" for key in SAMPLING_KEYS if key != "n"),
    *("agent.harness", "agent.tools", "agent.command", "agent.max_turns", "data.max_response_length"),
    *("agent.max_turn_tokens", "agent.max_turn_calls", "agent.max_observation_chars"),
)
_DIGEST = "digest:"
# Hidden files, caches and logs change while a repository stays the same.
_PASSING = re.compile(r"(^|/)(\.|__pycache__/)|\.(log|out)$")


def worker_settings(config: Config) -> Settings:
    """Return what decides how the tasks are built, and which pass the gates that need no policy."""
    synth = config.synth
    inputs = {
        "synth.path": synth.path,
        "synth.repo": _digest_of_repository(Path(synth.repo), output_path(config)) if synth.repo else "null",
        "synth.input": _DIGEST + file_digest(synth.input) if synth.input else "null",
        "synth.issues": _DIGEST + file_digest(synth.issues) if synth.issues else "null",
    }
    return inputs | {key: _recorded(value_of(config, key)) for key in _WORKER_KEYS}


def policy_settings(config: Config) -> Settings:
    """Return what decides which tasks pass the gates that play the policy. It is empty if those are off."""
    if not plays_policy(config):
        return {}
    model = {"model.path": _DIGEST + digest_of(model_digest(config.model.path))}
    return model | {key: _recorded(value_of(config, key)) for key in _POLICY_KEYS}


def differences(stored: Settings, current: Settings) -> list[str]:
    """Describe each stored setting that has another value now, or none."""
    changes = []
    for key, before in stored.items():
        now = current.get(key, "unused")
        if now != before:
            is_quotable = not (before.startswith(_DIGEST) or now.startswith(_DIGEST))
            changes.append(f"{key} ({before}, now {now})" if is_quotable else key)
    return changes


def _recorded(value: object) -> str:
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return _DIGEST + digest_of(without_places_and_keys(value))


def _digest_of_repository(repository: Path, out: Path) -> str:
    """Return a digest of the commit that is checked out and of the tracked files. If git tracks none, all count."""
    commit = ""
    names: list[str] = []
    try:
        if (repository / ".git").exists():
            commit = git(repository, "rev-list", "--ignore-missing", "--max-count=1", "HEAD").decode()
        if any((folder / ".git").exists() for folder in (repository, *repository.resolve().parents)):
            names = os.fsdecode(git(repository, "ls-files", "-z")).split("\0")
    except InfraError as error:
        raise UsageError(f"repo: {error}") from None
    if not any(names):
        paths = [path for path in repository.rglob("*") if not path.is_relative_to(out)]
        names = [name for name in (str(path.relative_to(repository)) for path in paths) if not _PASSING.search(name)]
    files = {name: file_digest(str(repository / name)) for name in names if (repository / name).is_file()}
    return _DIGEST + digest_of([commit, files])
