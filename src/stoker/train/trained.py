"""A trained model, loaded to sample, score or evaluate."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError, warn
from stoker.record.query import StoredRun
from stoker.train import hardware
from stoker.train.chat import Conversation
from stoker.train.checkpoints.saved_model import SavedModel, read_model
from stoker.train.config.loading import Overrides, changed, parse_overrides, typed_options
from stoker.train.config.schema import CODE_KEYS, Config, LoraConfig, MeshConfig, OptimConfig
from stoker.train.data.batches import HeldOutParts
from stoker.train.data.tokenizer import Tokenizer
from stoker.train.models.gpt import GPT, LanguageModel
from stoker.train.models.weights import filled, misfit, named, shapes_of
from stoker.train.parallel.placement import Placement
from stoker.train.step import Programs
from stoker.train.tasks.base import Source, Task
from stoker.train.tasks.registry import option_classes, task_for

KEYS_OF_LOADING = (*CODE_KEYS, "init_from")
_KEYS_OF_EVALUATION = (
    *CODE_KEYS,
    "data.path",
    "data.val_path",
    "data.val_fraction",
    "data.field",
    "data.sources",
    "eval.max_tokens",
    "precision",
    "batch",
    "micro_batch",
)


@dataclass(frozen=True)
class TrainedModel:
    model: Any = field(repr=False)  # the tree of weights, on the first device
    config: Config = field(repr=False)
    step: int | None  # None for a Hugging Face model
    _source: Source = field(repr=False)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer()

    def _task(self, changes: dict[str, Any]) -> Task:
        return task_for(changed(self.config, changes))

    def sample(
        self,
        prompt: str = "\n",
        tokens: int = 300,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The prompt, and up to so many tokens after it."""
        if not (temperature >= 0 and top_k >= 0 and 0 <= top_p <= 1 and seed >= 0):
            raise UserError("temperature, top_k and seed should be 0 or more, and top_p from 0 to 1.")
        task = self._task({"sample.prompt": prompt, "sample.tokens": tokens})
        return task.sample_text(self.model, self._source, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)

    def _language_model(self) -> LanguageModel:
        if not isinstance(self.model, LanguageModel):
            raise UserError(f"That takes a language model, and this is one for task={self.config.task}.")
        return self.model

    def chat(self, system: str | None = None, tokens: int = 1024, **sampler: Any) -> Conversation:
        """`temperature`, `top_k`, `top_p` and `seed` replace the model's own settings."""
        return Conversation(self._language_model(), self.tokenizer, system, tokens, sampler)

    def for_lm_eval(self, precision: str = "fp32") -> Any:
        """What `lm_eval.simple_evaluate` takes as its model."""
        from stoker.train.harness import HarnessModel

        return HarnessModel(self._language_model(), self.tokenizer, changed(self.config, {"precision": precision}))

    def benchmark(
        self,
        tasks: Sequence[str],
        *,
        limit: int | None = None,
        fewshot: int | None = None,
        chat: bool = False,
        include_path: str | None = None,
        precision: str = "fp32",
    ) -> dict[str, float]:
        """The scores on these tasks of lm-eval, as `eval/TASK/METRIC`."""
        from stoker.train.harness import Benchmarks

        model, config = self._language_model(), changed(self.config, {"precision": precision})
        benchmarks = Benchmarks([tasks] if isinstance(tasks, str) else tasks, include_path)
        return benchmarks.scores(model, self.tokenizer, config, limit, fewshot, chat)

    def score(self, text: str) -> NDArray[np.float32]:
        """The log-probability of each token after the first. A long text is cut into windows of the context."""
        return self._task({}).score_text(self.model, self._source, text)

    def evaluate(self, overrides: Overrides = ()) -> dict[str, float]:
        """On the data that the run held out. Data that is named here is used whole, unless a fraction is given too."""
        given = parse_overrides(overrides)
        for key in given:
            if key not in _KEYS_OF_EVALUATION and not key.startswith("options."):
                raise UserError(f"{key} has no bearing on an evaluation. These do: {', '.join(_KEYS_OF_EVALUATION)}")
        if given.keys() & {"data.path", "data.val_path", "data.sources"}:
            given = {"data.sources": None} | given
        if given.get("data.sources"):
            given = {"data.path": None, "data.val_path": None} | given
        elif "data.path" in given:
            given.setdefault("data.val_path", None if "data.val_fraction" in given else given["data.path"])
        task = self._task(given)
        _require_fit(task, named(self.model), self._source)
        config, examples = task.config, task.open_held_out(self._source)
        if examples is None:
            what = "text" if config.task == "language" else "held-out data"
            raise UserError(f"There is no {what} to evaluate on. Name some with data.path=FILE.")
        at_once = min(config.sequences_at_once, len(examples))
        alone = config.model_copy(update={"mesh": MeshConfig(data=1), "batch": at_once, "micro_batch": None})
        compute = task.with_kernels(hardware.compute_for(config), warn)
        programs = Programs(Placement(alone, jax.local_devices(), task), compute)
        parts = list(examples.parts.values()) if isinstance(examples, HeldOutParts) else [examples]
        each = [task.held_out_size(part) for part in parts]
        sizes = {f"eval/{unit}": sum(own[unit] for own in each) for unit in each[0]}
        model = filled(task.abstract(), named(self.model))  # under the options that were given
        return programs.evaluate(model, examples) | task.measure(model) | sizes


def _require_fit(task: Task, weights: Any, source: Source) -> None:
    problem = misfit(shapes_of(named(task.abstract())), shapes_of(weights))
    if problem:
        raise UserError(f"{source.where} does not fit this model: {problem}.")


def _task_of(saved: SavedModel, code: dict[str, Any]) -> Task:
    """`code` has the user's word for each MODULE:NAME that the model is made of."""
    source = saved.source
    source.require_named(code)
    if "task" in code and "task" not in source.config.own_code:
        source.require_task(code["task"])
    # What only training reads may name code too, or have options of its own. An adapter is merged in.
    of_training = {"optim": OptimConfig(), "lora": LoraConfig(), "mesh": MeshConfig(), "epochs": None}
    config = changed(source.config, code).model_copy(update=of_training)
    return task_for(typed_options(config, option_classes(config), drop_unknown=True))


def restored(saved: SavedModel, code: dict[str, Any]) -> TrainedModel:
    task = _task_of(saved, code)
    _require_fit(task, saved.weights, saved.source)
    weights = {name: jax.device_put(np.asarray(array, np.float32, order="C")) for name, array in saved.weights.items()}
    return TrainedModel(filled(task.abstract(), weights), task.config, saved.step, saved.source)


def _read(name: str, checkpoint: str, overrides: Overrides) -> tuple[SavedModel, dict[str, Any]]:
    code = parse_overrides(overrides)
    for key in code:
        if key not in KEYS_OF_LOADING:
            raise UserError(f"{key} has no bearing on loading a model. These do: {', '.join(KEYS_OF_LOADING)}")
    base_at = code.pop("init_from", None)
    saved = read_model(name, checkpoint, base_at)
    if base_at and not saved.base:
        raise UserError(f"init_from says where an adapter's base is now, and {name} holds no adapter.")
    return saved, code


def read_for_export(name: str, checkpoint: str, overrides: Overrides) -> SavedModel:
    """A task of one's own may have trained the built-in model."""
    saved, code = _read(name, checkpoint, overrides)
    config = saved.source.config
    own_code = [f"{key}={name}" for key, name in config.own_code.items() if key != "task"]
    if config.model.is_reversible:
        own_code.append(f"model.architecture={config.model.architecture}")
    if own_code:
        raise UserError(f"No Hugging Face format can hold this model, which has {' and '.join(own_code)}.")
    if type(_task_of(saved, code).abstract()) is not GPT:
        saved.source.require_task("language")
    return saved


def load_model(
    source: str | os.PathLike[str] | StoredRun, checkpoint: str | int = "latest", code: Overrides = ()
) -> TrainedModel:
    """From a run or its id, a checkpoint's folder, a run's folder in a bucket, or a Hugging Face folder or OWNER/NAME.

    `checkpoint` is `latest`, `best` or a step. A checkpoint never makes Stoker import code, so name a task, model or
    block of your own again in `code`, as in `{"model.block": MyBlock}`. There `init_from` says where the base of a
    LoRA run is, if it has moved.
    """
    name = os.fspath(source.folder.path if isinstance(source, StoredRun) else source)
    return restored(*_read(name, str(checkpoint), code))
