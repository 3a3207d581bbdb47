"""The `stoker` command."""

import gc
import importlib
import os
import sys

import click

from stoker import __version__
from stoker.cli.shared import warn
from stoker.common.errors import UserError, did_you_mean

COMMANDS = {  # the module in this package, and its function
    "train": "train.train",
    "doctor": "doctor.doctor",
    "replay": "replay.replay",
    "ui": "ui.ui",
    "import": "importing.import_logs",
    "submit": "submit.submit",
    "jobs": "jobs.jobs",
    "cancel": "jobs.cancel",
    "exec": "execute.execute",
    "watch": "watch.watch",
    "stacks": "stacks.stacks",
    "ls": "ls.ls",
    "logs": "logs.logs",
    "compare": "compare.compare",
    "artifacts": "artifacts.artifacts",
    "tag": "manage.tag",
    "rm": "manage.rm",
    "mv": "manage.mv",
    "du": "disk.du",
    "gc": "disk.gc",
    "sync": "sync.sync",
    "export": "export.export",
    "params": "params.params",
    "plan": "plan.plan",
    "eval": "evaluate.evaluate",
    "sample": "sample.sample",
    "chat": "chat.chat",
    "encode": "coding.encode",
    "decode": "coding.decode",
    "play": "play.play",
    "convert": "convert.convert",
}


class _Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            raise click.UsageError(f"No such command '{cmd_name}'.{did_you_mean(cmd_name, COMMANDS)}", ctx)
        module, function = COMMANDS[cmd_name].split(".")
        command: click.Command = getattr(importlib.import_module(f"stoker.cli.{module}"), function)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="stoker %(version)s")
def stoker() -> None:
    """Train transformers, record every run in plain files, and explain any run."""


def main() -> None:
    gc.set_threshold(100_000)  # most of a short command is imports, which make no garbage
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        stoker(prog_name="stoker")
    except BrokenPipeError:  # as in `stoker export RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
    finally:
        gc.freeze()  # or the interpreter walks every object once more on its way out


def _fail(message: str) -> None:
    warn(message)
    sys.exit(2)
