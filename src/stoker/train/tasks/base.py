"""The seam between the training loop and what it trains."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stoker.train.config import Config
from stoker.train.data.batches import Batches, Examples, ShuffledBatches
from stoker.train.models.compute import Compute
from stoker.train.models.layers import Initializer, drawn
from stoker.train.named_arrays import named

Scores = dict[str, jax.Array]


@dataclass(frozen=True)
class Data:
    """Examples are anything with a length that an array of indices can index, such as a NumPy array."""

    train: Examples
    held_out: Examples | None = None
    fingerprint: str = ""  # a run does not resume if this has changed
    summary: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # for the record
    remarks: tuple[str, ...] = ()
    tokenizer_spec: str | None = None  # which checkpoints carry along

    def batches(self, config: Config) -> Batches:
        return ShuffledBatches(self.train, config.batch, config.seed)


class Earlier(NamedTuple):
    """The run that this one resumes, or the model that it starts from."""

    config: Config
    tokenizer_spec: str | None
    where: str


class Task(ABC):
    """Methods that take a model run under `jax.jit`, except `preview`."""

    axes: ClassVar[tuple[str, ...]] = ("data", "fsdp")  # of the mesh, that its model can use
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
        """Text, or `stoker.Image` and the like, by name. The model is whole, on one device."""
        return {}

    # A task of one's own needs none of the rest.

    uniform_layers: ClassVar[bool] = False  # each of `model.layers` adds as much as the one before
    work: Mapping[str, int] = {}  # of one example, by the unit in which its rate is recorded
    flops_an_example: int | None = None
    least_activations = 0  # floats of one example

    @property
    def has_preview(self) -> bool:
        return type(self).preview is not Task.preview

    def open(self, earlier: Earlier | None) -> dict[str, Any]:
        """Load the data. Gives the config's keys that only the data decides."""
        self.data = self.load_data()
        return {}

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
        return name.partition(".")[0]

    def abstract(self) -> Any:
        """The model's shapes, with no memory behind them."""
        return self.create(lambda shape, mean, std: jax.ShapeDtypeStruct(shape, jnp.float32))

    def drawn(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        return drawn(self.create, self.config.seed)

    def at_any_depth(self, measure: Callable[[Any], Mapping[str, int]]) -> dict[str, int]:
        """Sizes of the model's shapes. Where layers are uniform, two shallow models tell them, however deep it is."""
        if not self.uniform_layers:
            return dict(measure(self.abstract()))
        model = self.config.model
        one, two = (
            measure(
                type(self)(self.config.model_copy(update={"model": model.model_copy(update={"layers": n})})).abstract()
            )
            for n in (1, 2)
        )
        return {name: size + (model.layers - 1) * (two[name] - size) for name, size in one.items()}

    def parameter_counts(self) -> dict[str, int]:
        def count(model: Any) -> dict[str, int]:
            counts: dict[str, int] = {}
            for name, leaf in named(model).items():
                if part := self.component(name):
                    counts[part] = counts.get(part, 0) + math.prod(leaf.shape)
            return counts

        return self.at_any_depth(count)
