"""The pure functions that run on the device: one update, and the scores of one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from stoker.train import health, optim
from stoker.train.config import Config
from stoker.train.models.compute import Compute
from stoker.train.models.gpt import GPT


class Readings(eqx.Module):
    """One array, so that they leave the device in one transfer."""

    values: jax.Array
    keys: tuple[str, ...] = eqx.field(static=True)

    def is_ready(self) -> bool:
        return bool(self.values.is_ready())  # type: ignore[attr-defined]

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.keys, np.asarray(self.values).tolist(), strict=True))


class State(NamedTuple):
    model: GPT
    optimizer: Any


def initial_state(model: GPT, config: Config) -> State:
    return State(model, jax.jit(optim.direction(config.optim).init)(model))  # one compile, and not one for each shape


def _token_scores(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each token: the cross-entropy, whether the likeliest token was right, and the log of the softmax's sum."""
    log_z = jax.nn.logsumexp(logits, axis=-1)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return log_z - chosen, chosen >= logits.max(-1), log_z


def _objective(model: GPT, batch: jax.Array, compute: Compute, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    losses, right, log_z = _token_scores(model(batch[:, :-1], compute, key), batch[:, 1:])
    penalty = model.config.z_loss * jnp.square(log_z).mean() if model.config.z_loss else 0.0
    return losses.mean() + penalty, jnp.stack([losses.mean(), right.mean()])  # the logged loss leaves the penalty out


def gradients(model: GPT, batch: jax.Array, at_once: int, compute: Compute, key: jax.Array) -> tuple[GPT, jax.Array]:
    """The batch's mean gradient, and its loss and accuracy, from micro-batches of `at_once` sequences."""
    of_part = jax.grad(_objective, has_aux=True)
    parts = len(batch) // at_once
    if parts == 1:
        whole: tuple[GPT, jax.Array] = of_part(model, batch, compute, key)
        return whole

    def add_part(total: Any, part: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b / parts, total, of_part(model, part[0], compute, part[1])), None

    zeros = (jax.tree.map(jnp.zeros_like, model), jnp.zeros(2))
    return jax.lax.scan(add_part, zeros, (batch.reshape(parts, at_once, -1), jax.random.split(key, parts)))[0]


def make_gradient_step(
    config: Config, compute: Compute
) -> Callable[[GPT, jax.Array, jax.Array], tuple[GPT, jax.Array]]:
    """The first half of a step: from the model, a batch and the step's number to `gradients`."""

    def gradient_step(model: GPT, batch: jax.Array, step: jax.Array) -> tuple[GPT, jax.Array]:
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        return gradients(model, batch, config.sequences_at_once, compute, key)

    return gradient_step


def make_update_step(config: Config) -> Callable[[State, GPT, jax.Array, jax.Array], tuple[State, Readings]]:
    """The second half, compiled apart so that it can be timed: from what the first gave to the next state."""
    direction, schedule = optim.direction(config.optim), optim.schedule(config.optim, config.steps)

    def update_step(state: State, grads: GPT, scores: jax.Array, step: jax.Array) -> tuple[State, Readings]:
        (loss, accuracy), norm, rate = scores, optax.tree.norm(grads), schedule(step)
        if clip := config.optim.clip:
            grads = optax.tree.scale(clip / jnp.maximum(norm, clip), grads)
        updates, optimizer = direction.update(grads, state.optimizer, state.model)
        updated = State(optax.tree.add_scale(state.model, -rate, updates), optimizer)
        after = optax.tree.where(jnp.isfinite(norm) & jnp.isfinite(loss), updated, state)
        readings = {"train/loss": loss, "train/accuracy": accuracy, "train/grad_norm": norm, "train/lr": rate}
        readings |= health.update_ratios(updates, state.model, rate) | health.root_failures(after.optimizer)
        return after, Readings(jnp.stack(list(readings.values())), tuple(readings))

    return update_step


def make_train_step(
    config: Config, compute: Compute
) -> Callable[[State, jax.Array, jax.Array], tuple[State, Readings]]:
    """Both halves as one function."""
    gradient_step, update_step = make_gradient_step(config, compute), make_update_step(config)
    return lambda state, batch, step: update_step(state, *gradient_step(state.model, batch, step), step)


def score_batch(model: GPT, batch: jax.Array, compute: Compute) -> jax.Array:
    """The summed loss, the number of right guesses and the number of targets. Tokens of -1 are padding."""
    real, tokens = batch[:, 1:] >= 0, jnp.maximum(batch, 0)
    losses, right, _ = _token_scores(model(tokens[:, :-1], compute), tokens[:, 1:])
    return jnp.stack([jnp.where(real, losses, 0).sum(), (right & real).sum(), real.sum()])
