import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import targets
from stoker.common.errors import UserError


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"


def export(
    arguments: Annotated[list[str], typer.Argument(metavar="RUN_OR_PATH...", help="A run, or the files of one job.")],
    file_format: Annotated[
        Format | None, typer.Option("--format", help="By default the output's suffix, else jsonl.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, in place of stdout.")] = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Where attempts cover the same steps, keep the later.")
    ] = False,
    one_job: targets.OneJob = False,
    step_key: targets.StepKey = None,
    pattern: targets.Pattern = None,
) -> None:
    """Write a run's readings, one a row."""
    from stoker.record.export import WRITERS, readings

    with targets.opened(arguments, one_job) as opened:
        history = targets.history_of(
            targets.only(opened.find(), "export"), targets.reader_options(None, step_key, pattern)
        )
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
        targets.warn(f"skipped {text}")
    if not history.series:
        targets.warn(f"{history.name} has no readings.")
