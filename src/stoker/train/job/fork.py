"""A run that branches from another's checkpoint: which checkpoint, and which settings it takes over."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.common.errors import UserError
from stoker.record.store import RunFolder, Store, with_step
from stoker.track.job.resume import Fork, copy_readings, parse_fork
from stoker.track.recording.recorder import Recorder
from stoker.train.checkpoints.folder import CheckpointFolder
from stoker.train.checkpoints.saved_model import chosen_step
from stoker.train.config.loading import build_config, changed, layered
from stoker.train.config.schema import DATA_VERSION, Config, flat_values
from stoker.train.tasks.base import Source

# A branch has its own labels and devices. And a file must not choose the code that runs, or where data is sent.
_NOT_INHERITED = ("run.", "mesh.", "fork_from", "log.hooks", "log.profile", "checkpoint.mirror", "eval.include_path")


def find_fork(text: str, store: Store, own: RunFolder) -> Fork:
    """From RUN or RUN@STEP. A branch that starts again before its first checkpoint keeps to the step that it had."""
    began_at = own.info().forked_from if RunFolder.is_run(own.path) else None
    if began_at:
        return parse_fork(store, own.info().project, began_at)
    name, which = with_step(text)
    parent = store.find(name)
    folder = CheckpointFolder(parent.checkpoints)
    return Fork(parent, chosen_step(f"Run '{parent.info().id}'", folder.steps(), folder.best_step, which or "latest"))


def record_fork(fork: Fork, recorder: Recorder) -> None:
    """Once, in the branch's first attempt: its parent, and the parent's curves up to the step."""
    if not recorder.run.info().forked_from:
        recorder.run.edit_info(lambda info: msgspec.structs.replace(info, forked_from=str(fork)))
        copy_readings(fork, recorder)


def inherited(parent: Source, config: Config, chosen: Mapping[str, Any]) -> Config:
    """The parent's settings, but for those that the user has `chosen`."""
    ours, theirs = flat_values(config), flat_values(parent.config)
    if parent.config.optim.own and "optim.name" not in chosen:
        name = parent.config.optim.name
        raise UserError(f"{parent.where} needs the code of its optimizer. If you trust that, add optim.name={name}")
    values = theirs | {key: value for key, value in ours.items() if key.startswith(_NOT_INHERITED)}
    if parent.config.eval.include_path:
        values["eval.tasks"] = ()
    if chosen.get("data.sources") or chosen.get("data.path"):
        values |= {"data.sources": (), "data.path": (), "data.val_path": ()}
    config = build_config(layered(values, dict(chosen)))
    same_files = [part.path for part in config.data.parts.values()] == [
        part.path for part in parent.config.data.parts.values()
    ]
    return config if same_files else changed(config, {"data.version": DATA_VERSION})
