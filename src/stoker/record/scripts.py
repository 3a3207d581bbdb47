"""Job scripts that came with a log: the file itself, an echo of one, or one that was open in an editor."""

import re

import msgspec

TOPIC = "scripts"  # of the facts that hold them, by name
MAX_SCRIPTS, MAX_SCRIPT_CHARS = 100, 256 << 10

SHEBANG = re.compile(r"#! ?\S*(?:/env(?: -S)? +|/)(?:ba|z|k|da)?sh\b")
DIRECTIVE = re.compile(r"(?m)^[ \t]*#SBATCH\b")
SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".job")


class Script(msgspec.Struct):
    text: str
    place: int  # of its first line
    stride: int  # from one line's place to the next
    echoed: bool = False  # so its start and end are only estimated

    def place_of(self, line: int) -> int:
        return self.place + (line - 1) * self.stride

    def lines(self) -> dict[int, str]:
        return {self.place_of(number): text.strip() for number, text in enumerate(self.text.split("\n"), 1)}


def scripts_in(facts: dict[str, dict[str, object]]) -> dict[str, Script]:
    try:
        return msgspec.convert(facts.get(TOPIC, {}), dict[str, Script])
    except msgspec.ValidationError:
        return {}
