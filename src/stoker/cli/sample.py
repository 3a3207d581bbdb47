from typing import Annotated

import typer

from stoker.cli.shared import ModelSource, WhichCheckpoint, need_trainer
from stoker.common.safetext import printable


def sample(
    model: ModelSource,
    prompt: Annotated[str, typer.Option(help="The text to continue.", show_default=False)] = "\n",
    tokens: Annotated[int, typer.Option(min=1, help="How many tokens to add, at most.")] = 300,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Choose among this many likeliest tokens. 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Choose among the likeliest that sum to this.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")] = 0,
    checkpoint: WhichCheckpoint = "latest",
) -> None:
    """Write text with a model."""
    need_trainer("sample")
    from stoker.train.sampling import Sampler, sample_text
    from stoker.train.trained import load_trained

    trained = load_trained(model, checkpoint)
    print(
        printable(
            sample_text(trained.model, trained.tokenizer, prompt, tokens, Sampler(temperature, top_k, top_p, seed))
        )
    )
