import sys

import click

from stoker.cli.shared import config_argument, json_option, need_trainer, overrides_argument


@click.command()
@config_argument
@overrides_argument
@json_option
def train(source: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Train a model. The same run.id again resumes.

    The presets are tiny, fast, small, gpt2, gpt2-medium, gpt2-large and gpt2-xl. For example:

    stoker train tiny data.path=book.txt run.id=first
    """
    need_trainer("train")
    from stoker.train.config_loading import load_config

    load_config(source, overrides)  # a mistyped key is refused before JAX takes its seconds to load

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
        result = run_attempt(prepare(source, overrides, store), store)
        if result.sample:
            print(f"\nA sample from the model:\n\n{printable(result.sample).strip()}\n")
    show_report(diagnose(load_run(result.run, is_notable)), as_json)
    sys.exit(result.exit_status)
