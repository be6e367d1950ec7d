"""Copies the checkpoint of trainer.resume_from_path into a run's folder, where the run resumes from it as usual."""

import logging
import shutil

from verl_lite.core.errors import UsageError
from verl_lite.storage.catalog import POINTER, Checkpoints
from verl_lite.storage.locate import open_checkpoint
from verl_lite.storage.manifest import Origin
from verl_lite.storage.resume import start_at
from verl_lite.storage.run_folder import RunFolder
from verl_lite.storage.step_folders import MANIFEST, folder_of

log = logging.getLogger(__name__)
_KEY = "trainer.resume_from_path"
_RECORD = "checkpoints/resumed_from.txt"  # With it, the same command can later go on from the run's own checkpoints.


def check_import(folder: RunFolder, url: str, origin: Origin, *, allow_changes: bool) -> None:
    """Raise UsageError, before anything is copied, unless this run may go on from the checkpoint."""
    if _needs_import(folder, url):
        start_at(*open_checkpoint(url, _KEY), origin, allow_changes=allow_changes)


def _needs_import(folder: RunFolder, url: str) -> bool:
    """Return whether the folder has yet to get the checkpoint. Raise UsageError if it holds another run."""
    checkpoints = Checkpoints(folder)
    latest = checkpoints.latest_step()
    if latest is not None and folder.read(_RECORD) == url:
        return False
    _, manifest = open_checkpoint(url, _KEY)
    if latest is not None and checkpoints.manifest(latest) != manifest:
        raise UsageError(
            f"{_KEY}: {folder.url} has a checkpoint of its own, of step {latest}. "
            f"Use another trainer.run_dir, or leave {_KEY} out to go on from that one"
        )
    return True


def import_checkpoint(folder: RunFolder, url: str) -> None:
    """Make the checkpoint the folder's latest, unless that was done before."""
    if not _needs_import(folder, url):
        return
    source, manifest = open_checkpoint(url, _KEY)
    folder.write(_RECORD, url)
    if Checkpoints(folder).latest_step() is not None:  # It is the folder's own latest checkpoint.
        return
    step_folder = folder_of(manifest.step)
    if MANIFEST in folder.names(step_folder) and Checkpoints(folder).manifest(manifest.step) != manifest:
        raise UsageError(f"{_KEY}: {folder.url} has another {step_folder}. Use another trainer.run_dir")
    log.info("Copying step %d from %s.", manifest.step, source.folder.url)
    groups = source.groups(manifest).rstrip("/")
    names = [f"{step_folder}/{name}" for name in manifest.sizes]
    names += [f"{groups}/{name}" for name in source.folder.sizes(groups)]
    if MANIFEST not in folder.names(step_folder):
        for name in [*names, f"{step_folder}/{MANIFEST}"]:  # A copy that is cut short has no manifest.
            _copy(source.folder, folder, name)
    folder.write(POINTER, str(manifest.step))


def _copy(source: RunFolder, target: RunFolder, name: str) -> None:
    path = target.path(name)
    with target.writing(name):
        if target.is_local:
            target.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        with source.fs.open(source.path(name), "rb") as original, target.fs.open(path, "wb") as copy:
            shutil.copyfileobj(original, copy)
