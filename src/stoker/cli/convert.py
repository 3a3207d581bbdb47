import sys
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.shared import ModelSource, WhichCheckpoint, need_trainer
from stoker.common.errors import UserError


def convert(
    model: ModelSource,
    output: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    checkpoint: WhichCheckpoint = "latest",
) -> None:
    """Turn a run or checkpoint into a Hugging Face folder, or a Hugging Face GPT-2 into a checkpoint."""
    need_trainer("convert")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Name a new one.")
    from stoker.train.huggingface import write_folder
    from stoker.train.trained import load_trained

    trained = load_trained(model, checkpoint)
    if trained.step is None:
        trained.save_as_checkpoint(output.resolve())
    else:
        write_folder(output, trained.model, trained.tokenizer)
    print(
        f"Wrote a {'Stoker checkpoint' if trained.step is None else 'Hugging Face model'} to {output}", file=sys.stderr
    )
