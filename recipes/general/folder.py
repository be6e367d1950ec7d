"""Reads and checks a task's folder. The host only ever copies its files, and runs none of them."""

import fnmatch
import json
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .manifest import VERIFIER_COMMAND, VERIFIER_SCRIPT, Manifest, Upload, default_manifest
from .rows import FolderRow
from .rubric import Rubric, VerifierMeta
from .sandboxes import Files, below, bytes_of

_Model = TypeVar("_Model", bound=BaseModel)
_UPGRADE = (
    "manifest.json has a rubric, which belongs in verifier_meta.json. Rename the file to that and its key `rubric` to "
    "`items`, and name the tools in its audit scripts mcp__SERVER__FUNCTION. Every public function in tools/ is a "
    "tool, so drop the MCPServer and its decorators, and start the names of helpers with an underscore"
)


@dataclass(frozen=True)
class TaskFolder:
    """What the folder of a `general_agent` row holds. README.md describes its layout."""

    path: Path
    files: Files  # by their paths in the folder
    manifest: Manifest
    meta: VerifierMeta
    rubric: Rubric | None  # None if the task has its own verifier
    protected_files: list[str]  # relative to the workspace
    instruction: str

    def placed(self, uploads: list[Upload]) -> Files:
        """Return the files of the uploads by their paths in the sandbox."""
        return _placed(self.files, uploads)

    def first_workspace(self) -> Files:
        """Return the files that the workspace starts with, by their paths in it."""
        return _first_workspace(self.files, self.manifest)


def read_folder(row: FolderRow) -> TaskFolder:
    """Return the row's task folder, or raise a ValueError or OSError that names what is wrong with it."""
    path = Path(row.env_task_dir)
    try:
        files = _files_of(row)
        manifest = _read_manifest(files, row.cwd)
        has_own_verifier = manifest.verifier.command != VERIFIER_COMMAND
        has_own_verifier |= VERIFIER_SCRIPT in _placed(files, manifest.sidecar_uploads())
        meta_fields = _json_of(files, "verifier_meta.json")
        meta = _validated(VerifierMeta, meta_fields, "verifier_meta.json")
        rubric = None if has_own_verifier else _read_rubric(files, meta_fields)
        workspace = _first_workspace(files, manifest)
        protected_files = _matching(workspace, rubric.protected.files) if rubric else []
        instruction = row.problem_statement or _text_of(files, "instruction.md").strip()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return TaskFolder(path, files, manifest, meta, rubric, protected_files, instruction)


def server_names(tools: Files) -> list[str]:
    """Return the servers among the files of a tools/ folder, in the order of their ports."""
    modules = [name.removesuffix(".py") for name in tools if name.endswith(".py") and "/" not in name]
    return sorted(name for name in modules if not name.startswith(("_", ".")) and name != "tools_test")


def _files_of(row: FolderRow) -> Files:
    """Return the folder's files, with the row's own laid over them, and with the tools that come from `apps_dir`."""
    files = _walk(Path(row.env_task_dir))
    files |= {posixpath.normpath(name): text.encode() for name, text in row.task_files.items() if text is not None}
    if not row.apps_dir:
        return files
    apps = _walk(Path(row.apps_dir))
    unused = {f"{name}.py" for name in set(server_names(apps)) - _database_names(files)}
    return {f"tools/{name}": file for name, file in apps.items() if name not in unused} | files


def _walk(root: Path) -> Files:
    """Return the files and the empty folders below `root`. A file may be a link, as those of a hub's cache are."""
    found: Files = {}
    for folder, folder_names, file_names in os.walk(root):
        folder_names[:] = [name for name in folder_names if name != "__pycache__"]
        for name in [*file_names, *folder_names]:
            path = Path(folder, name)
            relative = str(path.relative_to(root))
            if path.is_file():
                found[relative] = path
            elif path.is_symlink() or not path.is_dir():
                raise ValueError(f"{relative} is neither a file, a link to one, nor a real folder")
            elif not any(path.iterdir()):
                found[relative] = None
    return found


def _database_names(files: Files) -> set[str]:
    paths = [PurePosixPath(name) for name in below(files, "system")]
    return {path.parts[0] for path in paths if path.parts[1:] in (("state.db",), ("state.sql",))}


def _read_manifest(files: Files, cwd: str) -> Manifest:
    """Return the folder's manifest, or the default one if it has none."""
    if "manifest.json" in files:
        fields = _json_of(files, "manifest.json")
        if "rubric" in fields:
            raise ValueError(_UPGRADE)
        fields["cwd"] = fields.get("cwd") or cwd
    else:
        servers = server_names(below(files, "tools"))
        unserved = _database_names(files).difference(servers)
        if unserved:
            name = min(unserved)
            raise ValueError(f"system/{name} has no tools/{name}.py, and apps_dir has no {name}.py")
        fields = default_manifest({name.partition("/")[0] for name in files}, servers, cwd)
    manifest = _validated(Manifest, fields, "manifest.json")
    for upload in [*manifest.uploads, *manifest.verifier.uploads]:
        if not _placed(files, [upload]):
            raise ValueError(f"manifest.json uploads {upload.source}, which is not in the folder")
    return manifest


def _read_rubric(files: Files, fields: dict[str, Any]) -> Rubric:
    if "verifier_meta.json" not in files:
        raise ValueError("it has no verifier_meta.json, and no run_verify.py of its own")
    if "verify.py" in files:  # Its rubric is written for that file, and would mean something else here.
        raise ValueError(f"it has a verify.py, and nothing puts a {VERIFIER_SCRIPT} into the sidecar to run it")
    rubric = _validated(Rubric, fields, "verifier_meta.json")
    if rubric.check_code and "verifier.py" in files:
        raise ValueError("the rules are both in verifier.py and in the check_code of verifier_meta.json")
    rubric.check_code = rubric.check_code or _text_of(files, "verifier.py")
    for table in rubric.protected.tables:
        if table.partition(".")[0] not in _database_names(files):
            raise ValueError(f"the protected table {table} is not NAME.TABLE of a system/NAME/state.db")
    return rubric


def _matching(workspace: Files, patterns: list[str]) -> list[str]:
    """Return the workspace's files that match a pattern, or lie in a folder that does. Each pattern must match."""
    paths = [name for name, file in workspace.items() if file is not None]
    protected = set()
    for pattern in patterns:
        found = [path for path in paths if _matches(path.split("/"), posixpath.normpath(pattern).split("/"))]
        if not found:
            raise ValueError(f"the protected file {pattern} is not in workspace/")
        protected.update(found)
    return sorted(protected)


def _matches(names: list[str], pattern: list[str]) -> bool:
    """Return whether a path starts with what a glob pattern matches. Both are given by their parts."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names)))
    return bool(names) and fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _placed(files: Files, uploads: list[Upload]) -> Files:
    placed: Files = {}
    for upload in uploads:
        if upload.source in files:
            placed[upload.target] = files[upload.source]
        placed |= {f"{upload.target}/{name}": file for name, file in below(files, upload.source).items()}
    return placed


def _first_workspace(files: Files, manifest: Manifest) -> Files:
    return below(_placed(files, manifest.uploads_to("main")), manifest.cwd)


def _text_of(files: Files, name: str) -> str:
    """Return the text of a file, or no text if there is no such file."""
    file = files.get(name)
    try:
        return "" if file is None else bytes_of(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8") from None


def _json_of(files: Files, name: str) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        fields = json.loads(_text_of(files, name)) if name in files else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return fields


def _validated(model: type[_Model], fields: dict[str, Any], file_name: str) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        if field:
            message = f"the field {field}: {message}"
        raise ValueError(f"{file_name}: {message}") from None
