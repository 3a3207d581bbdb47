"""The `stoker` command."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from stoker import __version__
from stoker.cli import convert, doctor, evaluate, export, importing, ls, params, sample, train
from stoker.common.errors import UserError
from stoker.common.safetext import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "doctor": doctor.doctor,
    "import": importing.import_logs,
    "ls": ls.ls,
    "export": export.export,
    "params": params.params,
    "eval": evaluate.evaluate,
    "sample": sample.sample,
    "convert": convert.convert,
}
for name, command in COMMANDS.items():
    app.command(name, no_args_is_help=name not in ("ls", "doctor", "import"))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stoker {__version__}")
        raise typer.Exit


@app.callback()
def stoker(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train transformers, record every run in plain files, and explain any run."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="stoker")
    except BrokenPipeError:  # as in `stoker export RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")


def _fail(message: str) -> None:
    print(f"stoker: {printable(message)}", file=sys.stderr)
    sys.exit(2)
