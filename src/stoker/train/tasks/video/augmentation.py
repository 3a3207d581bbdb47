"""Random changes to clips, for a tokenizer that has few to learn from."""

import jax
import jax.numpy as jnp

_GAIN, _TINT = 0.2, 0.04


def augmented(clips: jax.Array, key: jax.Array, patch: int) -> jax.Array:
    """Each may run backwards or be mirrored, moves by up to half a patch, and gets another brightness and tint."""
    margin = patch // 2

    def changed(clip: jax.Array, key: jax.Array) -> jax.Array:
        for_flips, for_shift, for_colour = jax.random.split(key, 3)
        backwards, mirrored = jax.random.bernoulli(for_flips, 0.5, (2,))
        clip = jnp.where(backwards, clip[::-1], clip)
        clip = jnp.where(mirrored, clip[:, :, ::-1], clip)
        padded = jnp.pad(clip, ((0, 0), (margin, margin), (margin, margin), (0, 0)), "reflect")
        top, left = jax.random.randint(for_shift, (2,), 0, 2 * margin + 1)
        clip = jax.lax.dynamic_slice(padded, (0, top, left, 0), clip.shape)
        colour = jax.random.uniform(for_colour, (4,), minval=-1, maxval=1)
        return (clip * (1 + _GAIN * colour[0]) + _TINT * colour[1:]).clip(0, 1)

    return jax.vmap(changed)(clips, jax.random.split(key, len(clips)))
