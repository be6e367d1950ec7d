"""What an evaluation writes. Lines are added as episodes end, so an interrupted one keeps its work."""

import contextlib
import json
import logging
from typing import IO, Any

import fsspec

from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.core.images import Image
from verl_lite.core.redaction.known import SECRETS
from verl_lite.storage.image_archive import ImageArchive
from verl_lite.storage.run_folder import RunFolder, as_redacted_line

log = logging.getLogger(__name__)


class EvalFiles:
    """The folder eval/N of one evaluation, and eval.sft_file. The files stay open until `stack` closes."""

    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        assert config.trainer.run_dir is not None
        run_folder = RunFolder(config.trainer.run_dir)
        self.folder = RunFolder(f"{run_folder.url}/{run_folder.next_numbered('eval')}")
        self.sft_lines = 0
        self._sft = stack.enter_context(_create_sft_file(config.eval.sft_file)) if config.eval.sft_file else None
        self._left_out = 0
        stack.callback(self._report_left_out)
        self.folder.create()
        self.folder.write_config(config)
        self._episodes = stack.enter_context(self.folder.fs.open(self.folder.path("episodes.jsonl"), "wb"))
        self._images = ImageArchive(config.trainer.logged_image_mb)
        stack.callback(self._images.write, self.folder, "episodes.jsonl")

    def add_episode(self, line: dict[str, Any], images: list[Image]) -> None:
        self._images.add(images)
        self._add(self._episodes, as_redacted_line(line))

    def add_sft(self, line: dict[str, Any]) -> None:
        """Add a conversation, unless it holds a secret. Redacted, it would teach a model to write the placeholder."""
        if not self._sft:
            return
        text = json.dumps(line, default=str) + "\n"
        if SECRETS.found_in(text):
            self._left_out += 1
        else:
            self._add(self._sft, text)
            self.sft_lines += 1

    def _report_left_out(self) -> None:
        if self._left_out:
            log.warning("%d conversations hold a secret, and are left out of eval.sft_file.", self._left_out)

    def _add(self, file: IO[bytes], text: str) -> None:
        with self.folder.writing("its results"):
            file.write(text.encode())
            file.flush()


def _create_sft_file(url: str) -> Any:
    try:
        fs, path = fsspec.url_to_fs(url)
        if fs.exists(path) and fs.size(path):
            raise UsageError(f"eval.sft_file: {url} exists; remove it, or name another")
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return fs.open(path, "wb")
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(f"eval.sft_file: cannot write {url}: {error}") from error
