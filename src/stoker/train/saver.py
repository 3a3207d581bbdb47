"""Saves checkpoints in the background, one at a time. A failed save is reported, and costs no earlier one."""

import math
import re
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from stoker.track.recorder import Recorder, warn
from stoker.train.checkpoints import Arrays, CheckpointFolder, Manifest, write_checkpoint
from stoker.train.config import Config, flat_values
from stoker.train.data.dataset import Dataset
from stoker.train.named_arrays import named
from stoker.train.step import State


class Saver:
    def __init__(self, recorder: Recorder, config: Config, data: Dataset, saved_step: int) -> None:
        self.saved_step = saved_step
        self.failure: str | None = None  # of the last save
        self._recorder, self._config, self._data = recorder, config, data
        self._folder = CheckpointFolder(recorder.run.checkpoints)
        self._thread = ThreadPoolExecutor(1, "stoker-checkpoint")
        self._saving: Future[None] | None = None
        self._best_loss = math.inf
        if (best := self._folder.best_step()) is not None:
            self._best_loss = self._folder.at(best).manifest().eval_loss or 0.0

    def is_best(self, eval_loss: float | None) -> bool:
        return self._config.checkpoint.keep_best and eval_loss is not None and eval_loss < self._best_loss

    def save(self, state: State, step: int, eval_loss: float | None, prune: bool = True) -> None:
        self.wait()
        if step == self.saved_step:
            return
        # A real copy: on a CPU, NumPy would share the buffers that the next step overwrites.
        arrays = {name: np.array(array) for name, array in jax.device_get(named(state)).items()}
        if eval_loss is not None and self.is_best(eval_loss):
            self._best_loss = eval_loss
        manifest = Manifest(step, flat_values(self._config), self._data.fingerprint, eval_loss)
        self._saving = self._thread.submit(self._write, manifest, arrays, prune)

    def wait(self) -> None:
        if self._saving:
            self._saving.result()

    def _write(self, manifest: Manifest, arrays: Arrays, prune: bool) -> None:
        step, path = manifest.step, self._folder.at(manifest.step).path
        try:
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise FloatingPointError("the weights are not finite")
            write_checkpoint(path, manifest, arrays, self._data.tokenizer.spec)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            full = re.search("No space left on device|Disk quota exceeded|File too large", str(error))
            earlier = f" The checkpoint of step {self.saved_step} stays." if self.saved_step else ""
            self.failure = f"Could not save step {step}: {full[0] if full else f'{error!s:.300}'}.{earlier}"
            self._recorder.note("checkpoint-failed", self.failure, step)
            warn(self.failure)
            return
        self.saved_step, self.failure = step, None
        self._recorder.note("checkpoint", f"Saved {path.name}", step)
        if prune:
            try:
                self._folder.prune(self._config.checkpoint.keep, self._config.checkpoint.keep_best)
            except OSError as error:
                warn(f"could not remove an old checkpoint: {error}")
