"""Arguments and checks that several commands have in common."""

import importlib.util
from typing import Annotated

import typer

from stoker.common.errors import missing_extra

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]
ConfigSource = Annotated[
    str,
    typer.Argument(
        metavar="PRESET_OR_YAML", help="tiny, small, gpt2, gpt2-medium, gpt2-large, gpt2-xl, or a YAML file."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to change, such as data.path=book.txt."),
]
ModelSource = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run's id, a checkpoint's folder, or a Hugging Face folder or OWNER/NAME."),
]
WhichCheckpoint = Annotated[str, typer.Option("--checkpoint", help="Of a run's checkpoints: latest, best, or a step.")]


def need_trainer(command: str) -> None:
    """Call this before importing from `stoker.train`."""
    if not all(map(importlib.util.find_spec, ("jax", "equinox", "optax", "orbax", "tokenizers", "safetensors"))):
        raise missing_extra(f"`stoker {command}`", "train")
    from stoker.train.allocator import keep_freed_memory

    keep_freed_memory()
