from typing import TYPE_CHECKING, Annotated

import typer

from stoker.cli.shared import AsJson

if TYPE_CHECKING:
    from stoker.doctor.report import Report


def show_report(report: "Report", as_json: bool, all_metrics: bool = False) -> None:
    if as_json:
        from stoker.common.safetext import strict_json

        print(strict_json(report.as_dict()))
    else:
        from rich.console import Console

        from stoker.doctor.terminal import print_report

        print_report(Console(), report, all_metrics)


def doctor(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id or folder.")],
    as_json: AsJson = False,
    all_metrics: Annotated[bool, typer.Option("--all-metrics", help="List every metric.")] = False,
) -> None:
    """Say how a run went: its curves, where its time went, and why it died."""
    from stoker.doctor.report import diagnose
    from stoker.record.loading import load_run
    from stoker.record.store import Store

    show_report(diagnose(load_run(Store().find(run))), as_json, all_metrics)
