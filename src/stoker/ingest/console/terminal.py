"""From bytes to lines as they were meant: decoded, without colours, one for each redraw of a bar, and unglued."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from stoker.common.safetext import ESCAPE_SEQUENCE
from stoker.common.textfile import Decoder
from stoker.common.units import counted
from stoker.record.history import MAX_PIECE, Ints, place

MAX_LINE_CHARS = 1 << 16

_LOOKALIKES = {"\0": "", "\ufeff": "", "\u200b": "", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2212": "-"}
_LOOKALIKES |= {"\uff1a": ":", "\uff0c": ", "}
_COLOUR_AS_TEXT = re.compile(r"(?:\^\[|\\x1b|\\u001b|\\033|#033|[\u241b\ufffd])?\[\d{1,3}(?:;\d{1,3}){0,8}m")
_BACKSPACES = re.compile("\x08+")
_RETURNS_BEFORE_NEWLINE = re.compile(r"\r{1,3}\n")
_AFTER_A_BAR = re.compile(r"(<[\d:?]{1,12}, [^\]\n\r<]{1,1000}\])(?= ?[^\s\],])")
# Words with which one writer breaks into another's line, and what then stands around them.
_INTERRUPTIONS = {
    "slurmstepd": r"(?<=[^\s:/]{})",
    **dict.fromkeys(("srun: ", "Killed", "Terminated", "Segmentation", "Traceback "), r"(?<=[^\sA-Za-z:/\"'>\[(]{})"),
    **dict.fromkeys(("loss", "Loss", "Epoch", "Step"), r"(?<=(?:\d\d|\.\d|an){})(?=[ :=])"),
}


class Block(NamedTuple):
    """A run of lines, joined by newlines."""

    text: str
    places: Ints
    unterminated: bool  # the file ends within its last line


def decoded(chunks: Iterable[bytes], skipped: list[str]) -> Iterator[str]:
    remaining = iter(chunks)
    head = next(remaining, b"")
    decoder = Decoder(head)
    yield from map(decoder.decode, chain([head], remaining))
    yield decoder.decode(b"", final=True)
    if decoder.met_invalid_bytes:
        skipped.append(f"bytes that are not {decoder.encoding}, which were read as Windows-1252 or replaced")


def whole_lines(texts: Iterable[str], skipped: list[str]) -> Iterator[str]:
    """Text cut at line ends. Only the last piece may lack one."""
    held, overlong, skipping = "", 0, False
    for text in texts:
        if skipping:
            if not (end := re.search("[\r\n]", text)):
                continue
            text, skipping = text[end.start() :], False
        held += text
        cut = max(held.rfind("\n"), held.rfind("\r", 0, -1)) + 1  # a last \r may be half of \r\n
        if cut:
            yield held[:cut]
        held = held[cut:]
        if len(held) > MAX_LINE_CHARS and not held.endswith("\r"):
            held, overlong, skipping = held[:MAX_LINE_CHARS], overlong + 1, True
    if held:
        yield held
    if overlong:
        skipped.append(f"all but the first {MAX_LINE_CHARS:,} characters of {counted(overlong, 'line')}")


def _without_effects(text: str) -> str:
    """Afterwards a carriage return stands wherever one line holds several."""
    if "\x1b" in text:
        text = ESCAPE_SEQUENCE.sub("", text)
    if "[0m" in text or "[39m" in text:
        text = _COLOUR_AS_TEXT.sub("", text)
    for lookalike, plain in _LOOKALIKES.items():
        if lookalike in text:
            text = text.replace(lookalike, plain)
    if "\x08" in text:
        text = _BACKSPACES.sub("\r", text)
    if "\r" in text:
        text = _RETURNS_BEFORE_NEWLINE.sub("\n", text)
    text = _AFTER_A_BAR.sub("\\1\r", text).replace("}{", "}\r{")
    for word, around in _INTERRUPTIONS.items():
        if word in text:
            text = re.sub(word + around.format(word), f"\r{word}", text)
    return text


class Splitter:
    """Numbers the lines and redraws of text that comes in pieces, each of which ends where a line or redraw does."""

    def __init__(self, source: int) -> None:
        self._source, self._line, self._piece = place(source, 0), 1, 0

    def split(self, raw: str) -> Block:
        text = _without_effects(raw)
        unterminated = not text.endswith(("\n", "\r"))
        text += "\n" * unterminated
        if "\r" in text:
            codes = np.frombuffer(text.encode(errors="replace"), np.uint8)
            begins_line = np.append(False, codes[(codes == 10) | (codes == 13)] == 10)
            index = np.arange(len(begins_line))
            lines = self._line + np.cumsum(begins_line)
            pieces = index - np.maximum.accumulate(np.where(begins_line, index, -self._piece))
            text = text.replace("\r", "\n")
        else:
            lines = self._line + np.arange(text.count("\n") + 1)
            pieces = np.zeros_like(lines)
            pieces[0] = self._piece
        self._line, self._piece = int(lines[-1]), int(pieces[-1])
        return Block(text[:-1], self._source | lines[:-1] << 20 | np.minimum(pieces[:-1], MAX_PIECE), unterminated)


def blocks(texts: Iterable[str], source: int, skipped: list[str]) -> Iterator[Block]:
    splitter, returns_end_lines = Splitter(source), None
    for raw in whole_lines(texts, skipped):
        if returns_end_lines is None:  # as old Macs save. A bar's redraws begin with a return instead
            returns_end_lines = "\n" not in raw and not raw.startswith("\r")
        yield splitter.split(raw.replace("\r\n", "\n").replace("\r", "\n") if returns_end_lines else raw)


def quote(found: Iterable[Block], places: Iterable[int]) -> dict[int, str]:
    wanted = np.array(sorted(places), np.int64)
    texts: dict[int, str] = {}
    for block in found:
        if len(here := wanted[(wanted >= block.places[0]) & (wanted <= block.places[-1])]):
            lines = block.text.split("\n")
            texts |= {int(where): lines[np.searchsorted(block.places, where)].strip() for where in here}
        if not len(wanted) or block.places[-1] >= wanted[-1]:
            break
    return texts
