"""The pure functions that run on the device: one update, and the scores of one batch."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from stoker.train import health, optim
from stoker.train.models.compute import Compute
from stoker.train.models.gpt import GPT
from stoker.train.parallel.placement import Placement, State

STOP = "stop"  # among the readings: the signal that any process has had, or 0


class Readings(eqx.Module):
    """One array, so that they leave the device in one transfer."""

    values: jax.Array
    keys: tuple[str, ...] = eqx.field(static=True)

    def is_ready(self) -> bool:
        return bool(self.values.is_ready())  # type: ignore[attr-defined]

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.keys, np.asarray(self.values).tolist(), strict=True))


def _token_scores(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each token: the cross-entropy, whether the likeliest token was right, and the log of the softmax's sum."""
    log_z = jax.nn.logsumexp(logits, axis=-1)
    chosen = jnp.take_along_axis(logits, targets.reshape(-1, 1), axis=-1)[:, 0]
    return log_z - chosen, chosen >= logits.max(-1), log_z


def _objective(model: GPT, batch: jax.Array, compute: Compute, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    losses, right, log_z = _token_scores(model.token_logits(batch[:, :-1], compute, key), batch[:, 1:])
    penalty = model.config.z_loss * jnp.square(log_z).mean() if model.config.z_loss else 0.0
    return losses.mean() + penalty, jnp.stack([losses.mean(), right.mean()])  # the logged loss leaves the penalty out


def gradients(
    model: GPT,
    batch: jax.Array,
    at_once: int,
    compute: Compute,
    key: jax.Array,
    placed: Callable[[GPT], GPT] = lambda grads: grads,
) -> tuple[GPT, jax.Array]:
    """The batch's mean gradient, and its loss and accuracy, from rounds of `at_once` sequences."""

    def of_round(rows: jax.Array, key: jax.Array) -> tuple[GPT, jax.Array]:
        grads, scores = jax.grad(_objective, has_aux=True)(model, rows, compute, key)
        return placed(grads), scores

    if (rounds := len(batch) // at_once) == 1:
        return of_round(batch, key)

    def add_round(total: Any, part: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b / rounds, total, of_round(*part)), None

    zeros = (jax.tree.map(jnp.zeros_like, model), jnp.zeros(2))
    return jax.lax.scan(add_round, zeros, (compute.layout.in_rounds(batch, rounds), jax.random.split(key, rounds)))[0]


def make_gradient_step(placement: Placement, compute: Compute) -> Callable[[GPT, jax.Array, jax.Array], Any]:
    """The first half of a step: from the model, a batch and the step's number to each replica's `gradients`."""
    at_once = placement.division.sequences_a_round // placement.replicas

    def gradient_step(model: GPT, batch: jax.Array, step: jax.Array) -> Any:
        def of_share(rows: jax.Array, key: jax.Array) -> tuple[GPT, jax.Array]:
            return gradients(model, rows, at_once, compute, key, placement.like_weights)

        return placement.on_replicas(of_share, batch, jax.random.fold_in(jax.random.key(placement.config.seed), step))

    return gradient_step


def make_update_step(placement: Placement) -> Callable[..., tuple[State, Readings]]:
    """The second half, from what the first gave to the next state.

    It is compiled apart so that it can be timed. Replicas meet only here, so the first half's time is a replica's own,
    and shows a straggler. `stops` holds each device's request to stop, so that all learn of one at the same step.
    """
    config = placement.config
    schedule = optim.schedule(config.optim, config.steps)

    def update_step(
        state: State, grads: GPT, scores: jax.Array, step: jax.Array, stops: jax.Array
    ) -> tuple[State, Readings]:
        grads, (loss, accuracy) = (
            placement.like_weights(placement.replicas_mean(grads)),
            placement.replicas_mean(scores),
        )
        norm, rate = optax.tree.norm(grads), schedule(step)
        if clip := config.optim.clip:
            grads = optax.tree.scale(clip / jnp.maximum(norm, clip), grads)
        updates, optimizer = placement.direction(grads, state)
        updated = State(optax.tree.add_scale(state.model, -rate, updates), optimizer)
        after = optax.tree.where(jnp.isfinite(norm) & jnp.isfinite(loss), updated, state)
        readings = {"train/loss": loss, "train/accuracy": accuracy, "train/grad_norm": norm, "train/lr": rate}
        readings |= health.update_ratios(placement.matrix_squares(updates), placement.matrix_squares(state.model), rate)
        readings |= health.root_failures(after.optimizer) | {STOP: stops.max()}
        return after, Readings(jnp.stack(list(readings.values())), tuple(readings))

    return update_step


def score_batch(model: GPT, batch: jax.Array, compute: Compute) -> jax.Array:
    """The summed loss, the number of right guesses and the number of targets. Tokens of -1 are padding."""
    real, tokens = batch[:, 1:].reshape(-1) >= 0, jnp.maximum(batch, 0)
    losses, right, _ = _token_scores(model.token_logits(tokens[:, :-1], compute), tokens[:, 1:])
    return jnp.stack([jnp.where(real, losses, 0).sum(), (right & real).sum(), real.sum()])


def make_score_step(placement: Placement, compute: Compute) -> Callable[[GPT, jax.Array], jax.Array]:
    """`score_batch` over all replicas."""

    def score_step(model: GPT, batch: jax.Array) -> jax.Array:
        scores = placement.on_replicas(lambda rows, _: score_batch(model, rows, compute), batch, jax.random.key(0))
        return jnp.reshape(scores, (-1, 3)).sum(0)

    return score_step
