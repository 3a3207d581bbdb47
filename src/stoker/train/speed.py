"""Rates over the steps since the last reading. They use no total, so a resume cannot skew them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from stoker.record.meaning import OWN_TIME
from stoker.train import hardware
from stoker.train.stopwatch import Stopwatch
from stoker.train.tasks.base import Task


class Speedometer:
    def __init__(self, task: Task, stopwatch: Stopwatch, done_steps: int) -> None:
        self._task, config = task, task.config
        self._config, self._stopwatch, self._last_step = config, stopwatch, done_steps
        self._optimizer_s = 0.0
        self._peak = config.log.peak_tflops or hardware.peak_tflops(hardware.device().device_kind, config.precision)

    @contextmanager
    def optimizing(self) -> Iterator[None]:
        """Around each wait for the optimizer's half of a step."""
        began = time.perf_counter()
        yield
        self._optimizer_s += time.perf_counter() - began

    def read(self, step: int) -> dict[str, float]:
        lap, steps, self._last_step = self._stopwatch.lap(), step - self._last_step, step
        samples = self._config.batch * steps / (lap["steps"] + lap["data"] + lap["other"])
        readings = {
            "perf/step_s": lap["steps"] / steps,
            "perf/between_steps_s": (lap["data"] + lap["other"] + lap["eval"] + lap["checkpoint"]) / steps,
            **{f"perf/{unit}_per_s": samples * count for unit, count in self._task.work.items()},
            "perf/samples_per_s": samples,
            "optim/share_of_step": min(1.0, self._optimizer_s / lap["steps"]),
        }
        if jax.process_count() > 1:
            readings[OWN_TIME] = (max(0.0, lap["steps"] - self._optimizer_s) + lap["data"] + lap["other"]) / steps
        self._optimizer_s = 0.0
        if not self._task.flops_an_example:
            return readings
        readings["perf/tflops"] = tflops = samples * self._task.flops_an_example / 1e12
        return readings | ({"perf/mfu": tflops / self._config.mesh.size / self._peak} if self._peak else {})
