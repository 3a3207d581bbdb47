"""The user's own functions, called at each logged step."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from stoker.common.errors import UserError

# Takes the step and its readings. Whatever it returns is logged with them.
Hook = Callable[[int, Mapping[str, float]], Mapping[str, float] | None]


def load_named(name: str, key: str) -> object:
    """What MODULE:NAME stands for. The module may be in the current folder."""
    module, _, attribute = name.partition(":")
    if not module.startswith("stoker."):
        folders = (os.environ.get("STOKER_CODE"), str(Path.cwd()))  # a job's copy of the folder comes first
        sys.path += [folder for folder in folders if folder and folder not in sys.path]
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        raise UserError(f"{key}: cannot load '{name}': {type(error).__name__}: {error}") from error


def load_hook(name: str) -> Hook:
    if ":" not in name:
        raise UserError(f"log.hooks: '{name}' should be MODULE:FUNCTION.")
    if not callable(hook := load_named(name, "log.hooks")):
        raise UserError(f"log.hooks: '{name}' is not a function.")
    return hook
