"""Arguments and checks that several commands have in common."""

import importlib.util
import sys

import click

from stoker.common.errors import missing_extra
from stoker.common.safetext import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")
config_argument = click.argument("source", metavar="PRESET_OR_YAML")
overrides_argument = click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
model_argument = click.argument("model", metavar="MODEL")
checkpoint_option = click.option(
    "--checkpoint", default="latest", show_default=True, help="Of a run's checkpoints: latest, best, or a step."
)


def need_trainer(command: str) -> None:
    """Call this before importing from `stoker.train`."""
    if not all(map(importlib.util.find_spec, ("jax", "equinox", "optax", "orbax", "tokenizers", "safetensors"))):
        raise missing_extra(f"`stoker {command}`", "train")
    from stoker.train.allocator import keep_freed_memory

    keep_freed_memory()


def warn(message: str) -> None:
    print(f"stoker: {printable(message)}", file=sys.stderr)
