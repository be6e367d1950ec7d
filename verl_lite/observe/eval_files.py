"""What an evaluation writes. Lines are added as episodes end, so an interrupted one keeps its work."""

import contextlib
import json
from typing import IO, Any

import fsspec

from verl_lite.config.schema import Config
from verl_lite.errors import UsageError
from verl_lite.observe.run_folder import RunFolder


class EvalFiles:
    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        assert config.trainer.run_dir is not None
        run = RunFolder(config.trainer.run_dir)
        self.folder, self.sft_lines = RunFolder(f"{run.url}/{run.next_numbered('eval')}"), 0
        self._sft = stack.enter_context(_create(config.eval.sft_file)) if config.eval.sft_file else None
        self.folder.create()
        self.folder.write_config(config)
        self._episodes = stack.enter_context(self.folder.fs.open(self.folder.path("episodes.jsonl"), "wb"))

    def add_episode(self, line: dict[str, Any]) -> None:
        self._add(self._episodes, line)

    def add_sft(self, line: dict[str, Any]) -> None:
        if self._sft:
            self._add(self._sft, line)
            self.sft_lines += 1

    def _add(self, file: IO[bytes], line: dict[str, Any]) -> None:
        with self.folder.writing("its results"):
            file.write(json.dumps(line, default=str).encode() + b"\n")
            file.flush()


def _create(url: str) -> Any:
    try:
        fs, path = fsspec.url_to_fs(url)
        if fs.exists(path) and fs.size(path):
            raise UsageError(f"eval.sft_file: {url} exists; remove it, or name another")
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return fs.open(path, "wb")
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(f"eval.sft_file: cannot write {url}: {error}") from error
