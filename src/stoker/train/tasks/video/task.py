"""Turning clips into tokens and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.train.config.schema import Config
from stoker.train.data.batches import Examples
from stoker.train.models.compute import Compute
from stoker.train.models.weights import Initializer
from stoker.train.tasks.base import Data, Scores
from stoker.train.tasks.video import quality
from stoker.train.tasks.video.augmentation import augmented
from stoker.train.tasks.video.base import ClipTask
from stoker.train.tasks.video.clips import load_footage
from stoker.train.tasks.video.model import VideoTokenizer
from stoker.train.tasks.video.quantizers import usage_readings
from stoker.train.tasks.video.showing import side_by_side

_SATURATION = 0.01


@jax.jit
def _reconstructed(model: Any, clips: jax.Array) -> jax.Array:
    return quality.as_bytes(model(quality.as_unit(clips), Compute())[0])


class QuantizingTask(ClipTask):
    """Its model has an encoder, a quantizer and a decoder, and gives the last frames of its clips with their codes."""

    def parameter_counts(self) -> dict[str, int]:
        return dict.fromkeys(("encoder", "quantizer", "decoder"), 0) | super().parameter_counts()

    def load_data(self) -> Data:
        self.footage = load_footage(self.config)
        return self.footage.as_clips(self.config.model.context, self.evaluated_clips)

    def _scores(self, model: Any, clips: jax.Array, compute: Compute) -> Scores:
        made, coded = model(clips, compute)
        wanted = clips[:, -made.shape[1] :]
        mse = ((made - wanted) ** 2).reshape(len(clips), -1).mean(1)
        pulls = {name: term.reshape(len(clips), -1).mean(1) for name, term in coded.losses.items()}
        weights = {
            "codebook_loss": 1.0,
            "commitment_loss": self.config.model.commitment,
            "saturation_loss": _SATURATION if self.config.model.version > 1 else 0.0,
        }
        loss = mse + sum(weights[name] * pull for name, pull in pulls.items())
        made = jax.lax.stop_gradient(made)
        return {
            "loss": loss,
            "mse": mse,
            **pulls,
            "psnr": quality.psnr(made, wanted),
            "ssim": quality.ssim(made, wanted),
            "counts": jax.vmap(model.quantizer.counts)(coded.indices.reshape(len(clips), -1)),
        }

    def score(self, model: Any, batch: jax.Array, compute: Compute) -> Scores:
        return self._scores(model, quality.as_unit(batch), compute)

    def loss(self, model: Any, batch: jax.Array, compute: Compute, key: jax.Array) -> tuple[jax.Array, Scores]:
        clips = quality.as_unit(batch)
        if self.config.data.augment and not self.config.overfit:
            clips = augmented(clips, key, self.config.model.patch)
        means = {name: each.mean(0) for name, each in self._scores(model, clips, compute).items()}
        return means["loss"], means

    def readings(self, scores: Scores) -> Scores:
        return {name: value for name, value in scores.items() if name != "counts"} | usage_readings(scores["counts"])

    def after_update(self, model: Any, scores: Scores, key: jax.Array) -> Any:
        return replace(model, quantizer=model.quantizer.revived(scores["counts"], key))

    def evaluation(self, sums: Mapping[str, NDArray[np.float64]], examples: Examples) -> dict[str, float]:
        usage = usage_readings(sums["counts"].astype(np.float32))
        return super().evaluation(sums, examples) | {name: float(value) for name, value in usage.items()}

    def beside_the_truth(self, model: Any, caption: str) -> Any:
        clips = self.preview_clips()
        made = np.concatenate([_reconstructed(model, clip[None]) for clip in clips])
        return side_by_side([clips[:, -made.shape[1] :], made], caption, self.config.data.fps)


class VideoTask(QuantizingTask):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.least_activations += self.work["tokens"] * config.model.codes

    def create(self, make: Initializer) -> VideoTokenizer:
        return VideoTokenizer.create(make, self.config.model)

    def preview(self, model: VideoTokenizer) -> dict[str, Any]:
        return {"reconstruction": self.beside_the_truth(model, "Originals on the left, reconstructions on the right")}
