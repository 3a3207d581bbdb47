import gc
import sys

import typer

from stoker.cli.shared import AsJson, ConfigSource, Overrides, need_trainer


def train(source: ConfigSource, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a model. The same run.id again resumes."""
    need_trainer("train")
    from stoker.train.config_loading import load_config

    load_config(source, overrides or [])  # a mistyped key is refused before JAX takes its seconds to load

    from contextlib import redirect_stdout

    from stoker.cli.doctor import show_report
    from stoker.common.safetext import printable
    from stoker.doctor.report import diagnose
    from stoker.doctor.signatures import is_notable
    from stoker.record.loading import load_run
    from stoker.record.store import Store
    from stoker.train.attempt import run_attempt
    from stoker.train.job import prepare

    store = Store()
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a hook may print
        result = run_attempt(prepare(source, overrides or [], store), store)
        if result.sample:
            print(f"\nA sample from the model:\n\n{printable(result.sample).strip()}\n")
    show_report(diagnose(load_run(result.run, is_notable)), as_json)
    gc.freeze()  # exit at once: the time ledger has ended
    raise typer.Exit(result.exit_status)
