"""What the tasks on clips of video have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.train import hardware
from stoker.train.config.schema import Config
from stoker.train.models.compute import Compute
from stoker.train.tasks.base import Source, Task
from stoker.train.tasks.video.clips import Footage, Windows
from stoker.train.tasks.video.model import grid_of
from stoker.train.tasks.video.showing import PREVIEW_CLIPS
from stoker.train.tasks.video.transformer import flops_a_token


class ClipTask(Task):
    axes = ("data", "fsdp", "tensor")
    uniform_layers = True
    stacks = 2  # of `model.layers` blocks each
    footage: Footage  # once it is open

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, (rows, columns) = config.model, grid_of(config.data.height, config.data.width, config.model.patch)
        tokens = model.context * rows * columns
        self.work = {"frames": model.context, "tokens": tokens}
        self.flops_an_example = tokens * self.stacks * flops_a_token(model, rows * columns)
        self.least_activations = tokens * self.stacks * model.layers * model.width

    @property
    def evaluated_clips(self) -> int:
        return max(1, self.config.eval.max_tokens // self.work["tokens"])

    def example(self) -> jax.ShapeDtypeStruct:
        data = self.config.data
        return jax.ShapeDtypeStruct((self.config.model.context, data.height, data.width, 3), jnp.uint8)

    def with_kernels(self, compute: Compute, on_fallback: Callable[[str], None]) -> Compute:
        return hardware.with_native_kernels(compute, self.config, on_fallback)

    def component(self, name: str) -> str | None:
        return None if name == "quantizer.idle" else super().component(name)

    def sample_text(self, model: Any, source: Source, **sampler: Any) -> str:
        raise UserError(f"{source.where} is a model for task={self.config.task}, and this needs one for task=language.")

    def preview_clips(self) -> NDArray[Any]:
        """Held-out ones if there are any."""
        held_out = self.data.held_out
        if self.config.overfit or not isinstance(held_out, Windows):
            return self.data.batches(self.config).rows(1, slice(PREVIEW_CLIPS))
        return held_out[np.unique(np.linspace(0, len(held_out) - 1, PREVIEW_CLIPS).astype(np.int64))]

    def require_two_frames(self) -> None:
        if self.config.model.context < 2:
            raise UserError(
                f"task={self.config.task} predicts a frame from earlier ones, so model.context must be 2 or more."
            )
