"""The files of a run, on any fsspec file system."""

import contextlib
import errno
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import yaml
from fsspec.implementations.local import LocalFileSystem

from verl_lite.config.hiding import without_secrets
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.redaction.known import SECRETS

# The folders that have a log for each step.
EPISODES = "episodes"
ALL_PASSED = "all_passed"
REJECTED = "rejected"
VALIDATION = "validation"
TOKENS = "tokens"
REPORT_SUFFIX = ".report.json"  # of the findings that an audit leaves beside its list
_STEP_FILE = re.compile(r"step_(\d+)\.(jsonl|images\.zip)")


class RunFolder:
    """Reads and writes the files of a run, by their names relative to its folder.

    A fault of the file system is a RunError. It is never taken for a missing file.
    """

    def __init__(self, url: str, key: str = "trainer.run_dir") -> None:
        """`key` is the config key or the argument that gave the `url`, for messages."""
        self.url = url
        self.key = key
        try:
            self.fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)  # Other processes write here too.
        except (ImportError, ValueError) as error:
            raise UsageError(f"{key}: cannot use {url}: {error}") from error
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._is_s3 = "s3" in self.fs.protocol

    def path(self, name: str) -> str:
        """Return the path that `fs` takes for a name."""
        return f"{self._root}/{name}"

    def next_numbered(self, parent: str) -> str:
        """Return the first of `parent`/1, `parent`/2… that does not exist."""
        taken = self.names(parent)
        first_free = next(number for number in itertools.count(1) if str(number) not in taken)
        return f"{parent}/{first_free}"

    def create(self) -> None:
        """Make the folder if it does not exist. Raises UsageError if that cannot be done."""
        try:
            if not self._is_s3:
                self.fs.makedirs(self._root, exist_ok=True)
                return
            # S3 needs no folders, and `makedirs` would create a misspelt bucket.
            bucket = self._root.partition("/")[0]
            if not (self.fs.find(self._root, maxdepth=1) or self.fs.exists(bucket)):
                raise FileNotFoundError(f"there is no bucket {bucket}")
        except Exception as error:
            raise UsageError(f"{self.key}: cannot make {self.url}: {_describe(error)}") from error

    def read(self, name: str) -> str | None:
        """Return a file's text, or None if there is no such file."""
        data = self.read_bytes(name)
        return None if data is None else data.decode(errors="replace")

    def read_bytes(self, name: str) -> bytes | None:
        with self.reading(name), contextlib.suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(self.path(name)))
        return None

    def read_records(self, name: str) -> list[dict[str, Any]]:
        """Return the whole lines of a JSONL file, or none if there is no such file."""
        *whole_lines, _cut_off = (self.read(name) or "").split("\n")
        return [json.loads(line) for line in whole_lines]

    def names(self, name: str) -> list[str]:
        """Return the names in a folder, or none if it does not exist."""
        with self.reading(name), contextlib.suppress(FileNotFoundError):
            return sorted(path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(self.path(name), detail=False))
        return []

    def stamp(self, name: str) -> str | None:
        """Return a text that changes whenever the file does, without downloading it, or None if it is missing."""
        with self.reading(name), contextlib.suppress(FileNotFoundError):
            return str(self.fs.ukey(self.path(name)))
        return None

    def stamps(self, name: str) -> dict[str, str]:
        """Return such a text for each file of a folder, by its name there. This takes one request."""
        with self.reading(name), contextlib.suppress(FileNotFoundError):
            return {info["name"].rpartition("/")[2]: str(info) for info in self.fs.ls(self.path(name), detail=True)}
        return {}

    def sizes(self, name: str) -> dict[str, int]:
        """Return the bytes of every file under a folder, by its path from there."""
        root = self.path(name)
        with self.reading(name):
            found = self.fs.find(root, detail=True)
            return {path.removeprefix(f"{root}/"): info["size"] for path, info in found.items()}

    def write(self, name: str, content: str | bytes) -> None:
        """Write a file atomically: a reader sees the old file or the whole new one, also after a power cut."""
        path = self.path(name)
        data = content.encode() if isinstance(content, str) else content
        with self.writing(name):
            if self._is_s3:  # An upload is atomic by itself.
                self.fs.pipe_file(path, data)
                return
            parent = path.rpartition("/")[0]
            self.fs.makedirs(parent, exist_ok=True)
            self.fs.pipe_file(f"{path}.tmp", data)
            self._sync(f"{path}.tmp")
            self.fs.mv(f"{path}.tmp", path)
            self._sync(parent)

    def remove(self, name: str) -> None:
        with self._accessing("delete", name), contextlib.suppress(FileNotFoundError):
            self.fs.rm(self.path(name), recursive=True)

    def write_config(self, config: Config, step: int = 0) -> None:
        """Store the config with which the run goes on after `step`. A different earlier one is kept in configs/."""
        text = yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True)
        before = self.read("config.yaml")
        if before is not None and before != text:
            matches = [re.match(r"\d+", name) for name in self.names("configs")]
            numbers = [int(match[0]) for match in matches if match]
            kept = f"configs/{max(numbers, default=0) + 1}_until_step_{step}.yaml"
            with self.writing(kept):
                self.write(kept, self.fs.cat_file(self.path("config.yaml")))
        self.write("config.yaml", text)

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", json.dumps({"step": step} | _finite(metrics)) + "\n")

    def metrics_of(self, step: int) -> dict[str, Any]:
        """Return the recorded metrics of a step, which are empty if it has no whole line."""
        start = f'{{"step": {step},'
        lines = [line for line in self._metrics_lines() if line.startswith(start) and line.endswith("\n")]
        return dict(json.loads(lines[-1])) if lines else {}

    def amend_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to the line of the last step."""
        *earlier, last = self._metrics_lines()
        amended = json.dumps(json.loads(last) | _finite(metrics)) + "\n"
        self.write("metrics.jsonl", "".join(earlier) + amended)

    def write_episodes(self, step: int, lines: list[dict[str, Any]], log: str = EPISODES) -> None:
        self.write(log_name(log, step), "".join(map(as_redacted_line, lines)))

    def episode_logs(self) -> list[tuple[int, str]]:
        """Return the step and the name of each log of trained or all-passed groups, in the order of the steps."""
        return [(step, name) for step, name in self._step_files(EPISODES, ALL_PASSED) if name.endswith(".jsonl")]

    def rewind(self, step: int | None) -> str | None:
        """Move the records from after the checkpoint of `step` into a folder of their own, and return its name.

        Those steps are about to be trained again. If there are no such records, return None.
        """
        step = -1 if step is None else step
        lines = self._metrics_lines()
        # A line without its newline was cut off by a crash.
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
        step_files = self._step_files(EPISODES, ALL_PASSED, REJECTED, VALIDATION, TOKENS)
        later = [name for number, name in step_files if number > step]
        if len(kept) == len(lines) and not later:
            return None
        aside = self.next_numbered("superseded")
        self.write(f"{aside}/metrics.jsonl", "".join(lines[len(kept) :]))
        with self.writing(aside):
            for name in later:
                flat_name = name.removeprefix(f"{EPISODES}/").replace("/", "_")
                self.fs.mv(self.path(name), self.path(f"{aside}/{flat_name}"))
        self.write("metrics.jsonl", "".join(kept))
        return aside

    def reading(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which any error is reported as a failure to read `name`."""
        return self._accessing("read", name)

    def writing(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Return a context in which any error is reported as a failure to write `name`."""
        return self._accessing("write", name)

    @contextlib.contextmanager
    def _accessing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (RunError, UsageError):
            raise
        except Exception as error:  # Each store has its own exceptions.
            raise RunError(f"cannot {verb} {self.url}/{name}: {_describe(error)}") from error

    def _step_files(self, *logs: str) -> list[tuple[int, str]]:
        matches = {f"{log}/{name}": _STEP_FILE.fullmatch(name) for log in logs for name in self.names(log)}
        return sorted((int(match[1]), name) for name, match in matches.items() if match)

    def _metrics_lines(self) -> list[str]:
        return (self.read("metrics.jsonl") or "").splitlines(keepends=True)

    def _append(self, name: str, text: str) -> None:
        if not (self.is_local or self._is_s3):  # Some stores, such as Google's, would overwrite instead.
            self.write(name, (self.read(name) or "") + text)
            return
        with self.writing(name):
            with self.fs.open(self.path(name), "ab") as file:
                file.write(text.encode())
            self._sync(self.path(name))

    def _sync(self, path: str) -> None:
        if not self.is_local:
            return
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


def log_name(log: str, step: int) -> str:
    """Return the name of a step's file in one of the folders of logs."""
    return f"{log}/step_{step}.jsonl"


def as_redacted_line(record: Mapping[str, Any]) -> str:
    """Return a record as a line of JSON, without the secrets that it may quote."""
    return json.dumps(SECRETS.redact_record(record), default=lambda value: SECRETS.redact_result(str(value))) + "\n"


def _finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON does not have, with None."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
