"""Rows from JSONL and parquet files on any fsspec file system, or from a user's function."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec

from verl_lite.data.task import Row
from verl_lite.errors import UsageError
from verl_lite.plugins import describe_error, is_plugin, load_plugin


def read_rows(spec: str, key: str) -> Iterator[tuple[str, Row]]:
    """Yields each row with its place, such as "train.jsonl, row 3". `key` says where `spec` came from."""
    for place, row in _call_function(spec, key) if is_plugin(spec) else _read_files(spec, key):
        if not isinstance(row, dict):
            raise UsageError(f"{place}: a row must be an object with named fields, not {type(row).__name__}")
        yield place, row


def folder_of(place: str) -> Path:
    """Of the file that a row came from."""
    return Path(place.rpartition(", row ")[0]).expanduser().absolute().parent


def _call_function(spec: str, key: str) -> Iterator[tuple[str, object]]:
    function = load_plugin(spec, key)
    try:
        for number, row in enumerate(function(), 1):
            yield f"{spec}, row {number}", row
    except Exception as error:
        raise UsageError(f"{key}: {spec} failed with {describe_error(error)}") from error


def _read_files(spec: str, key: str) -> Iterator[tuple[str, object]]:
    try:
        fs, pattern = fsspec.url_to_fs(spec)
        # A name such as data[1].jsonl is a file first and a glob second.
        paths = [pattern] if "*" not in pattern and fs.isfile(pattern) else sorted(fs.glob(pattern))
        if not paths:
            raise UsageError(f"{key}: there is no file {spec}")
        for path in paths:
            if fs.isdir(path):
                raise UsageError(f"{key}: {path} is a folder; name its files, as in {path}/*.jsonl")
            with fs.open(path, "rb", compression="infer") as file:
                yield from _read_file(file, path)
    except UsageError:
        raise
    except Exception as error:  # each file system and codec has its own exceptions
        raise UsageError(f"{key}: cannot read {spec}: {type(error).__name__}: {error}") from error


def _read_file(file: IO[bytes], path: str) -> Iterator[tuple[str, object]]:
    start = file.read(4)
    file.seek(0)
    if start == b"PAR1" or path.endswith(".parquet"):
        return _read_parquet(file, path)
    return _read_jsonl(file, path, "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _read_parquet(file: IO[bytes], path: str) -> Iterator[tuple[str, object]]:
    from pyarrow import parquet  # slow to import, and JSONL does not need it

    rows = (row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row


def _read_jsonl(file: IO[bytes], path: str, encoding: str) -> Iterator[tuple[str, object]]:
    # Undecodable bytes are let through here, so that the error below can name their row.
    for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1):
        if not line.strip():
            continue
        place = f"{path}, row {number}"
        try:
            row = json.loads(line.encode())
        except UnicodeError:
            raise UsageError(f"{place}: the text is not UTF-8; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise UsageError(
                f"{place}: not a JSON object on one line ({reason}). Files must be JSONL or parquet"
            ) from None
        yield place, row
