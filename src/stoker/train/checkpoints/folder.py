"""A run's checkpoints on a disk: which there are, which to use, and which to drop."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stoker.common.errors import UserError
from stoker.train.checkpoints.checkpoint import Checkpoint, DamagedCheckpointError

Found = TypeVar("Found")


def first_intact(
    checkpoints: Sequence[Checkpoint], read: Callable[[Checkpoint], Found], on_damage: Callable[[str], None]
) -> tuple[Checkpoint, Found] | None:
    """None if there is no checkpoint at all. If there are only damaged ones, that is an error."""
    faults: list[DamagedCheckpointError] = []
    for checkpoint in checkpoints:
        try:
            found = read(checkpoint)
        except DamagedCheckpointError as fault:
            faults.append(fault)
            continue
        for passed_over in faults:
            on_damage(f"{passed_over}. Using {checkpoint.path.name} instead.")
        return checkpoint, found
    if faults:
        folders = " or ".join(dict.fromkeys(str(checkpoint).rpartition("/")[0] for checkpoint in checkpoints))
        raise UserError(f"{faults[0]}. No sound checkpoint is left in {folders}; move it away to start anew.")
    return None


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step:08d}")

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def best_step(self) -> int | None:
        losses = {}
        for step in self.steps():
            try:
                losses[step] = self.at(step).manifest().eval_loss
            except DamagedCheckpointError:
                continue
        return min(((loss, step) for step, loss in losses.items() if loss is not None), default=(0, None))[1]

    def _pin(self, step: int) -> Path:
        return self.path / f"pinned-{step:08d}"

    def pin(self, step: int) -> None:
        """Another run needs it, so it is not pruned if this one trains on."""
        if not self._pin(step).exists():
            self._pin(step).touch()

    def clear_after(self, step: int) -> None:
        """Make way for a run that resumes at `step`: drop unfinished saves, and set damaged later ones aside."""
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for later in (self.at(found).path for found in self.steps() if found > step):
            later.rename(later.with_name(f"damaged-{later.name}-{os.urandom(2).hex()}"))

    def _remove(self, step: int) -> None:
        old = self.at(step).path
        shutil.rmtree(old.rename(old.with_name(f".partial-{old.name}")))  # a half-deleted one must not look whole

    def drop_after(self, step: int) -> None:
        """The newest first, so that those that a kill leaves are still a run's history."""
        for later in self.steps():
            if later > step:
                self._remove(later)

    def prune(self, keep: int, keep_best: bool, in_use: Collection[int] = (), safe_step: int = 0) -> None:
        """The newest up to `safe_step` stays, for a rollback."""
        steps = self.steps()
        for_rollback = next((step for step in steps if step <= safe_step), None)
        spared = {*in_use, for_rollback, self.best_step() if keep_best else None}
        for step in steps[keep:]:
            if step not in spared and not self._pin(step).exists():
                self._remove(step)
