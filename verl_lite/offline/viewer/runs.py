"""The run folders that the page shows."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from verl_lite.config.hiding import hide, protect
from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.redaction.known import SECRETS, Secrets
from verl_lite.core.redaction.shapes import hide_urls
from verl_lite.offline.viewer.curves import Curves
from verl_lite.offline.viewer.diagnosis import diagnose
from verl_lite.offline.viewer.logs import Logs
from verl_lite.offline.viewer.records import Json
from verl_lite.offline.viewer.results import is_result
from verl_lite.offline.viewer.search import Search
from verl_lite.offline.viewer.status import RunStatus
from verl_lite.offline.viewer.tasks import TaskHistory
from verl_lite.storage.run_folder import RunFolder

_SIGNS_OF_A_RUN = {"config.yaml", "metrics.jsonl", "run.lock", "outcome.json"}  # A starting run has only the lock.
_MAX_SEARCHED = 20


class ViewedRun:
    """One run folder, as the page reads it."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.id = _id_of(folder)
        folder.url = name  # The page shows errors, which quote this, and the real URL may hold a password.
        self.curves = Curves(folder)
        self.logs = Logs(folder, self.redacted)
        self.search = Search(self.logs)
        self.history = functools.lru_cache(maxsize=3)(functools.partial(TaskHistory, self.logs))
        self._folder = folder
        self._name = name
        self._status = RunStatus(folder)
        self._secrets = functools.lru_cache(maxsize=1)(self._read_secrets)
        self._latest_secrets = Secrets()
        self._alarms = functools.lru_cache(maxsize=1)(self._find_alarms)

    def summary(self) -> Json:
        """Return a summary that changes whenever there is something new to show.

        If the store fails, the summary has the error, so that the other runs stay readable.
        """
        identity = {"id": self.id, "name": self._name}
        try:
            curves = self.curves.summary()
            files = self._folder.stamps("")
            return identity | {
                "config_stamp": files.get("config.yaml") and str(hash(files["config.yaml"])),
                "results_stamp": self._results_stamp(files),
                "status": self._status.read(has_steps=curves["step"] is not None),
                "curves": curves,
                "episodes": self.logs.summary(),
            }
        except RunError as error:
            return identity | {"error": SECRETS.redact_message(str(error))}

    def settings(self) -> dict[str, str]:
        """Return each key's value as text. Secrets are hidden again here, since an earlier release stored them."""
        return dict(_flat(hide(self._read_config("config.yaml")), ""))

    def alarms(self) -> list[Json]:
        return self._alarms(self._folder.stamp("metrics.jsonl"))

    def learn_secrets(self) -> None:
        """Read the secrets of the run's configs, which an earlier release quoted in errors. Do so before any log."""
        self._latest_secrets = self._secrets(self._folder.stamp("config.yaml"))

    def redacted(self, records: Any) -> Any:
        return self._latest_secrets.redact_record(records)

    def _results_stamp(self, files: dict[str, str]) -> str | None:
        stamps = [stamp for name, stamp in files.items() if is_result(name)]
        summaries = [self._folder.stamp(f"eval/{number}/summary.jsonl") for number in self.logs.evaluations()]
        return str(hash((*stamps, *summaries))) if stamps else None

    def _find_alarms(self, stamp: str | None) -> list[Json]:
        """`stamp` only makes changed metrics miss the cache."""
        settings = {}
        with contextlib.suppress(RunError):  # The Compare tab reports it.
            settings = self.settings()
        return diagnose(self.curves.steps(), settings)

    def _read_secrets(self, stamp: str | None) -> Secrets:
        """Collect the secrets of all the run's configs. `stamp` only makes a changed config miss the cache."""
        secrets = Secrets()
        for name in ["config.yaml", *(f"configs/{name}" for name in self._folder.names("configs"))]:
            with contextlib.suppress(RunError):  # The Compare tab reports it.
                protect(self._read_config(name), secrets=secrets)
        return secrets

    def _read_config(self, name: str) -> object:
        try:
            return yaml.safe_load(self._folder.read(name) or "") or {}
        except yaml.YAMLError as error:  # Its text is not passed on, since it quotes the line.
            mark = getattr(error, "problem_mark", None)
            place = f" at line {mark.line + 1}" if mark else ""
            raise RunError(f"cannot read {self._folder.url}/{name}: it is not YAML{place}") from None


def open_runs(urls: list[str]) -> list[ViewedRun]:
    """Open each distinct folder. Raises UsageError if one is not a run's."""
    named = [RunFolder(url.rstrip("/") or url, "RUN_DIR") for url in urls]
    folders = list({_id_of(folder): folder for folder in named}.values())
    for folder in folders:
        try:
            _require_run(folder)
        except RunError as error:
            raise UsageError(f"RUN_DIR: {error}") from error
    names = _short_names([hide_urls(folder.path("")) for folder in folders])
    return [ViewedRun(folder, name) for folder, name in zip(folders, names, strict=True)]


def _require_run(folder: RunFolder) -> None:
    names = folder.names("")
    if not names:
        raise UsageError(f"RUN_DIR: {folder.url} does not exist, or is empty")
    has_contents = any(name in _SIGNS_OF_A_RUN or is_result(name) for name in names)
    if not has_contents or folder.fs.isfile(folder.path("").rstrip("/")):
        inside = [name for name in names[:_MAX_SEARCHED] if folder.fs.isfile(folder.path(f"{name}/config.yaml"))]
        hint = f". Did you mean {folder.url}/{inside[-1]}?" if inside else ""
        raise UsageError(f"RUN_DIR: {folder.url} is not a run folder: it has no config.yaml or metrics.jsonl{hint}")


def _id_of(folder: RunFolder) -> str:
    """Return the run's name in addresses. It does not depend on which other runs are shown, or in what order."""
    path = (
        os.path.realpath(folder.path("")) if folder.is_local else hide_urls(folder.fs.unstrip_protocol(folder.path("")))
    )
    name = re.sub(r"[^\w.-]+", "_", path.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{name}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def _short_names(paths: list[str]) -> list[str]:
    """Return the fewest last components of each path that tell the paths apart."""
    split = [path.strip("/").split("/") for path in paths]
    for count in range(1, max(map(len, split)) + 1):
        names = ["/".join(parts[-count:]) for parts in split]
        if len(set(names)) == len(paths):
            break
    return names


def _flat(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each dotted key under a value, with its value as text."""
    if not isinstance(value, dict):
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return
    for name, item in value.items():
        yield from _flat(item, f"{key}.{name}" if key else str(name))
