"""How good a world model's rollouts are, and how much they follow the actions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stoker.train.tasks.dynamics.world import World
from stoker.train.tasks.video import quality
from stoker.train.tasks.video.true_actions import Actions

GIVEN = 2  # frames, so that motion shows
FRAMES = GIVEN + 4  # Genie judges the fourth predicted frame


class Clip(NamedTuple):
    frames: NDArray[np.uint8]
    actions: Actions  # between them


def continued(world: World, clip: Clip, seed: int) -> NDArray[np.uint8]:
    """The clip's first frames, and a rollout in place of the others."""
    given = clip.frames[:GIVEN]
    return np.stack([*given, *world.rollout(given, clip.actions, seed)])


def readings(world: World, clips: Iterable[Clip]) -> dict[str, float]:
    """Of the clips' last frames: under the right actions, under random ones, and as a copy of the last given."""
    rng, rows = np.random.default_rng(0), []
    for seed, clip in enumerate(clips):
        random = clip.actions.copy()
        random[GIVEN - 1 :] = rng.integers(world.model.action_count, size=len(random[GIVEN - 1 :]))
        guesses = [continued(world, own, seed)[-1] for own in (clip, clip._replace(actions=random))]
        made = quality.as_unit(jnp.stack([*guesses, clip.frames[GIVEN - 1]]))
        rows.append(quality.psnr(made, quality.as_unit(jnp.stack([clip.frames[-1]] * 3))))
    right, wrong, repeated = np.array(rows, np.float64).T
    found = {"rollout_psnr": right.mean(), "repeat_psnr": repeated.mean(), "beats_repeat": (right > repeated).mean()}
    # Where nothing has moved a copy has 100 dB, which sways a mean of PSNRs and not one of errors.
    found |= {"rollout_mse": (10 ** (-right / 10)).mean(), "repeat_mse": (10 ** (-repeated / 10)).mean()}
    found["delta_psnr"] = (right - wrong).mean()
    if len(rows) > 1:
        found["delta_psnr_stderr"] = (right - wrong).std(ddof=1) / math.sqrt(len(rows))
    return {f"eval/{name}": float(value) for name, value in found.items()}
