import math
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.ls import filter_options, selected_runs
from stoker.cli.shared import json_option
from stoker.common.errors import UserError, did_you_mean
from stoker.common.safetext import strict_json
from stoker.common.units import duration, number

if TYPE_CHECKING:
    from stoker.record.store import RunFolder

_MAX_CONFIG_KEYS, _BAR_CELLS = 12, 40
_SIZE = "info.parameters.total"
_NOT_SETTINGS = ("run.id", "run.name")


def _facts(run: "RunFolder") -> dict[str, Any]:
    from stoker.doctor.report import diagnose, summary
    from stoker.doctor.signatures import is_notable
    from stoker.record.liveness import run_state
    from stoker.record.loading import load_run
    from stoker.record.query import flattened

    report, info = diagnose(load_run(run, is_notable)), run.info()
    whole = report.as_dict()
    return {
        "id": info.id,
        "project": info.project,
        "name": info.name,
        "state": run_state(run),
        **{key: whole[key] for key in ("outcome", "cause", "roles", "throughput", "time")},
        "parameters": report.history.config.get(_SIZE),
        "config": flattened(report.history.config),
        "metrics": {key: summary(series.latest()) for key, series in report.series.items()},
    }


def _cell(value: Any) -> str:
    return (
        ""
        if value is None
        else number(value)
        if isinstance(value, float)
        else f"{value:,}"
        if type(value) is int
        else str(value)[:40]
    )


def _print_table(runs: list[dict[str, Any]], settings: list[str], metrics: list[str]) -> None:

    from stoker.doctor.terminal import plain, plain_table, table_console

    rows: dict[str, list[Any]] = {
        "outcome": ["queued" if run["state"] == "queued" else run["cause"] or run["outcome"] for run in runs]
    }
    rows |= {"parameters": [run["parameters"] for run in runs]} if _SIZE in settings else {}
    settings = [key for key in settings if not key.startswith("info.parameters.")]
    rows |= {key: [run["config"].get(key) for run in runs] for key in settings[:_MAX_CONFIG_KEYS]}
    rows["steps"] = [max((m["last_step"] or 0 for m in run["metrics"].values()), default=None) for run in runs]
    for key in metrics:
        rows |= {
            f"{key} {part}": [run["metrics"].get(key, {}).get(part) for run in runs]
            for part in ("last", "min", "max")[: 2 + ("loss" not in key)]
        }
    rows["tokens/s"] = [run["throughput"]["tokens_per_s"] for run in runs]
    rows["time"] = [run["time"]["total_s"] and duration(run["time"]["total_s"]) for run in runs]
    grid = [["run", *(run["name"] or run["id"] for run in runs)]]
    grid += [[label, *map(_cell, cells)] for label, cells in rows.items() if any(cell is not None for cell in cells)]
    header, *body = grid if len(runs) <= len(grid) else map(list, zip(*grid, strict=True))  # the longer side goes down
    table = plain_table(*header)
    for row in body:
        table.add_row(*map(plain, row))
    table_console().print(table)
    if len(settings) > _MAX_CONFIG_KEYS:
        print(f"{len(settings) - _MAX_CONFIG_KEYS} more settings differ. --json lists them.")


def _print_sizes(runs: list[dict[str, Any]]) -> None:
    """Size against the last loss, if the sizes differ."""
    from stoker.doctor.terminal import plain, plain_table, table_console

    key = next((key for role in ("eval_loss", "train_loss") for run in runs if (key := run["roles"][role])), "")
    points = sorted(
        (run["parameters"], run["metrics"][key]["last"], run["name"] or run["id"])
        for run in runs
        if isinstance(run["parameters"], int) and 0 < run["metrics"].get(key, {}).get("last", 0) < math.inf
    )
    if len({size for size, *_ in points}) > 1:
        table, worst = plain_table("parameters", key, "", "", left=0), max(loss for _, loss, _ in points)
        table.columns[2].justify = table.columns[3].justify = "left"
        for size, loss, name in points:
            table.add_row(f"{size:,}", number(loss), plain("█" * round(_BAR_CELLS * loss / worst), "cyan"), plain(name))
        table_console().print(plain("\nSize against loss", "bold"), table, sep="\n")


@click.command()
@click.argument("runs", metavar="[RUN_OR_GROUP]...", nargs=-1)
@click.option("--metric", multiple=True, help="A metric to show, in place of the losses. The first orders the runs.")
@filter_options
@json_option
def compare(runs: tuple[str, ...], metric: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """Set runs side by side: the settings in which they differ, and their results."""
    from stoker.record.store import Store

    found = [
        _facts(run) for run in ([run for name in runs for run in Store().run_or_group(name)] or selected_runs(filters))
    ]
    if not found:
        raise UserError("There are no runs to compare.")
    known = {key for run in found for key in run["metrics"]}
    if missing := [key for key in metric if key not in known]:
        raise UserError(f"None of these runs has '{missing[0]}'.{did_you_mean(missing[0], known)}")
    if metric:
        found.sort(
            key=lambda run: ((last := run["metrics"].get(metric[0], {}).get("last")) is None or last != last, last or 0)
        )
    keys = dict.fromkeys(key for run in found for key in run["config"] if key not in _NOT_SETTINGS)
    settings = [key for key in keys if any(run["config"].get(key) != found[0]["config"].get(key) for run in found)]
    losses = dict.fromkeys(key for role in ("train_loss", "eval_loss") for run in found if (key := run["roles"][role]))
    if as_json:
        print(strict_json({"differing": settings, "runs": found}))
    else:
        _print_table(found, settings, list(metric or losses))
        _print_sizes(found)
