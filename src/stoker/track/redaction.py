"""Keep secrets out of the record: by the name that they go under, by their shape, and by their value."""

import os
import re
from collections.abc import Sequence
from typing import Any

REDACTED = "<redacted>"
_MIN_SECRET_CHARS = 8

_SECRET_NAME = re.compile(
    r"secret|passw(?:or)?d|passphrase|credential|(?:api|access|private|auth|license|account)_?key|webhook|cookie|authorization"
    r"|(?:^|_)(?:auth|pass|jwt|dsn)$|(?:^|_)(?<!pad_)(?<![eb]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$|(?:wandb|hf|aws|ssh)_key"
)
_SECRET_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
    r"|(?<=://)[^/\s@]{1,300}(?=@)|(?<=Bearer )\S+|(?<=hooks\.slack\.com/)\S+|(?<=[sS]ignature=)[^&\s]+"
    r"|(?<=[?&]sig=)[^&\s]+"
)
_ASSIGNMENT = re.compile(r"(?<![\w.-])(--[\w.-]{1,80} +(?!-)|[\w.-]{1,80}=)(\"[^\"]*\"|'[^']*'|[^\s&;]+)")


def is_secret_name(name: str) -> bool:
    snake = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
    return bool(_SECRET_NAME.search(snake))


class Redactor:
    def __init__(self) -> None:
        named = (value for name, value in os.environ.items() if is_secret_name(name))
        self._known = [value for value in named if len(value) >= _MIN_SECRET_CHARS and not value.startswith("/")]

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        if "=" in text or "--" in text:
            text = _ASSIGNMENT.sub(lambda match: match[1] + REDACTED if is_secret_name(match[1]) else match[0], text)
        return _SECRET_SHAPE.sub(REDACTED, text)

    def value(self, value: Any, name: str = "") -> Any:
        """Of JSON-like data. Numbers and switches are never secrets, so `use_auth_token: true` stays."""
        if isinstance(value, str):
            return REDACTED if value and is_secret_name(name) else self.text(value)
        if isinstance(value, dict):
            return {key: self.value(item, name if is_secret_name(name) else key) for key, item in value.items()}
        return [self.value(item, name) for item in value] if isinstance(value, list | tuple) else value

    def command(self, arguments: Sequence[str]) -> list[str]:
        def follows_a_secret_flag(before: str, argument: str) -> bool:
            return (
                before.startswith("-")
                and "=" not in before
                and not argument.startswith("--")
                and is_secret_name(before)
            )

        def redacted(argument: str) -> str:
            name, sign, _ = argument.partition("=")
            return f"{name}={REDACTED}" if sign and " " not in name and is_secret_name(name) else self.text(argument)

        pairs = zip(["", *arguments], arguments, strict=False)
        return [REDACTED if follows_a_secret_flag(*pair) else redacted(pair[1]) for pair in pairs]
