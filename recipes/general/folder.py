"""A task's folder on the host, which no episode changes or sees."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from .rows import FolderRow, Manifest


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    apps: Path | None
    manifest: Manifest
    instruction: str
    verifier: str  # the source of its rules
    servers: list[str]
    protected_files: list[str]

    def digests(self) -> dict[str, str]:
        """Of each file that the workspace starts with."""
        workspace = self.path / "workspace"
        return {name: hashlib.sha256((workspace / name).read_bytes()).hexdigest() for name in _files(workspace, "**/*")}


def read_folder(row: FolderRow) -> TaskFolder:
    """Raises ValueError or OSError, naming what is wrong."""
    path, apps = Path(row.env_task_dir), Path(row.apps_dir) if row.apps_dir else None
    try:
        manifest = Manifest.model_validate_json((path / "manifest.json").read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        field, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise ValueError(f"{path}/manifest.json: {f'the field {field}: ' if field else ''}{message}") from None

    servers = {file.stem for file in path.glob("tools/[!_.]*.py")}
    systems = {file.parent.name for kind in ("db", "sql") for file in path.glob(f"system/*/state.{kind}")}
    for name in systems - servers:
        if not (apps and (apps / f"{name}.py").is_file()):
            raise ValueError(f"{path}: system/{name} has no tools/{name}.py, and apps_dir has no {name}.py")
    for table in manifest.protected.tables:
        if table.partition(".")[0] not in systems:
            raise ValueError(f"{path}: the protected table {table} is not NAME.TABLE of a system/NAME/state.db")
    protected: set[str] = set()
    for pattern in manifest.protected.files:
        if not (found := _files(path / "workspace", pattern) + _files(path / "workspace", f"{pattern}/**/*")):
            raise ValueError(f"{path}: the protected file {pattern} is not in workspace/")
        protected.update(found)

    instruction = (path / "instruction.md").read_text("utf-8-sig").strip()
    verifier = (path / "verifier.py").read_text("utf-8-sig") if manifest.items("rule") else ""
    return TaskFolder(path, apps, manifest, instruction, verifier, sorted(servers | systems), sorted(protected))


def _files(folder: Path, pattern: str) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.glob(pattern) if file.is_file() and not file.is_symlink()]
