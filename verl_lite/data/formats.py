"""Rows from one open file. Its content decides the format, since its extension may be wrong."""

import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any, cast

from verl_lite.data import values
from verl_lite.data.columns import Columns
from verl_lite.data.json_rows import read_json
from verl_lite.data.tables import layout_of, read_table
from verl_lite.errors import UsageError

_START = 2**16
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*(\{\s*["}]|\]\s*\Z))')
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_file(file: IO[bytes], path: str, columns: Columns) -> Iterator[tuple[str, object]]:
    if (start := _peek(file)).startswith(b"\x1f\x8b"):
        start = _peek(file := cast(IO[bytes], gzip.GzipFile(fileobj=file)))
    if start.startswith(b"PAR1"):
        return _read_parquet(file, path)
    if start.startswith(_WORKBOOKS):
        raise UsageError(f"{path} is a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive")

    encoding, suffixes = json.detect_encoding(start), PurePath(path.lower()).suffixes
    opening = io.StringIO(start.decode(encoding, "replace"), newline=None).read()
    # Undecodable bytes are let through here, so that the error can name their row.
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    if not _JSON.match(opening):
        layout = layout_of(opening, columns, "\t" if {".tsv", ".tab"} & {*suffixes} else ",")
        if "\0" in opening and not layout.named:
            raise UsageError(f"{path} is neither text nor parquet. Files must be JSONL, JSON, CSV, TSV or parquet")
        is_table = layout.named and not opening.lstrip().startswith(("{", "[", "#", "/"))
        if is_table or not {".json", ".jsonl", ".ndjson"} & {*suffixes}:
            return read_table(text, path, layout)
    return read_json(text, path, columns)


def _peek(file: IO[bytes]) -> bytes:
    start = file.read(_START)
    file.seek(0)
    return start


def _read_parquet(file: IO[bytes], path: str) -> Iterator[tuple[str, object]]:
    from pyarrow import parquet  # slow to import, and text does not need it

    table, number = parquet.ParquetFile(file), 0
    if twice := [name for name, count in Counter(table.schema_arrow.names).items() if count > 1]:
        raise UsageError(f"{path}: two columns are named {twice[0]!r}; rename one")
    if any(1 + _depth(field.type) > values.MAX_DEPTH for field in table.schema_arrow):
        raise UsageError(f"{path}, row 1: {values.TOO_DEEP}")
    for batch in table.iter_batches(1024):
        for index in range(len(batch)) if batch.nbytes > values.MAX_ROW_SIZE else ():
            if batch.slice(index, 1).nbytes > values.MAX_ROW_SIZE:
                raise UsageError(f"{path}, row {number + index + 1}: {values.TOO_LARGE}")
        for row in batch.to_pylist():
            number += 1
            row.pop("__index_level_0__", None)  # pandas writes it for a filtered or shuffled frame
            yield f"{path}, row {number}", row


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)
