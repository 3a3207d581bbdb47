import click

from stoker.cli.shared import checkpoint_option, json_option, model_argument, need_trainer, overrides_argument
from stoker.common.safetext import strict_json


@click.command()
@model_argument
@overrides_argument
@checkpoint_option
@json_option
def evaluate(model: str, overrides: tuple[str, ...], checkpoint: str, as_json: bool) -> None:
    """A model's scores: on the run's held-out data, or on all of data.path=FILE.

    MODEL is a run's id, a checkpoint's folder, or a Hugging Face folder or OWNER/NAME.
    """
    need_trainer("eval")
    from stoker.train.config_loading import parse_overrides
    from stoker.train.evaluation import evaluate_trained
    from stoker.train.trained import load_trained

    trained = load_trained(model, checkpoint, task=parse_overrides(overrides).get("task"))
    readings = evaluate_trained(trained, overrides)
    if as_json:
        print(strict_json({"step": trained.step} | readings))
        return
    for key, value in readings.items():
        print(f"{key:<26}{value:,}" if isinstance(value, int) else f"{key:<26}{value:.4f}")
