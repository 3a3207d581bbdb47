"""One JSON document: Hugging Face's `trainer_state.json`, a list of records, or lists by key as Keras's history."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.ingest.console.dicts import MAX_DEPTH, NAME_KEYS, TIME_KEYS, is_unix_time, joined_key
from stoker.ingest.console.found import split_named
from stoker.ingest.formats.cells import unix_time
from stoker.ingest.sheet import Records, Scan
from stoker.record.history import place

MAX_DOCUMENT_CHARS = 64 << 20

_SPANS_LINES = re.compile(r'\s*(?:\{\s*\n\s*"|\[\s*\{\s*"|\[\s*\[)')
_HOLDS_LISTS = re.compile(r'\s*\{.*"\s*:\s*\[\s*(?:\{|[-\dN][^,\]]{0,30},)', re.DOTALL)
_LIST_OF_RECORDS = re.compile(r"\[\s*(?=\{)")
_AROUND = re.compile(r"(?m)^(?:```|//).*")
_NEXT = re.compile(r"\s*,\s*")


def _bare(text: str) -> str:
    """Without a Markdown fence or comment lines around it. Lines keep their numbers."""
    return _AROUND.sub("", text.replace("\xa0", " "))


def recognises(head: str) -> bool:
    head = _bare(head)
    if match := _SPANS_LINES.match(head):
        if "\n" in head.strip() and match[0].lstrip().startswith(
            "{"
        ):  # a config that is printed before a log is not one
            closing = re.search(r"\n\}\s*", head)
            return closing is None or closing.end() == len(head)
        return not re.search(r"\]\s*\n\s*[^\s,\]}]", head)
    return "\n" not in head.strip() and bool(_HOLDS_LISTS.match(head[:100_000]))


def flattened(record: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        if not isinstance(value, dict):
            flat[joined_key(list(path), key)] = value
        elif len(path) < MAX_DEPTH and "_type" not in value:  # W&B marks images and histograms so
            flat |= flattened(value, (*path, key))
    return flat


def as_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def add_record(records: Records, where: int, record: dict[str, Any]) -> None:
    flat, values, time, context = flattened(record), {}, math.nan, ""
    if "value" in flat and (name := next((flat[key] for key in NAME_KEYS if isinstance(flat.get(key), str)), None)):
        flat = {key: value for key, value in flat.items() if key not in ("value", "attempt")} | {name: flat["value"]}
    for key, value in flat.items():
        number = as_number(value)
        if number is None and isinstance(value, str) and key.lower() in TIME_KEYS:
            number = unix_time(value)
        if number is None:
            context = (isinstance(value, str) and split_named(key, value)) or context
        elif is_unix_time(key, number):
            time = number / 1000 if number > 1e11 else number
        else:
            values[key] = number
    records.add(where, values, time, context)


def _records_in_lists(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object that stands in a list, with its offset. A document that is cut short gives those that are whole."""
    decode, at = json.JSONDecoder().raw_decode, 0
    while opening := _LIST_OF_RECORDS.search(text, at):
        at = opening.end()
        while text.startswith("{", at):
            try:
                record, end = decode(text, at)
            except (ValueError, RecursionError):
                return
            yield at, record
            at = comma.end() if (comma := _NEXT.match(text, end)) else end


def _add_columns(document: Any, source: int, records: Records) -> None:
    if isinstance(document, list):  # as TensorBoard's page downloads it: time, step and value
        document = dict(
            zip(
                ("timestamp", "step", "value"),
                zip(*(row for row in document if isinstance(row, list) and len(row) == 3), strict=True),
                strict=False,
            )
        )
    columns = {key: values for key, values in flattened(document).items() if isinstance(values, list | tuple)}
    for row in range(max(map(len, columns.values()), default=0)):
        cells = {
            key: values[row]
            for key, values in columns.items()
            if row < len(values) and not isinstance(values[row], dict)
        }
        add_record(records, place(source, 1, 0) + row, cells)


def read(texts: Iterable[str], source: int, scan: Scan, records: Records) -> None:
    parts, size = [], 0
    for part in texts:
        parts.append(part)
        if (size := size + len(part)) > MAX_DOCUMENT_CHARS:
            scan.skipped.append(f"all after the first {MAX_DOCUMENT_CHARS >> 20} million characters of JSON")
            break
    text, line, piece, counted_to = _bare("".join(parts)), 1, 0, 0
    for offset, record in _records_in_lists(text):
        newlines = text.count("\n", counted_to, offset)
        line, piece, counted_to = line + newlines, 0 if newlines else piece + 1, offset
        add_record(records, place(source, line) + piece, record)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else "it is cut short or damaged"
        scan.skipped.append(f"the JSON after line {line}, since {reason}")
        return
    if not counted_to:
        _add_columns(document, source, records)
    elif isinstance(document, dict):
        scan.config |= {key: value for key, value in document.items() if isinstance(value, int | str)}
        if 0 < (as_number(document.get("max_steps")) or 0) <= (as_number(document.get("global_step")) or 0):
            scan.outcome = "finished"
