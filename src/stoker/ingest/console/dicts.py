"""Readings in JSON objects and printed Python dicts. Nothing is evaluated, so a torn one gives what it has."""

import re

from stoker.ingest.console.found import Found, split_named
from stoker.ingest.console.numerals import VALUE, Number
from stoker.ingest.console.prefixes import read_stamp, unix_stamp

MAX_DEPTH = 8
WRAPPER = r"(?:(?:[\w.]{0,12}(?:[Tt]ensor|[Aa]rray|float\d\d|int\d\d))\(\[?)"
NAME_KEYS = ("key", "name", "tag", "metric", "metric_name")
TIME_KEYS = (
    "_timestamp",
    "timestamp",
    "time",
    "ts",
    "wall_time",
    "wall time",
    "asctime",
    "datetime",
    "date",
    "time_ms",
)

_OPENING = re.compile(r"\{\s*[\"']")
_STRING = r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)*+'"
_TOKEN = re.compile(rf"({_STRING})\s*(:)?|[{{}}\[\]]")
_NUMBER = re.compile(rf"\s*(?:{WRAPPER}|\[(?=[^,\]]*\])|([\"']))?({VALUE})(?(1)%?\1|(?![\w.:-]))")
_MERE_CONTAINERS = {"metrics", "logs", "log", "data", "values", "scalars", "stats", "result", "results", "payload"}
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload")


def joined_key(path: list[str], key: str) -> str:
    return (
        key if "/" in key or key.startswith("_") else "/".join([*(p for p in path if p not in _MERE_CONTAINERS), key])
    )


def is_unix_time(key: str, value: float) -> bool:
    return key.lower() in TIME_KEYS and (1e9 < value < 4e9 or 1e12 < value < 4e12)


def find_dict(text: str, found: Found) -> tuple[int, tuple[int, int] | None] | None:
    """Where the line's dict begins, and the span of a message that it merely wraps. None if there is no dict."""
    if not (opening := _OPENING.search(text)):
        return None
    path: list[str | None] = []  # None for a list
    key, message, name = "", None, None
    for token in _TOKEN.finditer(text, opening.start()):
        inner = (token.start() + 1, token.end(1) - 1)
        if token[0] in "{[":
            path.append(key if token[0] == "{" else None)
        elif token[0] in "}]":
            path, key = path[:-1], ""
            if not path:
                break
        elif None in path or len(path) > MAX_DEPTH:
            continue
        elif token[2]:
            key = token[1][1:-1]
            if value := _NUMBER.match(text, token.end()):
                if is_unix_time(key, float(value[2])):
                    found.stamp = unix_stamp(Number.of(value, 2))
                else:
                    found.add(joined_key(list(filter(None, path)), key), Number.of(value, 2), span=inner)
        elif key.lower() in TIME_KEYS and (stamp := read_stamp(text, *inner)) and "day" in stamp[0]:
            found.stamp = stamp[0]
        elif key in _MESSAGE_KEYS:
            message = inner
        elif key in NAME_KEYS:
            name = inner
        elif (context := split_named(key, token[1][1:-1])) is not None:
            found.context = context
    if name and (number := found.readings.get("value")):  # one reading a record, with its name as a field
        found.readings = {}
        found.add(text[slice(*name)], number, span=name)
    return opening.start(), message
