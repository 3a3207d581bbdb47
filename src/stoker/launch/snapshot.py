"""A copy of the code as it is at submission, so that editing it does not change a job that waits."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

import stoker
from stoker.common.errors import UserError

MAX_FILES, MAX_FILE_BYTES, MAX_BYTES, MAX_DEPTH = 5000, 1 << 20, 100 << 20, 8
_CROWDED = 1000  # entries. A folder with more holds data
_MAX_SEEN = 100_000
_CODE = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin", ".jsonnet", ".jl", ".R", ".lua")
_NOT_CODE = ("__pycache__", "node_modules", "site-packages", "stoker-runs", "wandb", "mlruns")
_NAMES_A_CONFIG = ("conf", "deepspeed", "cfg")  # a JSON file after any other option may be a result
_CONTENTS = "copied.json"


class _Contents(msgspec.Struct):
    origins: dict[str, bytes]  # of each copied folder
    stamps: dict[bytes, int]  # of all that is in them: a file's time, and else 0


@dataclass(frozen=True)
class Snapshot:
    """Of some folders, the first of which is the current one. What is not code is linked, not copied."""

    roots: tuple[Path, ...]
    files: frozenset[Path]

    def place_of(self, path: Path, into: Path) -> Path:
        number, root = next((at, root) for at, root in enumerate(self.roots) if path.is_relative_to(root))
        return into / ("code" if number == 0 else f"code-{number}") / path.relative_to(root)

    def import_path(self, into: Path, runs_a_module: bool) -> list[Path]:
        """Stoker's copy, and the copies of the folders that Python imports from here and now."""
        folders = [*self.roots[: int(runs_a_module)], *(Path(entry).absolute() for entry in sys.path[1:] if entry)]
        own = (folder for folder in folders if any(map(folder.is_relative_to, self.roots)))
        copied = [folder for folder in dict.fromkeys(own) if any(file.is_relative_to(folder) for file in self.files)]
        return [into / "lib", *(self.place_of(folder, into) for folder in copied)]

    def rewritten(self, command: Sequence[str], into: Path) -> list[str]:
        """The command, with each file that was copied replaced by its copy."""
        named = {index: (lead, file) for index, lead, file in _named_files(command) if file in self.files}
        return [
            f"{named[index][0]}{self.place_of(named[index][1], into)}" if index in named else word
            for index, word in enumerate(command)
        ]

    def write(self, into: Path) -> None:
        package = Path(stoker.__file__).parent
        shutil.copytree(package, into / "lib" / "stoker", ignore=shutil.ignore_patterns("__pycache__"))
        folders = {
            folder for file in self.files for folder in file.parents if any(map(folder.is_relative_to, self.roots))
        }
        for folder in folders:
            (copy := self.place_of(folder, into)).mkdir(parents=True, exist_ok=True)
            for entry in _entries(folder):
                if entry in self.files:
                    shutil.copy2(entry, copy / entry.name)
                elif entry not in folders and entry.name not in _NOT_CODE and not into.is_relative_to(entry):
                    (copy / entry.name).symlink_to(entry)
        origins = {self.place_of(root, into).name: os.fsencode(root) for root in self.roots}
        (into / _CONTENTS).write_bytes(msgspec.json.encode(_Contents(origins, dict(_stamped(into)))))

    def share(self, written: Path, into: Path) -> None:
        """The same again for another run, in hard links where the disk has them."""

        def link(source: str, target: str) -> None:
            try:
                os.link(source, target)
            except OSError:
                shutil.copy2(source, target)

        for folder in (written / "lib", *written.glob("code*/")):
            shutil.copytree(folder, into / folder.name, symlinks=True, copy_function=link)
        link(str(written / _CONTENTS), str(into / _CONTENTS))


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _named_files(command: Sequence[str]) -> Iterator[tuple[int, str, Path]]:
    """Each word that names code: its index, what stands before the path in it, and the file."""
    for index, word in enumerate(command):
        lead = word[: word.find("=") + 1]
        name, option = word[len(lead) :], lead or command[index - 1]
        wanted = name.endswith(_CODE) or (name.endswith(".json") and any(hint in option for hint in _NAMES_A_CONFIG))
        if (wanted or (index == 0 and name.startswith("./"))) and os.path.isfile(name):  # noqa: PTH113
            yield index, lead, Path(os.path.abspath(name))  # noqa: PTH100


def _code_in(root: Path, store: Path) -> Iterator[Path]:
    waiting, seen = [root], 0
    while waiting:
        folder = waiting.pop()
        entries = _entries(folder)
        if (seen := seen + len(entries)) > _MAX_SEEN:
            raise _too_much(root, f"{_MAX_SEEN:,} files")
        if folder != root and (len(entries) > _CROWDED or any(e.name in ("pyvenv.cfg", "conda-meta") for e in entries)):
            continue
        for entry in (entry for entry in entries if not entry.name.startswith(".") and entry.name not in _NOT_CODE):
            if entry.is_dir():
                deep = len(entry.relative_to(root).parts) >= MAX_DEPTH
                waiting += [entry] * (entry != store and not entry.is_symlink() and not deep)
            elif entry.name.endswith(_CODE) and entry.is_file() and os.access(entry, os.R_OK):
                yield entry


def _too_much(root: Path, what: str) -> UserError:
    return UserError(f"{root} holds over {what}, too much to copy. Submit from the code's folder, or add --live-code.")


def take(command: Sequence[str] | None, store: Path) -> Snapshot:
    """Of the current folder, and the folders of the command's other scripts. With None, of Stoker alone."""
    if command is None:
        return Snapshot((), frozenset())
    named, roots = [file for *_, file in _named_files(command)], [Path.cwd()]
    for file in named:
        roots += [file.parent] * (not any(map(file.is_relative_to, roots)))
    found = {*named, *(file for root in roots for file in _code_in(root, store))}
    sizes = {file: size for file in found if (size := file.stat().st_size) <= MAX_FILE_BYTES}
    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        raise _too_much(roots[0], f"{MAX_FILES:,} files or {MAX_BYTES >> 20} MiB of code")
    return Snapshot(tuple(roots), frozenset(sizes))


def _stamped(into: Path) -> Iterator[tuple[bytes, int]]:
    for folder, folders, files in (found for top in into.glob("code*/") for found in os.walk(top)):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(folder, name) for name in (*folders, *files)):
            yield (
                os.fsencode(path.relative_to(into)),
                0 if path.is_symlink() or path.is_dir() else path.stat().st_mtime_ns,
            )


def hand_back(into: Path) -> Iterator[str]:
    """Move what a job wrote beside its script to where the original script is. Gives a sentence for each."""
    try:
        contents = msgspec.json.decode((into / _CONTENTS).read_bytes(), type=_Contents)
    except (OSError, msgspec.DecodeError):
        return
    for name, stamp in list(_stamped(into)):
        path, (top, *rest) = into / os.fsdecode(name), Path(os.fsdecode(name)).parts
        outermost = len(rest) == 1 or os.fsencode(path.parent.relative_to(into)) in contents.stamps
        if contents.stamps.get(name) == stamp or not outermost or top not in contents.origins:
            continue
        home = Path(os.fsdecode(contents.origins[top]), *rest)
        try:
            if os.path.lexists(home):
                raise FileExistsError
            path.rename(home)
            yield f"the job wrote {'/'.join(rest)} beside the copy of its code. It is now at {home}"
        except OSError:
            yield f"the job wrote {path}, in the copy of its code. Move it to keep it: `stoker rm` deletes it."
