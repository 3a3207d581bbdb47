"""The pure functions that run on the device: one update, and the scores of one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from stoker.train import optim
from stoker.train.config import Config
from stoker.train.models.compute import Compute
from stoker.train.models.gpt import GPT

READINGS = ("train/loss", "train/accuracy", "train/grad_norm", "train/lr")


class State(NamedTuple):
    model: GPT
    optimizer: Any


def initial_state(model: GPT, config: Config) -> State:
    return State(model, optim.direction(config.optim).init(model))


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


def make_train_step(
    config: Config, compute: Compute
) -> Callable[[State, jax.Array, jax.Array], tuple[State, jax.Array]]:
    """A function from the state, a batch and the step's number to the next state and the `READINGS`."""
    direction, schedule = optim.direction(config.optim), optim.schedule(config.optim, config.steps)

    def train_step(state: State, batch: jax.Array, step: jax.Array) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        grads, (loss, accuracy) = gradients(state.model, batch, config.sequences_at_once, compute, key)
        norm, rate = optax.tree.norm(grads), schedule(step)
        if clip := config.optim.clip:
            grads = optax.tree.scale(clip / jnp.maximum(norm, clip), grads)
        updates, optimizer = direction.update(grads, state.optimizer, state.model)
        updated = State(optax.tree.add_scale(state.model, -rate, updates), optimizer)
        sound = jnp.isfinite(norm) & jnp.isfinite(loss)
        return optax.tree.where(sound, updated, state), jnp.stack([loss, accuracy, norm, rate])

    return train_step


def score_batch(model: GPT, batch: jax.Array, compute: Compute) -> jax.Array:
    """The summed loss, the number of right guesses and the number of targets. Tokens of -1 are padding."""
    real, tokens = batch[:, 1:] >= 0, jnp.maximum(batch, 0)
    losses, right, _ = _token_scores(model(tokens[:, :-1], compute), tokens[:, 1:])
    return jnp.stack([jnp.where(real, losses, 0).sum(), (right & real).sum(), real.sum()])
