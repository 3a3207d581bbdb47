"""Learning latent actions, and how well they agree with true ones."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.train.config.schema import Config
from stoker.train.models.compute import Compute
from stoker.train.models.weights import Initializer
from stoker.train.tasks.actions.model import ActionModel
from stoker.train.tasks.base import Data
from stoker.train.tasks.video import quality
from stoker.train.tasks.video.clips import Episodes
from stoker.train.tasks.video.coding import filled_up
from stoker.train.tasks.video.task import QuantizingTask
from stoker.train.tasks.video.true_actions import Actions, actions_by_start


@jax.jit
def _codes(model: ActionModel, clip: jax.Array) -> jax.Array:
    return model.encode(quality.as_unit(clip[None]), Compute()).indices


def latent_actions(model: ActionModel, frames: NDArray[np.uint8]) -> Actions:
    """One between each two frames, from clips that overlap by a frame."""
    length = model.config.context
    clips = (filled_up(frames[at : at + length], length) for at in range(0, len(frames) - 1, length - 1))
    return np.concatenate([np.empty(0, np.int32), *(_codes(model, clip) for clip in clips)])[: len(frames) - 1]


def agreement(train: NDArray[np.int32], held_out: NDArray[np.int32]) -> dict[str, float]:
    """From rows of a code and the true action. A code stands for the action that it meets most often in `train`."""
    counts = np.zeros(np.concatenate([train, held_out]).max(0) + 1, np.int64)
    np.add.at(counts, tuple(train.T), 1)
    codes, actions = held_out.T
    return {
        "eval/action_agreement": float(np.mean(counts.argmax(1)[codes] == actions)),
        "eval/action_chance": float(np.bincount(actions).max() / len(actions)),
    }


class ActionTask(QuantizingTask):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.require_two_frames()

    def create(self, make: Initializer) -> ActionModel:
        return ActionModel.create(make, self.config.model)

    def load_data(self) -> Data:
        data = super().load_data()
        sides = [self.footage.train, self.footage.held_out] if self.footage.held_out else []
        self._true_actions: list[tuple[Episodes, dict[int, Actions]]] = []  # never trained on
        try:
            self._true_actions = [(side, actions_by_start(side, None)) for side in sides]
        except UserError as error:  # such as continuous controls, which are one reason to learn latent actions
            return replace(
                data, remarks=(*data.remarks, f"The latent actions are not compared with true ones: {error}")
            )
        return data

    def _pairs(self, model: ActionModel, episodes: Episodes, true: dict[int, Actions]) -> NDArray[np.int32]:
        """Of an even spread of clips."""
        length = self.config.model.context
        labelled = replace(episodes, chosen=[episode for episode in episodes.chosen if episode.start in true])
        windows = labelled.windows(length, length - 1).at_most(self.evaluated_clips)
        firsts, pairs = np.array(sorted(true)), []
        for index in np.arange(len(windows))[:, None]:
            start = windows.starts(index)[0]
            first = firsts[np.searchsorted(firsts, start, "right") - 1]
            actions = true[first][start - first :][: length - 1]
            pairs.append(np.stack([latent_actions(model, windows[index][0]), actions], 1))
        return np.concatenate(pairs)

    def measure(self, model: ActionModel) -> dict[str, float]:
        if not self._true_actions or not all(true for _, true in self._true_actions):
            return {}
        return agreement(*(self._pairs(model, *side) for side in self._true_actions))

    def preview(self, model: ActionModel) -> dict[str, Any]:
        caption = (
            "True frames on the left, and on the right each as predicted from those before it and its latent action"
        )
        return {"prediction": self.beside_the_truth(model, caption), **self.measure(model)}
