"""`Trainer(..., callbacks=[StokerCallback()])`."""

from typing import Any

from transformers import TrainerCallback

import stoker


def _key(name: str) -> str:
    """As the trainer's wandb callback names them, so that curves compare."""
    split, _, rest = name.partition("_")
    return f"{split}/{rest}" if split in ("eval", "test") else f"train/{name}"


class StokerCallback(TrainerCallback):  # type: ignore[misc]
    """Takes the arguments of `stoker.init`. Every rank joins the run for its console; the first logs the readings."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: stoker.Run | None = None

    def _begin(self, args: Any, state: Any, model: Any) -> stoker.Run:
        if self._run is None or self._run.finished:
            name = args.run_name if args.run_name != args.output_dir else None
            self._run = stoker.init(**{"name": name} | self._options)
            if state.is_world_process_zero:
                self._run.config.update(args.to_dict() | {"model": getattr(model, "config", None)})
        return self._run

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        self._begin(args, state, model)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, model: Any = None, **others: Any) -> None:
        run = self._begin(args, state, model)
        if state.is_world_process_zero and logs:
            closing = {name: value for name, value in logs.items() if "train_runtime" in logs and name != "epoch"}
            if closing:  # `train_loss` here is the whole run's mean, not a reading
                run.summary.update(closing)
            else:
                run.log({_key(name): value for name, value in logs.items()}, step=state.global_step)
