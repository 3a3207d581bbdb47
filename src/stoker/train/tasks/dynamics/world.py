"""A dynamics model with its tokenizer: from frames and actions to the frames that follow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.train.config.schema import Config
from stoker.train.models.compute import Compute
from stoker.train.tasks.actions.task import latent_actions
from stoker.train.tasks.dynamics.frozen import Frozen, load_frozen
from stoker.train.tasks.dynamics.model import Dynamics, sample_frame
from stoker.train.tasks.video.coding import filled_up, frames_of, tokens_of
from stoker.train.tasks.video.frames import Frame, Size
from stoker.train.tasks.video.model import grid_of
from stoker.train.tasks.video.true_actions import Actions


@dataclass(frozen=True)
class Codec:
    """Between pixels and what the dynamics model reads."""

    tokenizer: Frozen
    action_model: Frozen | None
    size: Size
    # A frame's tokens depend on its place in the tokenizer's clip, so a window always begins where such a clip does.
    clip_length: int

    @classmethod
    def load(cls, config: Config, trained_with: Config | None) -> "Codec":
        tokenizer = load_frozen("tokenizer", config, trained_with)
        if tokenizer is None:
            raise UserError("A world model needs a trained video tokenizer. Name it with options.tokenizer=RUN.")
        size, length = (
            Size(config.data.height, config.data.width),
            min(tokenizer.config.model.context, config.model.context),
        )
        return cls(tokenizer, load_frozen("action_model", config, trained_with), size, length)

    @property
    def frozen(self) -> list[Frozen]:
        return [one for one in (self.tokenizer, self.action_model) if one]

    @property
    def checksums(self) -> list[str]:
        return [one.checksum for one in self.frozen]

    @property
    def grid(self) -> tuple[int, int]:
        return grid_of(*self.size, self.tokenizer.config.model.patch)

    def tokens(self, frames: NDArray[np.uint8]) -> NDArray[np.int32]:
        return tokens_of(self.tokenizer.model, frames, self.clip_length).reshape(len(frames), -1)

    def frames(self, tokens: NDArray[Any]) -> NDArray[np.uint8]:
        return frames_of(self.tokenizer.model, tokens, self.clip_length, self.size)

    def latent_actions(self, frames: NDArray[np.uint8]) -> Actions:
        assert self.action_model is not None
        return latent_actions(self.action_model.model, frames)


@dataclass(frozen=True)
class World:
    model: Dynamics
    codec: Codec
    temperature: float
    rounds: int
    compute: Compute

    def rollout(self, given: NDArray[np.uint8], actions: Actions, seed: int) -> Iterator[Frame]:
        """The frames after those `given`. `actions` are those between the given frames, and then one for each new one.

        When the context is full, the model goes on from its later frames.
        """
        context, codec = self.model.config.context, self.codec
        first = max(0, len(given) - (context - 1))  # the frame with which the window begins
        tokens = codec.tokens(given[first:])
        for frame in range(len(given), len(actions) + 1):
            if len(tokens) == context:
                if context > codec.clip_length:
                    tokens = tokens[codec.clip_length :]
                else:  # the rest of a tokenizer's clip means nothing without its start
                    tokens = codec.tokens(codec.frames(tokens)[-(context // 2) :])
            own = actions[frame - len(tokens) : frame]
            key = jax.random.fold_in(jax.random.key(seed), frame)
            window = filled_up(tokens, context), filled_up(own, context - 1), np.int32(len(tokens))
            sampled = sample_frame(self.model, *window, key, self.temperature, self.rounds, self.compute)
            tokens = np.asarray(sampled)[: len(tokens) + 1]
            yield codec.frames(tokens[(len(tokens) - 1) // codec.clip_length * codec.clip_length :])[-1]
