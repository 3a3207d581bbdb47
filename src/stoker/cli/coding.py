import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.shared import checkpoint_option, model_argument, need_trainer, warn
from stoker.common.errors import UserError

if TYPE_CHECKING:
    from stoker.train.trained import TrainedModel

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")


def _video_tokenizer(model: str, checkpoint: str) -> "TrainedModel":
    from stoker.train.checkpoints.saved_model import read_model
    from stoker.train.trained import restored

    saved = read_model(model, checkpoint)
    saved.source.require_task("video")
    return restored(saved, {})


def require_free(output: Path, overwrite: bool) -> None:
    if output.is_dir() or (output.exists() and not overwrite):
        raise UserError(f"{output} exists. Name a new file, or add --overwrite.")
    if not output.absolute().parent.is_dir():
        raise UserError(f"There is no folder {output.parent}.")


@click.command()
@model_argument
@click.argument("video", metavar="VIDEO")
@click.argument("output", metavar="TOKENS.npz", type=Path)
@checkpoint_option
@overwrite_option
def encode(model: str, video: str, output: Path, checkpoint: str, overwrite: bool) -> None:
    """Turn a video into tokens, with a video tokenizer's run or checkpoint."""
    need_trainer("encode")
    require_free(output, overwrite)
    from stoker.train.tasks.video.coding import encode_video

    trained = _video_tokenizer(model, checkpoint)
    count, rows, columns = encode_video(trained.model, trained.config, video, output)
    print(f"Wrote {count:,} frames of {rows} by {columns} tokens to {output}", file=sys.stderr)


@click.command()
@model_argument
@click.argument("tokens", metavar="TOKENS.npz", type=Path)
@click.argument("output", metavar="VIDEO.mp4", type=Path)
@checkpoint_option
@overwrite_option
def decode(model: str, tokens: Path, output: Path, checkpoint: str, overwrite: bool) -> None:
    """Turn tokens back into a video that any player shows."""
    need_trainer("decode")
    require_free(output, overwrite)
    from stoker.train.tasks.video.coding import decode_tokens

    trained = _video_tokenizer(model, checkpoint)
    count, foreign = decode_tokens(trained.model, trained.config, tokens, output)
    if foreign:
        warn("other weights made these tokens, so the video may be noise. Check MODEL and --checkpoint.")
    print(f"Wrote {count:,} frames to {output}", file=sys.stderr)
