import sys

import click

from stoker.cli import targets


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--id", "run_id", help="The same id again is the run's next attempt.")
@click.option("--project", default="default", show_default=True, help="The run's project.")
@click.option("--group", help="The run's group.")
@click.option("--name", help="The run's name.")
@click.option("--tag", multiple=True, help="A tag. May be repeated.")
@targets.loss_key_option
@targets.step_key_option
@targets.pattern_option
def execute(
    command: tuple[str, ...],
    run_id: str | None,
    project: str,
    group: str | None,
    name: str | None,
    tag: tuple[str, ...],
    loss_key: str | None,
    step_key: str | None,
    pattern: str | None,
) -> None:
    """Run any command as a tracked run, and exit with its status."""
    from stoker.launch.wrapping import hold_signals, run_command

    hold_signals()

    from stoker.ingest.options import Options, compile_pattern
    from stoker.record.store import RunInfo, Store

    options = Options(loss_key, step_key, compile_pattern(pattern) if pattern else None, notable=lambda text: False)
    sys.exit(run_command(command, Store(), RunInfo(run_id or "", project, group, name, list(tag)), options))
