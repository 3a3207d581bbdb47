"""The optimizer and its learning-rate schedule."""

import jax
import optax

from stoker.train.config import OptimConfig


def schedule(config: OptimConfig, steps: int) -> optax.Schedule:
    """The rate of each step, counted from 1: the full rate at the warm-up's last step, the final rate at `steps`."""
    usual = min(max(steps // 20, 100), 2000, steps // 2)
    warmup = min(steps, usual if config.warmup is None else config.warmup)
    rest, peak, final = max(1, steps - warmup), config.lr, config.lr * config.final_fraction
    match config.schedule:
        case "cosine":
            decay = optax.cosine_decay_schedule(peak, rest, config.final_fraction)
        case "linear":
            decay = optax.linear_schedule(peak, final, rest)
        case "exponential":
            decay = optax.exponential_decay(peak, rest, config.final_fraction)
        case "wsd":
            cooling = min(rest, max(1, round(steps * config.decay_fraction)))
            decay = optax.linear_schedule(peak, final, cooling, transition_begin=rest - cooling)
        case "constant":
            decay = optax.constant_schedule(peak)
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), decay], [warmup]) if warmup else decay


def direction(config: OptimConfig) -> optax.GradientTransformation:
    """AdamW (Loshchilov and Hutter, 2019) without its rate, which the step applies. Only matrices decay."""
    return optax.named_chain(
        ("adam", optax.scale_by_adam(config.beta1, config.beta2, config.eps)),
        (
            "decay",
            optax.add_decayed_weights(config.weight_decay, lambda model: jax.tree.map(lambda w: w.ndim > 1, model)),
        ),
    )
