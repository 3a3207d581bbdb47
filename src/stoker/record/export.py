"""A history's readings as a table: JSON lines, CSV or Parquet."""

import csv
import io
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import msgspec

from stoker.common.errors import missing_extra
from stoker.common.safetext import spreadsheet_cell, strict_number
from stoker.record.history import FIRST_DATED_TIME, NO_RANK, Series, in_order

_BATCH = 1 << 16


class Reading(NamedTuple):
    key: str
    value: float
    step: int | None
    time: float | None
    rank: int | None
    attempt: int


def readings(series: dict[str, Series]) -> Iterator[Reading]:
    """Every reading, in the order in which it was written."""
    for key, value, step, time, attempt, rank, _ in in_order(series):
        yield Reading(
            key,
            value,
            int(step) if math.isfinite(step) else None,
            time if FIRST_DATED_TIME < time < math.inf else None,
            None if rank == NO_RANK else rank,
            attempt,
        )


def write_jsonl(rows: Iterable[Reading], out: IO[bytes]) -> None:
    encode = msgspec.json.Encoder().encode
    out.writelines(encode(row._asdict() | {"value": strict_number(row.value)}) + b"\n" for row in rows)


def write_csv(rows: Iterable[Reading], out: IO[bytes]) -> None:
    text = io.TextIOWrapper(out, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(Reading._fields)
    writer.writerows((spreadsheet_cell(row.key), *row[1:]) for row in rows)
    text.detach()


def write_parquet(rows: Iterable[Reading], out: IO[bytes]) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise missing_extra("Writing Parquet", "parquet") from error
    types = (pa.string(), pa.float64(), pa.int64(), pa.float64(), pa.int32(), pa.int32())
    schema = pa.schema(zip(Reading._fields, types, strict=True))
    remaining = iter(rows)
    with pq.ParquetWriter(out, schema) as writer:
        while batch := list(itertools.islice(remaining, _BATCH)):
            writer.write_table(pa.table([list(column) for column in zip(*batch, strict=True)], schema=schema))


WRITERS = {"jsonl": write_jsonl, "csv": write_csv, "parquet": write_parquet}
