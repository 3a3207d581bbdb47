"""The user's own functions, called at each logged step."""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from stoker.common.errors import UserError

# Takes the step and its readings. Whatever it returns is logged with them.
Hook = Callable[[int, Mapping[str, float]], Mapping[str, float] | None]


def load_hook(name: str) -> Hook:
    module, colon, function = name.partition(":")
    if not colon:
        raise UserError(f"log.hooks: '{name}' should be MODULE:FUNCTION.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that a job's copy of the code comes first
    try:
        hook: Hook = getattr(importlib.import_module(module), function)
    except Exception as error:  # importing runs the user's code
        raise UserError(f"log.hooks: cannot load '{name}': {type(error).__name__}: {error}") from error
    if not callable(hook):
        raise UserError(f"log.hooks: '{name}' is not a function.")
    return hook
