import click

from stoker.cli.shared import config_argument, json_option, need_trainer, overrides_argument
from stoker.common.safetext import strict_json


@click.command()
@config_argument
@overrides_argument
@json_option
def params(source: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Count a model's parameters and its optimizer's state without allocating them. The output is always JSON."""
    need_trainer("params")
    from stoker.train.config_loading import load_config

    config = load_config(source, overrides)

    from stoker.train.data.tokenizer import vocab_size
    from stoker.train.models.size import parameter_counts
    from stoker.train.optim import state_bytes

    model = config.model.model_copy(update={"vocab": config.model.vocab or vocab_size(config.data)})
    counts, optimizer = (
        parameter_counts(model),
        {"name": config.optim.name, "state_bytes": state_bytes(config.optim, model)},
    )
    print(strict_json({"total": sum(counts.values()), "components": counts, "optimizer": optimizer}))
