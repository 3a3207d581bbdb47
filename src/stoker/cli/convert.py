import sys
from pathlib import Path

import click

from stoker.cli.shared import checkpoint_option, model_argument, need_trainer
from stoker.common.errors import UserError


@click.command()
@model_argument
@click.argument("output", metavar="FOLDER", type=Path)
@checkpoint_option
def convert(model: str, output: Path, checkpoint: str) -> None:
    """Turn a run or checkpoint into a Hugging Face folder, or a Hugging Face GPT-2 or Llama into a checkpoint.

    MODEL is a run's id, a checkpoint's folder, or a Hugging Face folder or OWNER/NAME.
    """
    need_trainer("convert")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Name a new one.")
    from stoker.train.huggingface import write_folder
    from stoker.train.trained import load_trained

    trained = load_trained(model, checkpoint, task="language")
    if trained.step is None:
        trained.save_as_checkpoint(output.resolve())
    else:
        write_folder(output, trained.model, trained.tokenizer)
    print(
        f"Wrote a {'Stoker checkpoint' if trained.step is None else 'Hugging Face model'} to {output}", file=sys.stderr
    )
