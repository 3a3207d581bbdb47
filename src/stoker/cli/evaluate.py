from stoker.cli.shared import AsJson, ModelSource, Overrides, WhichCheckpoint, need_trainer
from stoker.common.safetext import strict_json


def evaluate(
    model: ModelSource, overrides: Overrides = None, checkpoint: WhichCheckpoint = "latest", as_json: AsJson = False
) -> None:
    """Loss, perplexity and bits per byte: on the run's held-out text, or on all of data.path=FILE."""
    need_trainer("eval")
    from stoker.train.evaluation import evaluate_trained
    from stoker.train.trained import load_trained

    trained = load_trained(model, checkpoint)
    readings = evaluate_trained(trained, overrides or [])
    if as_json:
        print(strict_json({"step": trained.step} | readings))
        return
    for key, value in readings.items():
        print(f"{key:<20}{value:,}" if isinstance(value, int) else f"{key:<20}{value:.4f}")
