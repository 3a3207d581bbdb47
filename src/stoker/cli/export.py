import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stoker.common.errors import UserError


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id or folder.")],
    file_format: Annotated[
        Format | None, typer.Option("--format", help="By default the output's suffix, else jsonl.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, in place of stdout.")] = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Where attempts cover the same steps, keep the later.")
    ] = False,
) -> None:
    """Write a run's readings, one a row."""
    from stoker.record.export import WRITERS, readings
    from stoker.record.loading import load_run
    from stoker.record.store import Store

    history = load_run(Store().find(run))
    suffix = output.suffix.lstrip(".").lower() if output else ""
    chosen = file_format or (suffix if suffix in WRITERS else "jsonl")
    if chosen == "parquet" and not output and sys.stdout.isatty():
        raise UserError("Parquet is not for a terminal. Add --output FILE.")
    rows = readings({key: series.latest() if latest else series for key, series in history.series.items()})
    if output:
        with output.open("wb") as file:
            WRITERS[chosen](rows, file)
    else:
        WRITERS[chosen](rows, sys.stdout.buffer)
    for text in history.skipped:
        print(f"stoker: skipped {text}", file=sys.stderr)
