"""Task files in each format, and the tasks that they give."""

import csv
import gzip
import io
import json
from dataclasses import replace

import pyarrow as pa
from pyarrow import parquet

from tests.support.config import make_config
from verl_lite.data.dataset import Reader

DATA = make_config().data


def reader(file, **settings):
    return Reader(replace(DATA, train_files=[str(file)], **settings), needs_answer=True)


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def as_jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def as_table(rows, delimiter=",", spell=json.dumps):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([cell if isinstance(cell, str) else spell(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    "a.jsonl": as_jsonl,
    "a.json": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"version": 1.0, "data": rows}, indent=2),
    "pretty.json": lambda rows: as_jsonl(rows, indent=2),
    "a.csv": as_table,
    "a.tsv": lambda rows: as_table(rows, "\t"),
    "pandas.csv": lambda rows: as_table(rows, spell=repr),
    "a.parquet": as_parquet,
    "a.csv.gz": lambda rows: gzip.compress(as_table(rows).encode()),
}
