"""Continuing a clip under given actions, into a video."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.common.units import counted
from stoker.train.checkpoints.saved_model import read_model
from stoker.train.config.loading import Overrides, changed, parse_overrides
from stoker.train.tasks.dynamics.task import DynamicsTask
from stoker.train.tasks.dynamics.world import Codec, World
from stoker.train.tasks.registry import task_for
from stoker.train.tasks.video.clips import load_footage
from stoker.train.tasks.video.frames import Frame, Size, UnusableError
from stoker.train.tasks.video.showing import require_a_video_name, write_video, zoom_for
from stoker.train.tasks.video.sources import Source, numbered_frames, one_source, rate_of
from stoker.train.tasks.video.true_actions import Actions, actions_by_start, actions_of, require_in_range
from stoker.train.trained import restored

MAX_FRAMES = 10_000  # that are made, or read of the clip
_KEYS = ("options.tokenizer", "options.action_model", "options.temperature", "options.rounds")


@dataclass(frozen=True)
class _Prompt:
    name: str
    frames: NDArray[np.uint8]
    actions: Actions | None  # between them
    source: Source


def parse_actions(text: str, count: int) -> Actions:
    """Such as `3,1x8,0`, where 1x8 is action 1 eight times."""
    runs = []
    for word in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"(-?\d{1,9})(?:x([1-9]\d{0,8}))?", word)
        if not match:
            raise UserError(
                f"--actions should be numbers such as 3,1x8,0, where 1x8 is action 1 eight times, not '{word:.40}'."
            )
        runs.append((int(match[1]), int(match[2] or 1)))
    actions, repeats = zip(*runs, strict=True)
    require_in_range(actions, count, "--actions")
    if sum(repeats) > MAX_FRAMES:
        raise UserError(f"--actions has {sum(repeats):,} actions, and the limit is {MAX_FRAMES:,}.")
    return np.repeat(np.array(actions, np.int32), repeats)


def _from_file(task: DynamicsTask, world: World, name: str, wanted: int) -> _Prompt:
    """Its first episode. All are counted, because the actions must fit them."""
    source, lengths = one_source(name, "--clip"), []
    frames: list[Frame] = []
    try:
        numbered = numbered_frames(source, world.codec.size, task.config.data.fps)
        for number, episode in itertools.groupby(numbered, lambda pair: pair[0]):
            lengths.append(0)
            for _, frame in episode:
                lengths[-1] += 1
                if number == 0 and len(frames) < wanted:
                    frames.append(frame)
        if not frames:
            raise UnusableError("has no frames")
    except UnusableError as error:
        raise UserError(f"{name} {error}.") from error
    needs_actions = wanted > 1 and not world.codec.action_model
    actions = actions_of(source, lengths, world.model.action_count) if needs_actions else None
    return _Prompt(name, np.stack(frames), actions[0] if actions else None, source)


def _from_the_runs_data(task: DynamicsTask, world: World, wanted: int) -> _Prompt:
    try:
        footage = load_footage(task.config)
    except UserError as error:
        raise UserError(f"{error} Name a clip to begin with, as --clip FILE.") from error
    episodes = footage.held_out or footage.train
    episode = episodes.chosen[0]
    actions = (
        None if world.codec.action_model else actions_by_start(episodes, world.model.action_count).get(episode.start)
    )
    return _Prompt(episode.name, episodes.part(episode, 0, wanted), actions, episodes.sources[episode.source])


def play(
    name: str,
    checkpoint: str,
    overrides: Overrides,
    clip: str | None,
    given: int,
    actions: str | None,
    seed: int,
    output: Path,
) -> str:
    """Gives a line that says what was written."""
    require_a_video_name(output)
    settings: dict[str, Any] = parse_overrides(overrides)
    for key in settings.keys() - _KEYS:
        raise UserError(f"{key} has no bearing on a rollout. These do: {', '.join(_KEYS)}")
    saved = read_model(name, checkpoint)
    saved.source.require_task("dynamics")
    trained = restored(saved, {})
    task = task_for(changed(trained.config, settings))
    assert isinstance(task, DynamicsTask)
    world = task.world(trained.model, Codec.load(task.config, trained.config))
    chosen = None if actions is None else parse_actions(actions, world.model.action_count)

    wanted = given + (MAX_FRAMES if chosen is None else 0)
    prompt = _from_file(task, world, clip, wanted) if clip else _from_the_runs_data(task, world, wanted)
    if len(prompt.frames) < given + (chosen is None):
        way = "Lower --given" if len(prompt.frames) < given else "Give --actions"
        raise UserError(f"{prompt.name} has only {counted(len(prompt.frames), 'frame')}. {way}.")
    own = world.codec.latent_actions(prompt.frames) if world.codec.action_model else prompt.actions
    if own is None and (chosen is None or given > 1):
        raise UserError(f"{prompt.name} has no actions of its own, so it needs --actions, and --given 1.")
    own = np.empty(0, np.int32) if own is None else own[: len(prompt.frames) - 1]
    taken = own if chosen is None else np.concatenate([own, chosen])

    start, zoom = prompt.frames[:given], zoom_for(world.codec.size.height)
    frames = (
        frame.repeat(zoom, 0).repeat(zoom, 1) for frame in itertools.chain(start, world.rollout(start, taken, seed))
    )
    write_video(
        frames,
        Size(*(side * zoom for side in world.codec.size)),
        task.config.data.fps or rate_of(prompt.source),
        output,
    )
    whose = " under its own actions" if chosen is None else ""
    return f"Wrote {counted(given, 'frame')} of {prompt.name} and {len(taken) + 1 - given:,} more{whose} to {output}"
