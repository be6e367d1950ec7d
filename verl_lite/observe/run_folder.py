"""The files of a run, on any fsspec file system."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import yaml

from verl_lite.config.schema import Config
from verl_lite.errors import RunError, UsageError

EPISODES, ALL_PASSED = "episodes", "all_passed"
_SECRET_NAME = re.compile(r"(^|[_-])(key|apikey|token|secret|password|credentials?|authorization)$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|(?<=\?)\S*=\S*$")
_FREE_FORM = ("kwargs", "engine_kwargs", "apply_chat_template_kwargs", "env_kwargs", "variables")


class RunFolder:
    def __init__(self, url: str, key: str = "trainer.run_dir") -> None:
        self.url, self._key = url, key
        try:
            self.fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"{key}: cannot use {url}: {error}") from error

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def next_numbered(self, parent: str) -> str:
        """The first of `parent`/1, `parent`/2… that does not exist."""
        number = 1
        while self.fs.exists(self.path(name := f"{parent}/{number}")):
            number += 1
        return name

    def create(self) -> None:
        try:
            self.fs.makedirs(self._root, exist_ok=True)
        except OSError as error:
            raise UsageError(f"{self._key}: cannot make {self.url}: {error}") from error

    def read(self, name: str) -> str | None:
        return self.fs.cat_file(self.path(name)).decode() if self.fs.exists(self.path(name)) else None

    def write(self, name: str, content: str | bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        path = self.path(name)
        with self.writing(name):
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(f"{path}.tmp", content.encode() if isinstance(content, str) else content)
            self.fs.mv(f"{path}.tmp", path)

    def write_config(self, config: Config) -> None:
        self.write("config.yaml", yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True))

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append("metrics.jsonl", json.dumps({"step": step} | finite) + "\n")

    def write_episodes(self, step: int, lines: list[dict[str, Any]], log: str = EPISODES) -> None:
        self.write(f"{log}/step_{step}.jsonl", "".join(json.dumps(line, default=str) + "\n" for line in lines))

    def episode_logs(self) -> list[tuple[int, str]]:
        """The step and the name of each, in order."""
        logs = [log for log in (EPISODES, ALL_PASSED) if self.fs.exists(self.path(log))]
        paths = [(log, path) for log in logs for path in self.fs.ls(self.path(log), detail=False)]
        return sorted((int(m[1]), log + m[0]) for log, path in paths if (m := re.search(r"/step_(\d+)\.jsonl$", path)))

    def rewind(self, step: int) -> str | None:
        """Moves the records of what is about to be repeated into a folder of their own, and returns its name."""
        lines = (self.read("metrics.jsonl") or "").splitlines(keepends=True)
        # A line without its newline was cut off by a crash.
        kept = [line for line in lines if step and line.endswith("\n") and json.loads(line)["step"] <= step]
        later = [name for number, name in self.episode_logs() if number > step]
        if len(kept) == len(lines) and not later:
            return None
        aside = self.next_numbered("superseded")
        self.write(f"{aside}/metrics.jsonl", "".join(lines[len(kept) :]))
        with self.writing(aside):
            for name in later:
                self.fs.mv(self.path(name), self.path(f"{aside}/{name.removeprefix(f'{EPISODES}/').replace('/', '_')}"))
        self.write("metrics.jsonl", "".join(kept))
        return aside

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write {self.url}/{name}: {error}") from error

    def _append(self, name: str, text: str) -> None:
        with self.writing(name), self.fs.open(self.path(name), "ab") as file:
            file.write(text.encode())


def without_secrets(config: Config) -> dict[str, Any]:
    """The config for files and trackers, less passwords in URLs and free-form entries named like secrets."""

    def clean(value: Any, free_form: bool) -> Any:
        if isinstance(value, dict):
            return {
                name: clean(item, free_form or name in _FREE_FORM)
                for name, item in value.items()
                if not (free_form and _SECRET_NAME.search(str(name)))
            }
        if isinstance(value, list):
            return [clean(item, free_form) for item in value]
        return _URL_SECRETS.sub("", value) if isinstance(value, str) and "://" in value else value

    cleaned: dict[str, Any] = clean(dataclasses.asdict(config), False)
    return cleaned
