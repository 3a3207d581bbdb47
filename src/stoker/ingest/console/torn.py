"""Notice a last line that was cut within a number, as `loss 2.` or `lr 3.1` of `3.1e-4`."""

import re

from stoker.ingest.console.numerals import SLOT, split

_LAST_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(?:[eE][-+]?\d*)?\Z")


def _fullness(numeral: str) -> tuple[int, int]:
    mantissa, _, exponent = numeral.lower().partition("e")
    return len(exponent.lstrip("+-")), len(mantissa.partition(".")[2])


def torn_chars(last: str, above: list[str]) -> int:
    """How much of the line's end to drop: its last number, if the like lines above show that it went on."""
    cut = _LAST_NUMBER.search(last, max(0, len(last) - 40))
    if not cut or not (lead := split(last[: cut.start()]).skeletons[0]).strip():
        return 0
    alike = {
        line: shape for line in map(str.rstrip, above) if (shape := split(line).skeletons[0]).startswith(lead + SLOT)
    }

    def went_on(line: str) -> bool:
        end = _LAST_NUMBER.search(line, max(0, len(line) - 40))
        return alike[line] != lead + SLOT or bool(end and _fullness(end[0]) > _fullness(cut[0]))

    return len(cut[0]) if alike and all(map(went_on, alike)) else 0
