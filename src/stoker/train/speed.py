"""Rates over the steps since the last reading. They use no total, so a resume cannot skew them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from stoker.record.meaning import OWN_TIME
from stoker.train import hardware
from stoker.train.config import Config
from stoker.train.models.size import flops_per_token
from stoker.train.stopwatch import Stopwatch


class Speedometer:
    def __init__(self, config: Config, stopwatch: Stopwatch, done_steps: int) -> None:
        self._config, self._stopwatch, self._last_step = config, stopwatch, done_steps
        self._optimizer_s = 0.0
        self._flops_per_token = flops_per_token(config.model)
        self._peak = config.log.peak_tflops or hardware.peak_tflops(hardware.device().device_kind, config.precision)

    @contextmanager
    def optimizing(self) -> Iterator[None]:
        """Around each wait for the optimizer's half of a step."""
        began = time.perf_counter()
        yield
        self._optimizer_s += time.perf_counter() - began

    def read(self, step: int) -> dict[str, float]:
        lap, steps, self._last_step = self._stopwatch.lap(), step - self._last_step, step
        pace = steps / (lap["steps"] + lap["data"] + lap["other"])
        tflops = pace * self._config.tokens_per_step * self._flops_per_token / 1e12
        readings = {
            "perf/step_s": lap["steps"] / steps,
            "perf/between_steps_s": (lap["data"] + lap["other"] + lap["eval"] + lap["checkpoint"]) / steps,
            "perf/tokens_per_s": pace * self._config.tokens_per_step,
            "perf/samples_per_s": pace * self._config.batch,
            "perf/tflops": tflops,
            "optim/share_of_step": min(1.0, self._optimizer_s / lap["steps"]),
        }
        if jax.process_count() > 1:
            readings[OWN_TIME] = (max(0.0, lap["steps"] - self._optimizer_s) + lap["data"] + lap["other"]) / steps
        self._optimizer_s = 0.0
        return readings | ({"perf/mfu": tflops / self._config.mesh.size / self._peak} if self._peak else {})
