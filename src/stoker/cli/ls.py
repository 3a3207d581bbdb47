import sys
import time
from typing import Any

import click

from stoker.cli.shared import json_option


@click.command()
@json_option
@click.option("--project", help="Only this project.")
def ls(as_json: bool, project: str | None) -> None:
    """List the runs in the store, oldest first."""
    from stoker.common.safetext import printable, strict_json
    from stoker.record.listing import list_runs
    from stoker.record.store import Store

    store = Store()
    found = list_runs(store, on_unreadable=lambda message: print(f"stoker: {printable(message)}", file=sys.stderr))
    runs = [run for run in found if project in (None, run["project"])]
    if as_json:
        print(strict_json(runs))
    elif runs:
        _print_table(runs)
    else:
        print(f"No runs in {store.root}. Start one with `stoker train`, or point STOKER_DIR at a store.")


def _print_table(runs: list[dict[str, Any]]) -> None:
    from rich.console import Console

    from stoker.doctor.terminal import OUTCOME_STYLES, plain, plain_table

    names = [key for key in ("id", "project", "group", "name") if any(run[key] for run in runs)]
    table = plain_table(*names, "state", "created", "step", "attempts", left=len(names) + 2)
    for run in runs:
        table.add_row(
            *(plain(run[key] or "") for key in names),
            plain(run["state"], OUTCOME_STYLES[run["state"]]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"])),
            "" if run["step"] is None else f"{run['step']:,}",
            str(run["attempts"]),
        )
    Console().print(table)
