"""The error that the command line shows as one message, with exit status 2."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the cause."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def missing_extra(need: str, extra: str) -> UserError:
    return UserError(
        f"{need} needs Stoker's '{extra}' extra. In a clone of Stoker run: pip install '.[{extra}]' "
        f"(from a git URL: pip install 'stoker[{extra}] @ git+URL')"
    )
