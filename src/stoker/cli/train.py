import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import click

from stoker.cli.shared import config_argument, json_option, need_trainer, overrides_argument
from stoker.common.safetext import printable
from stoker.track.job.membership import GAVE_UP, LauncherLine, membership

if TYPE_CHECKING:
    from stoker.record.store import RunFolder

LOCAL_RESTARTS = 3


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At its descriptor: a hook may print, and so does the C++ that connects processes."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def _to_whoever_reads() -> Iterator[None]:
    """For the closing words. The exit status is the run's, even if the pipe or the terminal has gone."""
    try:
        yield
        sys.stdout.flush()
    except (OSError, SystemExit) as error:  # Rich exits on a broken pipe
        if isinstance(error, OSError) and error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _report(run: "RunFolder", as_json: bool) -> None:
    from stoker.cli.doctor import show_report
    from stoker.doctor.report import diagnose_run

    with _to_whoever_reads():
        show_report(diagnose_run(run), as_json)


@click.command()
@config_argument
@overrides_argument
@json_option
@click.option(
    "--processes", type=click.IntRange(1, 1 << 16), help="The job's processes. Without --rank, all start here."
)
@click.option("--rank", type=click.IntRange(0), help="This process's number in a job that you start on each host.")
@click.option("--coordinator", metavar="HOST:PORT", help="Where rank 0 listens, or auto on a TPU pod.")
@click.option(
    "--restarts",
    type=click.IntRange(0),
    help=f"After a process dies or hangs. By default {LOCAL_RESTARTS} if all start here, and else 0.",
)
def train(
    source: str,
    overrides: tuple[str, ...],
    as_json: bool,
    processes: int | None,
    rank: int | None,
    coordinator: str | None,
    restarts: int | None,
) -> None:
    """Train a model. The same run.id again resumes.

    The presets are tiny, small, gpt2, gpt2-medium, gpt2-large, gpt2-xl and olmax, and with recipes that learn
    sooner, fast, fast-tiny, fast-small and fast-gpt2. finetune is for the model that init_from names. For video there
    are video-tokenizer, fast-tokenizer, action-model and world-model. For example:

    stoker train tiny data.path=book.txt run.id=first
    """
    need_trainer("train")
    from stoker.train.config.loading import load_config

    load_config(source, overrides)  # a mistyped key is refused before JAX takes its seconds to load
    member, line = membership(processes, rank, coordinator), LauncherLine.inherited()
    if member is None or restarts:
        from stoker.launch.supervisor import Supervisor

        restarts = LOCAL_RESTARTS if restarts is None else restarts
        count = member.size if member else processes or 1
        ending = Supervisor([source, *overrides], count, member, restarts).run(quiet_stdout=as_json)
        if ending.run:
            _report(ending.run, as_json)
        sys.exit(ending.status)
    if line:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes it on

    from stoker.record.store import Store
    from stoker.train.job.attempt import joined, run_job
    from stoker.train.job.signals import StopRequest

    with _stdout_to_stderr() if as_json else nullcontext(), joined(member, [source, *overrides]) as group:
        result = run_job(source, overrides, Store(), StopRequest(hears_ctrl_c=line is None), group, launcher=line)
        if result.sample:
            with _to_whoever_reads():
                print(f"\nA sample from the model:\n\n{printable(result.sample).strip()}\n")
    if group.leads and not line:
        _report(result.run, as_json)
    sys.exit(GAVE_UP if line and result.exit_status == 1 and not result.crash else result.exit_status)
