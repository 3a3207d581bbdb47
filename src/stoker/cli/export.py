import sys
from pathlib import Path

import click

from stoker.cli import targets
from stoker.cli.shared import warn
from stoker.common.errors import UserError


@click.command()
@click.argument("arguments", metavar="RUN_OR_PATH...", nargs=-1, required=True)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["jsonl", "csv", "parquet"]),
    help="By default the output's suffix, else jsonl.",
)
@click.option("--output", "-o", type=Path, help="A file, in place of stdout.")
@click.option("--latest", is_flag=True, help="Where attempts cover the same steps, keep the later.")
@targets.one_job_option
@targets.step_key_option
@targets.pattern_option
def export(
    arguments: tuple[str, ...],
    file_format: str | None,
    output: Path | None,
    latest: bool,
    one_job: bool,
    step_key: str | None,
    pattern: str | None,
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
        warn(f"skipped {text}")
    if not history.series:
        warn(f"{history.name} has no readings.")
