"""The trained models that a world model rests on: which they are, and that they fit its clips."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stoker.common.errors import UserError
from stoker.record.store import RunFolder, with_step
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.checkpoints.saved_model import read_model, wherever_it_is
from stoker.train.config.schema import Config, flat_values
from stoker.train.trained import restored

_TASKS = {"tokenizer": "video", "action_model": "actions"}  # by the option that names the model
_CHECKSUM_DIGITS = 16
_KEYS_OF_FRAMES = ("data.height", "data.width", "data.fps")


@dataclass(frozen=True)
class Frozen:
    model: Any
    config: Config
    name: str  # by which this very checkpoint is found again, from any folder
    checksum: str

    def pin(self) -> None:
        name, step = with_step(self.name)
        place = Path(name)
        run = place if RunFolder.is_run(place) else place.parent.parent  # or it is a checkpoint's folder
        if RunFolder.is_run(run):
            with suppress(OSError):  # somebody else's run, or a disk that is only read
                CheckpointFolder(RunFolder(run).checkpoints).pin(int(str(step)))


def _require_the_same_frames(config: Config, other: Config, what: str) -> None:
    ours, theirs = flat_values(config), flat_values(other)
    needs = [f"{key}={theirs[key] or 'null'}" for key in _KEYS_OF_FRAMES if theirs[key] != ours[key]]
    if needs:
        raise UserError(f"{what} does not match the clips. It was trained with {' '.join(needs)}, so give that.")


def load_frozen(option: str, config: Config, trained_with: Config | None = None) -> Frozen | None:
    """The model that `options.OPTION` names, as MODEL or MODEL@STEP. It must be the one that it was `trained_with`."""
    key = f"options.{option}"
    text, before = flat_values(config).get(key), flat_values(trained_with) if trained_with else {}
    if trained_with and bool(text) != bool(before.get(key)):
        raise UserError(f"The world model was trained {'without' if text else 'with'} {key}, and must keep to that.")
    if not text:
        return None
    name, which = with_step(text)
    which = which or with_step(before.get(key, ""))[1] or "latest"
    try:
        saved = wherever_it_is(name, partial(read_model, which=which))
        saved.source.require_task(_TASKS[option])
    except UserError as error:
        raise UserError(f"{key}: {error}") from error
    checksum, wanted = saved.checksum()[:_CHECKSUM_DIGITS], before.get(f"{key}_checksum")
    if wanted and checksum != wanted:
        raise UserError(
            f"{key}={text} does not match the world model, which was trained with {before[key]}: "
            f"the weights' checksum is {checksum}, not {wanted}."
        )
    _require_the_same_frames(config, saved.source.config, f"{key}={text}")
    return Frozen(restored(saved, {}).model, saved.source.config, f"{saved.name}@{saved.step}", checksum)
