import sys
from pathlib import Path

import click

from stoker.cli.coding import overwrite_option, require_free
from stoker.cli.shared import checkpoint_option, model_argument, need_trainer, overrides_argument


@click.command()
@model_argument
@overrides_argument
@click.option(
    "--actions",
    metavar="3,1x8,0",
    help="One for each new frame; 1x8 is action 1 eight times. By default, the clip's own.",
)
@click.option("--clip", metavar="VIDEO", help="What to continue. By default, a held-out episode of the run's data.")
@click.option(
    "--given", type=click.IntRange(1, 10_000), default=1, show_default=True, help="So many of the clip's frames."
)
@click.option("--output", "-o", type=Path, default="play.mp4", show_default=True, help="The video to write.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="Of the sampler, at a temperature above 0.")
@checkpoint_option
@overwrite_option
def play(
    model: str,
    overrides: tuple[str, ...],
    actions: str | None,
    clip: str | None,
    given: int,
    output: Path,
    seed: int,
    checkpoint: str,
    overwrite: bool,
) -> None:
    """Let a world model continue a clip under your actions, and write the video.

    The keys are options.temperature and options.rounds, and options.tokenizer and options.action_model if those have
    moved.
    """
    need_trainer("play")
    require_free(output, overwrite)
    from stoker.train.tasks.dynamics.play import play as played

    print(played(model, checkpoint, overrides, clip, given, actions, seed, output), file=sys.stderr)
