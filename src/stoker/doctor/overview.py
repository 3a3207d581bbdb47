"""Many jobs at once: a line for each, and totals by cause. It works from reports as JSON, which hold no curves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from stoker.common.units import counted, duration, number
from stoker.doctor.terminal import OUTCOME_STYLES, plain, plain_table

JOB_COLUMNS = ("job", "outcome", "cause", "step", "loss", "time")


def job_row(report: Mapping[str, Any]) -> list[str]:
    loss = report["metrics"].get(report["roles"]["train_loss"], {})
    step, seconds = loss.get("last_step"), report["time"]["total_s"]
    return [
        report["run"],
        report["outcome"],
        report["cause"] or "",
        "" if step is None else f"{step:,}",
        number(loss["last"]) if loss else "",
        "" if seconds is None else duration(seconds),
    ]


def cause_totals(reports: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """A job without a cause counts under its outcome."""
    return dict(Counter(report["cause"] or report["outcome"] for report in reports).most_common())


def print_overview(console: Console, reports: Sequence[Mapping[str, Any]]) -> None:
    table = plain_table(*JOB_COLUMNS, left=3)
    for column in table.columns[1:]:
        column.no_wrap = True
    for report in reports:
        name, outcome, *rest = job_row(report)
        table.add_row(plain(name), plain(outcome, OUTCOME_STYLES[outcome]), *map(plain, rest))
    totals = ", ".join(f"{count} {cause}" for cause, count in cause_totals(reports).items())
    console.print(table, plain(f"\n{counted(len(reports), 'job')}: {totals}"), sep="\n")
