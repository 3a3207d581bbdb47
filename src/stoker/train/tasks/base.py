"""The seam between the training loop and what it trains."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.train.config import schema
from stoker.train.config.schema import Config
from stoker.train.data.batches import Batches, Examples, HeldOut, ShuffledBatches
from stoker.train.data.tokenizer import Tokenizer, tokenizer_from_spec
from stoker.train.huggingface.origin import Origin
from stoker.train.models import lora
from stoker.train.models.compute import Compute
from stoker.train.models.weights import Initializer, abstract_model, drawn, named
from stoker.train.optimizers import chain

Scores = dict[str, jax.Array]


@dataclass(frozen=True)
class Data:
    """Examples are anything with a length that an array of indices can index, such as a NumPy array."""

    train: Examples
    held_out: HeldOut | None = None
    fingerprint: str = ""  # a run does not resume if this has changed
    summary: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the record
    remarks: tuple[str, ...] = ()
    tokenizer_spec: str | None = None  # which checkpoints carry along
    origin: Origin | None = None  # likewise
    notes: tuple[tuple[str, str], ...] = ()  # remarks with a kind, for the doctor

    def fingerprint_at(self, step: int) -> str:
        return self.fingerprint

    def readings_after(self, step: int) -> dict[str, float]:
        return {}

    def batches(self, config: Config) -> Batches:
        return ShuffledBatches(self.train, config.batch, config.seed)


class Source(NamedTuple):
    """The run that this one resumes, or the model that it starts from."""

    config: Config
    tokenizer_spec: str | None
    where: str
    origin: Origin | None = None

    def tokenizer(self) -> Tokenizer:
        return tokenizer_from_spec(self.tokenizer_spec, self.where, self.origin)

    def require_task(self, task: str) -> None:
        if self.config.task != task:
            raise UserError(f"{self.where} is a model for task={self.config.task}, and this needs one for task={task}.")

    def require_named(self, named_code: Mapping[str, Any]) -> None:
        """A file must not choose the code that is imported."""
        unnamed = [f"{key}={name}" for key, name in self.config.own_code.items() if key not in named_code]
        if unnamed:
            what = unnamed[0].partition("=")[0].removeprefix("model.")
            raise UserError(f"{self.where} needs the code of its {what}. If you trust that, add {' '.join(unnamed)}")


class ScoredExample(NamedTuple):
    loss: float
    row: int  # of its batch
    text: str | None = None
    files: tuple[str, ...] = ()
    place: int | None = None  # its index in `Data.train`


@dataclass(frozen=True)
class _Places:
    """Stands for so many examples, and gives each one's index."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: NDArray[np.int64], /) -> NDArray[np.int64]:
        return indices


class Task(ABC):
    """Methods that take a model run under `jax.jit`, except `preview` and `measure`."""

    axes: ClassVar[tuple[str, ...]] = ("data", "fsdp")  # of the mesh, that its model can use
    Options: ClassVar[type[schema.Options]] = schema.Options
    data: Data  # once it is open

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def create(self, make: Initializer) -> Any:
        """The model, as a tree. `make(shape, mean, std)` gives each of its weights."""

    @abstractmethod
    def load_data(self) -> Data: ...

    @abstractmethod
    def loss(self, model: Any, batch: jax.Array, compute: Compute, key: jax.Array) -> tuple[jax.Array, Scores]:
        """The mean that is minimised, and other means over the batch. Each is recorded as `train/NAME`."""

    def readings(self, scores: Scores) -> Scores:
        """From the scores of a whole step to the numbers that are recorded."""
        return scores

    def after_update(self, model: Any, scores: Scores, key: jax.Array) -> Any:
        return model

    def score(self, model: Any, batch: jax.Array, compute: Compute) -> Scores:
        """For evaluation: arrays with a row for each example."""

        def of_one(example: jax.Array) -> Scores:
            loss, scores = self.loss(model, example[None], compute, jax.random.key(0))
            return {"loss": loss} | scores

        return jax.vmap(of_one)(batch)

    def evaluation(self, sums: Mapping[str, NDArray[np.float64]], examples: Examples) -> dict[str, float]:
        """From the sums of `score` to what is recorded as `eval/NAME`. It must have `loss`."""
        return {name: float(total) / len(examples) for name, total in sums.items() if not total.ndim}

    def preview(self, model: Any) -> Mapping[str, Any]:
        """Text, numbers, or `stoker.Image` and the like, by name. The model is whole, on one device."""
        return self.measure(model)

    def measure(self, model: Any) -> dict[str, float]:
        """Readings that `score` cannot give, for a preview and for `stoker eval`. The model is whole, on one device."""
        return {}

    # A task of one's own needs none of the rest.

    uniform_layers = False  # each of `model.layers` adds as much as the one before
    work: Mapping[str, int] = {}  # of one example, by the unit in which its rate is recorded
    flops_an_example: int | None = None
    least_activations = 0  # floats of one example

    @classmethod
    def mesh_axes(cls, config: Config) -> tuple[str, ...]:
        return cls.axes

    @classmethod
    def option_owners(cls, config: Config) -> list[type]:
        """The classes that may declare `Options`."""
        return [cls]

    @property
    def has_preview(self) -> bool:
        return type(self).preview is not Task.preview or type(self).measure is not Task.measure

    def open(self, earlier: Source | None) -> dict[str, Any]:
        """Load the data. Gives the config's keys that only the data decides."""
        self.data = self.load_data()
        return {}

    def open_held_out(self, source: Source) -> HeldOut | None:
        """To evaluate a model that is trained already."""
        self.open(None)
        return self.data.held_out

    def held_out_size(self, examples: Examples) -> dict[str, int]:
        return {"examples": len(examples)}

    def sample_text(self, model: Any, source: Source, **sampler: Any) -> str:
        """From a model that is trained already. The config's `sample` section has the prompt and the length."""
        texts = []
        if self.has_preview:
            self.open(None)
            texts = [value for value in self.preview(model).values() if isinstance(value, str)]
        if not texts:
            raise UserError(f"task={self.config.task} has no text to sample: its `preview` gives none.")
        return "\n".join(texts)

    def score_text(self, model: Any, source: Source, text: str) -> NDArray[np.float32]:
        raise UserError(f"Only a language model scores text, and this is one for task={self.config.task}.")

    def scored_examples(self, model: Any, batch: NDArray[Any], config: Config, step: int) -> list[ScoredExample]:
        """For a replay. `batch` is that of `step` under `config`, and the model is whole."""
        score = jax.jit(lambda model, rows: self.score(model, rows, Compute()))
        places = ShuffledBatches(_Places(len(self.data.train)), config.batch, config.seed).rows(step, slice(None))
        if not np.array_equal(self.data.train[places], batch, equal_nan=batch.dtype.kind == "f"):
            places = np.full(len(batch), None)  # the task draws its batches in a way of its own
        found = []
        for row, place in enumerate(places.tolist()):
            one = batch[row : row + 1]
            sums = {name: np.asarray(each, np.float64).sum(0) for name, each in score(model, one).items()}
            found.append(ScoredExample(self.evaluation(sums, one)["loss"], row, place=place))
        return found

    def keys_from_source(self, source: Config) -> dict[str, Any]:
        """What a run takes over from the config of its `init_from`."""
        values = schema.flat_values(source)
        return {key: values[key] for key in (*schema.SHAPE_KEYS, "data.tokenizer")}

    def sized(self) -> Config:
        """The config with what the model's size depends on, without reading the data."""
        return self.config

    def example(self) -> jax.ShapeDtypeStruct:
        first = np.asarray(self.data.train[np.zeros(1, np.int64)])
        return jax.ShapeDtypeStruct(first.shape[1:], jax.dtypes.canonicalize_dtype(first.dtype))

    def with_kernels(self, compute: Compute, on_fallback: Callable[[str], None]) -> Compute:
        return compute

    def component(self, name: str) -> str | None:
        """Under which a weight is counted. None for an array that is no parameter."""
        return name.partition(".")[0] or "weights"

    def abstract(self) -> Any:
        """The model's shapes, with no memory behind them."""
        model = abstract_model(self.create)
        return lora.with_adapters(model, self.config.lora) if self.config.lora.rank else model

    def _trained_part(self, model: Any) -> Any:
        return lora.split(model)[0] if self.config.lora.rank else model

    def drawn(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        return drawn(self.create, self.config.seed)

    def at_any_depth(self, measure: Callable[[Any], Mapping[str, int]]) -> dict[str, int]:
        """Sizes of the model's shapes. Where layers are uniform, two shallow models tell them, however deep it is."""
        if not self.uniform_layers:
            return dict(measure(self.abstract()))
        one, two = (measure(type(self)(self.config.with_model(layers=layers)).abstract()) for layers in (1, 2))
        return {name: size + (self.config.model.layers - 1) * (two[name] - size) for name, size in one.items()}

    def optimizer_bytes(self) -> int:
        sizes = self.at_any_depth(lambda model: {"bytes": chain.state_bytes(self.config, self._trained_part(model))})
        return sizes["bytes"]

    def weight_bytes(self) -> dict[str, int]:
        """Of `all` weights, and of those that are `trained`."""

        def size(model: Any) -> int:
            return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))

        return self.at_any_depth(lambda model: {"all": size(model), "trained": size(self._trained_part(model))})

    def parameter_counts(self) -> dict[str, int]:
        def count(model: Any) -> dict[str, int]:
            counts: dict[str, int] = {}
            for name, leaf in named(model).items():
                part = self.component(name)
                if part is not None:
                    counts[part] = counts.get(part, 0) + math.prod(leaf.shape)
            return counts

        return self.at_any_depth(count)
