import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli import targets
from stoker.cli.shared import json_option, settle_jobs, warn
from stoker.common.errors import UserError
from stoker.common.safetext import strict_json

if TYPE_CHECKING:
    from stoker.doctor.report import Report
    from stoker.ingest.jobs import Job
    from stoker.ingest.options import Options
    from stoker.record.store import RunFolder


def show_report(report: "Report", as_json: bool, all_metrics: bool = False, markdown: bool = False) -> None:
    if as_json:
        print(strict_json(report.as_dict()))
    elif markdown:
        from stoker.doctor.markdown import markdown_report

        print(markdown_report(report, all_metrics))
    else:
        from rich.console import Console

        from stoker.doctor.terminal import print_report

        print_report(Console(), report, all_metrics)


def _show_overview(reports: list[dict[str, Any]], as_json: bool, markdown: bool) -> None:

    from stoker.doctor.markdown import markdown_overview
    from stoker.doctor.overview import cause_totals, print_overview
    from stoker.doctor.terminal import table_console

    if as_json:
        print(strict_json({"jobs": reports, "totals": cause_totals(reports)}))
    elif markdown:
        print(markdown_overview(reports))
    else:
        print_overview(table_console(), reports)


def _write_page(reports: list[dict[str, Any]], file: str) -> None:
    from stoker.web.report_page import report_page

    if file == "-":
        print(report_page(reports), end="")
    else:
        Path(file).write_text(report_page(reports))
        warn(f"wrote {file}")


def _diagnose_all(
    found: "list[Job | RunFolder]", options: "Options", for_page: bool
) -> "tuple[list[dict[str, Any]], Report | None]":
    """Each job's report as JSON, and the last in full. Files in a folder that show no training are left out."""
    from stoker.common.units import counted
    from stoker.doctor.report import Report, diagnose

    describe, timed_ranks = Report.as_dict, 1
    if for_page:
        from stoker.doctor.timeline import MAX_RANKS
        from stoker.web.diagnosis import described

        describe, timed_ranks = described, MAX_RANKS  # type: ignore[assignment]
    reports, last, passed_over = [], None, 0
    for target in found:
        try:
            report = diagnose(targets.history_of(target, options, timed_ranks))
        except (UserError, OSError) as error:
            if len(found) == 1:
                raise
            warn(str(error))  # one job must not hide the others
            continue
        if getattr(target, "found_in_folder", False) and not report.shows_training:
            passed_over += 1
        else:
            reports.append(describe(report))
            last = report
    if passed_over:
        warn(f"passed over {counted(passed_over, 'file')} with no training in {'it' if passed_over == 1 else 'them'}.")
    return reports, last


def _follow(opened: targets.Targets, options: "Options") -> None:
    """Say what is new, until the job has ended."""
    from stoker.doctor.report import diagnose
    from stoker.doctor.terminal import progress_line

    said: set[str] = set()
    for _ in opened.growth():
        report = diagnose(targets.history_of(targets.only(opened.find(), "--follow"), options))
        news = {(line := progress_line(report)): line} | {
            f"{f.kind} {f.severity}": f"{f.kind}: {f.summary}" for f in report.findings
        }
        for key in [key for key in news if key not in said]:
            warn(news[key])
        said |= set(news)
        if report.outcome in ("finished", "failed", "interrupted") and not opened.copiers:
            return


@click.command()
@click.argument("arguments", metavar="RUN_OR_PATH...", nargs=-1)
@json_option
@click.option("--markdown", is_flag=True, help="Print Markdown, for a bug report.")
@click.option(
    "--html", is_flag=False, flag_value="-", metavar="[FILE.html]", help="Write one page, to send to a colleague."
)
@click.option("--check", is_flag=True, help="Exit 1 if a run failed, was stopped or is ruined.")
@click.option("--all-metrics", is_flag=True, help="List every metric.")
@click.option("--explain", is_flag=True, help="Show how the lines were read, and which were not.")
@targets.follow_option
@targets.one_job_option
@targets.loss_key_option
@targets.step_key_option
@targets.pattern_option
def doctor(
    arguments: tuple[str, ...],
    as_json: bool,
    markdown: bool,
    html: str | None,
    check: bool,
    all_metrics: bool,
    explain: bool,
    follow: bool,
    one_job: bool,
    loss_key: str | None,
    step_key: str | None,
    pattern: str | None,
) -> None:
    """Say how a run went: its curves, where its time went, and why it died.

    It takes runs' ids, log files, folders, and - for standard input.
    """
    options = targets.reader_options(loss_key, step_key, pattern)
    if html and html != "-" and not html.lower().endswith((".html", ".htm")):  # `--html LOG` must not overwrite the log
        arguments, html = (html, *arguments), "-"
    if html and (explain or as_json or markdown):
        raise UserError("--html cannot be combined with --json, --markdown or --explain.")
    with targets.opened(arguments, one_job, follow) as opened:
        if follow:
            _follow(opened, options)
        if explain:
            from stoker.cli.explain import show_explanation

            show_explanation(targets.only(opened.find(), "--explain"), options, as_json)
            return
        found = opened.find()
        settle_jobs([one for one in found if not hasattr(one, "files")])
        reports, last = _diagnose_all(found, options, bool(html))
        if not reports and found and not any(getattr(one, "found_in_folder", False) for one in found):
            raise UserError("None of these could be read.")
        if html:
            _write_page(reports, html)
        elif last and len(reports) == 1:
            show_report(last, as_json, all_metrics, markdown)
        else:
            _show_overview(reports, as_json, markdown)
    if check and any(report["cause"] or report["outcome"] in ("failed", "interrupted") for report in reports):
        sys.exit(1)
