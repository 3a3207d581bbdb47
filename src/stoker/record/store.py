"""Where runs live: STORE/PROJECT/RUN/attempt-N/rank-R.*.jsonl."""

import codecs
import contextlib
import hashlib
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stoker.common.errors import UserError, did_you_mean
from stoker.record.editing import ConflictError, edit_file
from stoker.record.events import FORMAT
from stoker.record.files import require_known_format, write_atomically

DEFAULT_PROJECT = "default"
MOVED_FILE = "moved.json"
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


class RunInfo(msgspec.Struct):
    """The content of `run.json`."""

    id: str
    project: str = DEFAULT_PROJECT
    group: str | None = None
    name: str | None = None
    tags: list[str] = []
    created: float = msgspec.field(default_factory=time.time)
    format: int = FORMAT
    sources: list[str] = []  # the files of an imported run
    entity: str | None = None
    job_type: str | None = None
    notes: str | None = None
    forked_from: str | None = None  # PROJECT/ID?_step=N


def encode_info(info: RunInfo) -> bytes:
    return msgspec.json.format(msgspec.json.encode(info)) + b"\n"


def decode_info(text: bytes, file: str) -> RunInfo | None:
    """None if it is damaged."""
    try:
        content = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=dict[str, object])
        if content.get("format") != FORMAT:
            require_known_format(content.get("format"), FORMAT, Path(file))
        return msgspec.convert(content, RunInfo)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Moves(msgspec.Struct):
    """The content of `moved.json`."""

    places: list[tuple[str, str]]
    format: int = FORMAT


def new_run_id() -> str:
    return "".join("abcdefghjkmnpqrstuvwxyz"[byte % 23] for byte in os.urandom(8))


def folder_name(name: str) -> str:
    """A name that stays inside its parent folder on any file system. Different names get different folders."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')[:60]}~{digest}"


def named_by_place(info: RunInfo, project_folder: str, run_folder: str) -> RunInfo:
    if folder_name(info.project) != project_folder:
        info = msgspec.structs.replace(info, project=project_folder)
    if folder_name(info.id) != run_folder:
        info = msgspec.structs.replace(info, id=run_folder)
    return info


def with_step(text: str) -> tuple[str, str | None]:
    """RUN or RUN@STEP, as the run and any step, which may be `best` or `latest`."""
    match = re.fullmatch(r"(.+)(?:@|\?_?step=)(\d+|best|latest)", text)
    return (match[1], match[2]) if match else (text, None)


def place_of_model(path: str) -> tuple[str, str]:
    """The names of the project's and the run's folders, in the path of a run or of one of its checkpoints."""
    folder = Path(path)
    if folder.parent.name == "checkpoints" and folder.name.startswith("step-"):
        folder = folder.parent.parent
    return folder.parent.name, folder.name


def _folder_names(name: str) -> list[str]:
    """Its own, and any that a person may have given to a folder, such as `run copy`."""
    names = [folder_name(name)]
    is_one_part = name not in ("", ".", "..") and "/" not in name and "\0" not in name
    return [*names, name] if is_one_part and name not in names else names


def qualified_names(reference: str) -> list[tuple[str, str]]:
    """Each way to read it as `PROJECT/NAME`, since both may hold a slash."""
    return [(reference[:at], reference[at + 1 :]) for at, char in enumerate(reference) if char == "/"]


def numbered(folder: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    return {number: folder / name for number, name in numbered_names(os.listdir(folder), prefix, suffix)}  # noqa: PTH208


def numbered_names(names: list[str], prefix: str, suffix: str = "") -> list[tuple[int, str]]:
    """Plain names, since a path for each entry of a folder would be much of the cost of `ls`."""
    found = []
    opening = f"{prefix}-"
    for name in names:
        if name.startswith(opening) and name.endswith(suffix):
            digits = name[len(opening) : len(name) - len(suffix)]
            if digits.isdecimal():
                found.append((int(digits), name))
    return sorted(found)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


@dataclass(frozen=True)
class AttemptFolder:
    path: Path
    number: int

    def events_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.events.jsonl"

    def console_file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.console.jsonl"

    def ranks(self) -> list[int]:
        return [rank for rank, _ in numbered_names(os.listdir(self.path), "rank", ".events.jsonl")]  # noqa: PTH208


@dataclass(frozen=True)
class RunFolder:
    path: Path
    # In a store a run is found by its folders' names, so they are its project and id even if it was copied or moved.
    place: tuple[str, str] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def is_run(path: Path) -> bool:
        return (path / "run.json").is_file() and (any(path.glob("attempt-*")) or any(path.glob("job-*/job.json")))

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def intact_info(self) -> RunInfo | None:
        """What `run.json` says, unless it is damaged."""
        file = f"{self.path}/run.json"
        with io.FileIO(file) as stream:
            info = decode_info(stream.readall(), file)
        return named_by_place(info, *self.place) if info and self.place else info

    def former_places(self) -> list[tuple[str, str]]:
        """The folders of its project and of itself before each `stoker mv`."""
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            moves = msgspec.json.decode((self.path / MOVED_FILE).read_bytes(), type=Moves)
            require_known_format(moves.format, FORMAT, self.path / MOVED_FILE)
            return moves.places
        return []

    def info(self) -> RunInfo:
        """If `run.json` is damaged the events are still good, so the folders name the run."""
        return self.intact_info() or RunInfo(
            self.path.name, self.path.parent.name, created=(self.path / "run.json").stat().st_mtime
        )

    def info_to_change(self) -> RunInfo:
        info = self.intact_info()
        if info is None:  # writing would destroy what can still be read from it
            raise UserError(f"{self.path / 'run.json'} is damaged. Repair it before you change the run's labels.")
        return info

    def edit_info(self, change: Callable[[RunInfo], RunInfo]) -> RunInfo:
        """What others change meanwhile is kept, so `change` may be called several times."""
        before = self.info_to_change()
        changed = change(before)

        def edited() -> bytes:
            nonlocal changed
            changed = change(self.info_to_change())
            return encode_info(changed)

        if changed != before:
            edit_file(self.path / "run.json", edited)
        return changed

    def set_labels(self, labels: dict[str, object]) -> RunInfo:
        try:
            return self.edit_info(lambda info: msgspec.convert(msgspec.structs.asdict(info) | labels, RunInfo))
        except msgspec.ValidationError as error:
            raise UserError(f"That cannot be a run's label: {error}.") from error

    def relabel(
        self,
        add_tags: Sequence[str] = (),
        remove_tags: Sequence[str] = (),
        notes: str | None = None,
        notes_before: str | None = None,
    ) -> RunInfo:
        """With `notes_before`, nothing is changed if that would replace other notes than those."""

        def change(info: RunInfo) -> RunInfo:
            if notes is not None and notes_before is not None and (info.notes or "") not in (notes_before, notes):
                raise ConflictError("Somebody has changed these notes since you opened them.")
            tags = [tag for tag in dict.fromkeys([*info.tags, *add_tags]) if tag not in remove_tags]
            return msgspec.structs.replace(info, tags=tags, notes=info.notes if notes is None else notes or None)

        return self.edit_info(change)

    def write_info(self, info: RunInfo) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / "run.json", encode_info(info))

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.path / f"attempt-{number}", number)

    def attempts(self) -> list[AttemptFolder]:
        return [AttemptFolder(path, number) for number, path in numbered(self.path, "attempt").items()]


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = (root or Path(os.environ.get("STOKER_DIR") or "stoker-runs")).expanduser().absolute()

    def runs(self) -> Iterator[RunFolder]:
        for project in _names_in(self.root):
            folder = self.root / project
            for name in _names_in(folder):
                if os.path.exists(f"{folder}/{name}/run.json"):  # noqa: PTH110
                    yield RunFolder(folder / name, (project, name))

    def at(self, project_folder: str, run_folder: str) -> RunFolder:
        return RunFolder(self.root / project_folder / run_folder, (project_folder, run_folder))

    def once_at(self, project_folder: str, run_folder: str) -> list[RunFolder]:
        """The run that is there, and those that were."""
        place = (project_folder, run_folder)
        return [run for run in self.runs() if place == run.place or place in run.former_places()]

    def folder(self, project: str, run_id: str) -> RunFolder:
        return self.at(folder_name(project), folder_name(run_id))

    def open_run(self, info: RunInfo) -> RunFolder:
        """The run's folder, made if it is new."""
        run = self.folder(info.project, info.id)
        if not (run.path / "run.json").exists():
            run.write_info(info)
        return run

    def matches(self, reference: str) -> list[RunFolder]:
        """The runs that `ID` or `PROJECT/ID` can mean."""
        places = [(project, name) for project in _names_in(self.root) for name in _folder_names(reference)]
        for project, run_id in qualified_names(reference):
            places += itertools.product(_folder_names(project), _folder_names(run_id))
        found = (self.at(*place) for place in places)
        return [run for run in found if os.path.isfile(run.path / "run.json")]  # noqa: PTH113  a name may be too long

    def run_or_group(self, name: str) -> list[RunFolder]:
        """A run wins over a group of the same name."""
        members = [] if self.matches(name) else [run for run in self.runs() if run.info().group == name]
        return sorted(members, key=lambda run: run.info().created) or [self.find(name)]

    def find(self, reference: str) -> RunFolder:
        """A run by its id, by `PROJECT/ID`, or by the path of its folder."""
        found = self.matches(reference)
        if len(found) > 1:
            choices = ", ".join(f"{run.info().project}/{run.info().id}" for run in found)
            raise UserError(f"Several projects have a run '{reference}'. Name one of: {choices}")
        if found:
            return found[0]
        if RunFolder.is_run(Path(reference)):
            path = Path(reference).absolute()
            if path.parent.parent.resolve() == self.root.resolve() and ".." not in path.parts[-2:]:
                return self.at(path.parent.name, path.name)
            return RunFolder(path)
        for run in self.runs():
            if any(reference in (name, f"{project}/{name}") for project, name in run.former_places()):
                raise UserError(f"Run '{reference}' was moved. It is now {run.info().project}/{run.info().id}.")
        hint = did_you_mean(reference, (run.path.name for run in self.runs()))
        raise UserError(f"'{reference}' is neither a path nor a run in {self.root}.{hint}")
