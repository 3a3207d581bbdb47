"""Predicting masked tokens of a clip from its earlier frames and its actions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stoker.common.errors import UserError, warn
from stoker.train import hardware
from stoker.train.config import schema
from stoker.train.config.loading import changed
from stoker.train.config.schema import Config
from stoker.train.data.batches import HeldOut
from stoker.train.models.compute import Compute
from stoker.train.models.cross_entropy import CrossEntropy
from stoker.train.models.weights import Initializer
from stoker.train.tasks.base import Data, Scores, Source
from stoker.train.tasks.dynamics import judging
from stoker.train.tasks.dynamics.model import MASKED, Dynamics, training_mask
from stoker.train.tasks.dynamics.tokens import digest_of, token_file, token_windows
from stoker.train.tasks.dynamics.world import Codec, World
from stoker.train.tasks.video.base import ClipTask
from stoker.train.tasks.video.clips import Episodes, Windows, load_footage
from stoker.train.tasks.video.model import grid_of
from stoker.train.tasks.video.showing import PREVIEW_CLIPS, side_by_side
from stoker.train.tasks.video.true_actions import MAX_ACTIONS, Actions, actions_by_start


class DynamicsOptions(schema.Options):
    tokenizer: schema.Name | None = None
    action_model: schema.Name | None = None
    actions: Annotated[schema.Count, Field(le=MAX_ACTIONS)] | None = None
    rounds: Annotated[schema.Count, Field(le=1024)] = 4
    temperature: schema.Amount = 0.0
    rollouts: schema.CountOrZero = 64
    # Stoker fills these in, so that a checkpoint knows the weights that gave its tokens their meaning.
    tokenizer_checksum: str | None = None
    action_model_checksum: str | None = None


class DynamicsTask(ClipTask):
    Options = DynamicsOptions
    stacks = 1
    codec: Codec  # once it is open
    frames: Windows  # the clips that rollouts are judged on
    tokens: Windows  # and the same as tokens and actions

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.require_two_frames()
        assert isinstance(config.options, DynamicsOptions) and self.flops_an_example
        self.options = config.options
        self.flops_an_example += self.work["tokens"] * 6 * config.model.width * (config.model.vocab or 0)

    def create(self, make: Initializer) -> Dynamics:
        config = self.config
        assert self.options.actions is not None
        grid = grid_of(config.data.height, config.data.width, config.model.patch)
        return Dynamics.create(make, config.model, grid, self.options.actions)

    def drawn(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Codes that look alike start with embeddings that are alike, which would else take long to learn."""
        vocab, width = self.codec.tokenizer.config.model.code_count, self.config.model.width
        vectors = np.asarray(self.codec.tokenizer.model.quantizer.vectors(jnp.arange(vocab)))
        projection = np.random.default_rng(self.config.seed).normal(size=(vectors.shape[1], width))
        shared = (vectors - vectors.mean(0)) @ projection
        shared /= shared.std() + 1e-12
        for name, array in super().drawn():
            if name in ("tokens", "head"):
                array[:vocab] += shared * (1 if name == "tokens" else 2 / width)
            yield name, array

    def _keys_of(self, codec: Codec) -> dict[str, Any]:
        """Those that the tokenizer and the action model decide. The config may leave each at its default."""
        tokenizer, action_model = codec.tokenizer, codec.action_model
        keys: dict[str, Any] = {
            "model.patch": tokenizer.config.model.patch,
            "model.vocab": tokenizer.config.model.code_count,
        }
        if action_model:
            keys["options.actions"] = action_model.config.model.codes
        ours, defaults = schema.flat_values(self.config), schema.flat_values(Config())
        for key, value in keys.items():
            if ours[key] not in (value, defaults.get(key)):
                owner = "action_model" if key == "options.actions" else "tokenizer"
                raise UserError(f"{key}={ours[key]} does not match options.{owner}, which has {value}.")
        for option, frozen in (("tokenizer", tokenizer), ("action_model", action_model)):
            if frozen:
                keys |= {f"options.{option}": frozen.name, f"options.{option}_checksum": frozen.checksum}
        return keys

    def sized(self) -> Config:
        keys = self._keys_of(Codec.load(self.config, None))
        if not (self.options.actions or "options.actions" in keys):
            warn("only the data tells the number of actions, so one is counted. Each adds model.width parameters.")
            keys["options.actions"] = 1
        return changed(self.config, keys)

    def open(self, earlier: Source | None) -> dict[str, Any]:
        self.codec = Codec.load(self.config, earlier.config if earlier else None)
        keys = self._keys_of(self.codec)
        if earlier and not self.options.actions:
            self.options = self.options.model_copy(update={"actions": earlier.config.options.model_dump()["actions"]})
        self.data = self.load_data()
        for frozen in self.codec.frozen:
            frozen.pin()
        return {"options.actions": self.options.actions} | keys

    def open_held_out(self, source: Source) -> HeldOut | None:
        self.open(source)
        return self.data.held_out

    def _true_actions(self, episodes: Episodes) -> dict[int, Actions]:
        if self.codec.action_model:
            return {}
        found = actions_by_start(episodes, self.options.actions)
        lacking = next((episode for episode in episodes.chosen if episode.start not in found), None)
        if lacking:
            raise UserError(
                f"{lacking.name} has no actions. Save them with the frames, or learn latent ones with "
                "`stoker train action-model` and add options.action_model=RUN."
            )
        return found

    def load_data(self) -> Data:
        self.footage = footage = load_footage(self.config)
        sides = [side for side in (footage.train, footage.held_out) if side]
        true = [self._true_actions(side) for side in sides]
        if not self.options.actions:
            largest = max((int(actions.max()) for own in true for actions in own.values()), default=0)
            self.options = self.options.model_copy(update={"actions": largest + 1})
        codec, files = self.codec, [token_file(self.codec, *each) for each in zip(sides, true, strict=True)]
        windows = [token_windows(codec, *each, self.config.model.context) for each in zip(sides, files, strict=True)]
        self.frames = sides[-1].windows(judging.FRAMES, codec.clip_length)
        self.tokens = token_windows(codec, sides[-1], files[-1], judging.FRAMES)
        held_out = windows[-1].at_most(self.evaluated_clips) if footage.held_out else None
        data = footage.as_data(windows[0], held_out, *codec.checksums, digest_of(footage.train, true[0]))
        too_short = f"No rollout is shown or judged: that takes episodes of {judging.FRAMES} frames."
        return data if len(self.frames) else replace(data, remarks=(*data.remarks, too_short))

    def example(self) -> jax.ShapeDtypeStruct:
        context = self.config.model.context
        return jax.ShapeDtypeStruct((context, self.work["tokens"] // context + 1), jnp.int32)

    def _predicted(
        self, model: Dynamics, batch: jax.Array, mask: jax.Array, compute: Compute
    ) -> tuple[jax.Array, jax.Array]:
        """The features after the first frame, and their targets, which are -1 where the token was shown."""
        tokens, actions = batch[:, :, :-1], batch[:, :-1, -1]
        features = model.features(jnp.where(mask, MASKED, tokens), actions, compute)[:, 1:]
        return features.reshape(-1, features.shape[-1]), jnp.where(mask, tokens, -1)[:, 1:].ravel()

    def loss(self, model: Dynamics, batch: jax.Array, compute: Compute, key: jax.Array) -> tuple[jax.Array, Scores]:
        mask = training_mask(key, *batch[:, :, :-1].shape)
        features, targets = self._predicted(model, batch, mask, compute)
        loss, scores = CrossEntropy.of(model.config, compute, sparse=False).mean(features, model.head, targets)
        share = (targets >= 0).mean()
        return loss / share, {"accuracy": scores.right.mean() / share}

    def score(self, model: Dynamics, batch: jax.Array, compute: Compute) -> Scores:
        """A clip's mask follows from its content, so every evaluation has the same, on any mesh."""

        def mask_of(clip: jax.Array) -> jax.Array:
            return training_mask(jax.random.key(clip.sum()), 1, *clip[:, :-1].shape)[0]

        features, targets = self._predicted(model, batch, jax.vmap(mask_of)(batch), compute)
        scores = CrossEntropy.of(model.config, compute, sparse=False).scores(features, model.head, targets)
        nats, right, count = (each.reshape(len(batch), -1).sum(1) for each in (scores.nats, scores.right, targets >= 0))
        return {"loss": nats / count, "accuracy": right / count}

    def world(self, model: Dynamics, codec: Codec) -> World:
        compute = self.with_kernels(Compute(platform=hardware.device().platform), lambda _: None)
        return World(model, codec, self.options.temperature, self.options.rounds, compute)

    def _clips(self, count: int) -> Iterator[judging.Clip]:
        frames, tokens = self.frames.at_most(count), self.tokens.at_most(count)
        for index in np.arange(len(frames))[:, None]:
            yield judging.Clip(frames[index][0], tokens[index][0, :-1, -1])

    def measure(self, model: Dynamics) -> dict[str, float]:
        if not (self.footage.held_out and self.options.rollouts and len(self.frames)):
            return {}
        return judging.readings(self.world(model, self.codec), self._clips(self.options.rollouts))

    def preview(self, model: Dynamics) -> dict[str, Any]:
        if not len(self.frames):
            return {}
        world, clips = self.world(model, self.codec), list(self._clips(PREVIEW_CLIPS))
        columns = [
            np.stack([clip.frames for clip in clips]),
            np.stack([judging.continued(world, clip, 0) for clip in clips]),
        ]
        caption = f"The truth on the left. On the right, a rollout from frame {judging.GIVEN + 1} on"
        return {"rollout": side_by_side(columns, caption, self.config.data.fps), **self.measure(model)}
