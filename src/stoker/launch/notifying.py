"""Where `stoker watch` sends its news."""

import json
import shlex
import shutil
import subprocess
import urllib.request
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

from stoker.common.errors import UserError
from stoker.common.safetext import printable, strict

TIMEOUT_S = 20

News = dict[str, Any]  # a finding, with the run's `run`, `project`, `name` and `outcome`


class DeliveryError(Exception):
    pass


class Destination(Protocol):
    def send(self, news: News) -> None: ...


def as_text(news: News) -> str:
    return printable(f"{news['project']}/{news['run']}: {news['kind']}. {news['summary']} {news['advice']}".strip())


@dataclass(frozen=True)
class Terminal:
    def send(self, news: News) -> None:
        print(as_text(news), flush=True)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """News goes only where the user said."""


@dataclass(frozen=True)
class Webhook:
    url: str
    slack: bool

    def __post_init__(self) -> None:
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise UserError("--webhook needs an http:// or https:// address.")

    def send(self, news: News) -> None:
        if self.slack or urlsplit(self.url).hostname == "hooks.slack.com":
            lines = [as_text(news), *(printable(evidence["text"]) for evidence in news["evidence"][:2])]
            text = "\n".join(lines).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            body = {"text": text, "mrkdwn": False}  # so that a log's `<!channel>` is text
        else:
            body = strict(news) | {"text": as_text(news)}
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S).close()
        except Exception as error:  # the address is a secret, so the message leaves it out
            raise DeliveryError(
                f"the webhook failed: {getattr(error, 'reason', None) or type(error).__name__}"
            ) from error


@dataclass(frozen=True)
class Command:
    """It gets the news as JSON on its standard input. No shell sees a log's text."""

    line: str

    def __post_init__(self) -> None:
        try:
            words = shlex.split(self.line)
        except ValueError as error:
            raise UserError(f"--command: {error}.") from error
        if not words or not shutil.which(words[0]):
            raise UserError(f"--command: '{self.line}' is not a command that can be run.")

    def send(self, news: News) -> None:
        given = json.dumps(strict(news) | {"text": as_text(news)}).encode() + b"\n"
        try:
            subprocess.run(shlex.split(self.line), input=given, timeout=TIMEOUT_S, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            raise DeliveryError(f"the command failed: {error}") from error
