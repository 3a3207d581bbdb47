"""Every config key of a training run, with its type and default. `docs/reference/configuration.md` explains them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stoker.common.errors import UserError

OPTIMIZERS = ("adamw", "shampoo", "soap", "muon")
MAX_SOURCES = 256
DATA_VERSION = 2  # of the rules by which files are chosen, read and split. A run keeps those that it began with
MODEL_VERSION = 2  # of the video tokenizer's arithmetic. A model keeps that with which it was trained
CODE_KEYS = ("task", "model.architecture", "model.block")  # which may name the classes that a model is made of


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else _as_list(value)


def _a_bucket(url: str) -> str:
    if not re.fullmatch(r"(gs|s3)://[\w.-]+(/[^*?#\[\]\x00-\x1f]*)?", url):
        raise ValueError("should be gs://BUCKET/FOLDER or s3://BUCKET/FOLDER")
    return url.rstrip("/")


def _built_in_or_own(*names: str) -> Callable[[str], str]:
    def check(name: str) -> str:
        if name not in names and ":" not in name:
            raise ValueError(f"should be {', '.join(map(repr, names))} or MODULE:NAME")
        return name

    return check


_Int = Annotated[int, BeforeValidator(_not_a_boolean), Field(lt=2**31)]
_Float = Annotated[float, BeforeValidator(_not_a_boolean), Field(allow_inf_nan=False)]
Count = Annotated[_Int, Field(ge=1)]
CountOrZero = Annotated[_Int, Field(ge=0)]
Amount = Annotated[_Float, Field(ge=0)]
Fraction = Annotated[_Float, Field(ge=0, le=1)]
BelowOne = Annotated[_Float, Field(ge=0, lt=1)]
Positive = Annotated[_Float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1, max_length=1000)]
Side = Annotated[_Int, Field(ge=8, le=4096)]
Paths = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)]
Words = Annotated[tuple[str, ...], BeforeValidator(_comma_separated)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those that are not at their defaults."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class Options(BaseModel):
    """The keys under `options`. A user's block, model or task declares its own in a subclass, as typed fields."""

    model_config = ConfigDict(frozen=True, extra="allow")  # a config is read before the code that types them is

    def __hash__(self) -> int:
        """A model carries its options into `jax.jit`, and one may be a list."""
        return hash(repr(self))

    @field_validator("*", mode="before")
    @classmethod
    def _list_from_text(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, str) and (get_origin(kind) or kind) in (list, tuple):
            return _comma_separated(value.removeprefix("[").removesuffix("]"))
        return value


NO_OPTIONS = Options()


def _by_step(value: Any) -> Any:
    return value if isinstance(value, Mapping) else {0: value}


class SourceConfig(Section):
    """One part of a mixture. What it leaves out is as under `data`."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]
    path: Annotated[Paths, Field(min_length=1)]
    weight: Annotated[dict[CountOrZero, Amount], BeforeValidator(_by_step)] = {0: 1.0}  # from each step on
    field: Name | None = None
    val_path: Paths = ()
    val_fraction: BelowOne | None = None

    def weight_at(self, step: int) -> float:
        begun = [first for first in self.weight if first <= step]
        return self.weight[max(begun)] if begun else 0.0

    def __hash__(self) -> int:
        return hash(repr(self))


class DataConfig(Section):
    path: Paths = ()
    val_path: Paths = ()
    val_fraction: BelowOne = 0.1
    field: Name | None = "text"
    sources: Annotated[tuple[SourceConfig, ...], BeforeValidator(_as_list), Field(max_length=MAX_SOURCES)] = ()
    pack: bool = True
    version: Annotated[_Int, Field(ge=1, le=DATA_VERSION)] = DATA_VERSION
    tokenizer: Name = "bytes"
    bpe_vocab: Annotated[_Int, Field(ge=258)] = 4096
    height: Side = 64
    width: Side = 64
    fps: Annotated[_Float, Field(ge=0.01, le=1000)] | None = None
    augment: bool = False

    @model_validator(mode="after")
    def _sources_make_a_mixture(self) -> Self:
        if not self.sources:
            return self
        if self.path or self.val_path:
            raise ValueError("data.sources takes the place of data.path and data.val_path. Give each source its own")
        names = [source.name for source in self.sources]
        if len(set(names)) < len(names):
            raise ValueError(f"data.sources has two named '{max(names, key=names.count)}'")
        for step in self.first_steps:
            if not any(source.weight_at(step) for source in self.sources):
                raise ValueError(f"data.sources: all weights are 0 at step {step}")
        return self

    @property
    def first_steps(self) -> list[int]:
        """Of the stretches in which no weight changes."""
        return sorted({1, *(max(1, step) for source in self.sources for step in source.weight)})

    @property
    def parts(self) -> dict[str, "DataConfig"]:
        """Each source of a mixture by its name, as if it were all the data. Other data is one part with no name."""
        parts = {}
        for source in self.sources:
            own = {key: value for key, value in source if key not in ("name", "weight") and value is not None}
            parts[source.name] = self.model_copy(update=own | {"sources": ()})
        return parts or {"": self}


class LoraConfig(Section):
    rank: CountOrZero = 0
    alpha: Positive = 32.0
    targets: Annotated[Words, Field(min_length=1)] = ("all",)
    frozen: Literal["auto", "bf16", "fp32"] = "auto"


class ModelConfig(Section):
    layers: Count = 4
    heads: Count = 4
    width: Count = 128
    context: Count = 64
    max_context: Count | None = None
    vocab: Count | None = None
    dropout: BelowOne = 0.0
    attention: Literal["auto", "plain"] = "auto"
    float32_attention: bool = False
    scale_by_inverse_layer: bool = False
    z_loss: Amount = 0.0
    recompute: bool = False
    architecture: Annotated[Name, AfterValidator(_built_in_or_own("gpt", "reversible", "olmax"))] = "gpt"
    block: Annotated[Name, AfterValidator(_built_in_or_own("gpt2", "llama"))] = "gpt2"
    mlp_width: Count | None = None
    tie_embeddings: bool = True
    init_std: Positive = 0.02
    kv_heads: Count | None = None
    head_width: Count | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    window: Count | None = None
    token_shift: bool = False
    embedding_norm: bool = False
    norm_eps: Positive = 1e-5
    rope_theta: Annotated[_Float, Field(gt=1)] = 10_000.0
    rope_factor: Annotated[_Float, Field(ge=1)] = 1.0
    rope_context: Count = 8192
    version: Annotated[_Int, Field(ge=1, le=MODEL_VERSION)] = MODEL_VERSION
    patch: Annotated[_Int, Field(ge=1, le=64)] = 4
    quantizer: Literal["vq", "fsq"] = "vq"
    codes: Annotated[_Int, Field(ge=2)] = 1024
    code_width: Annotated[_Int, Field(ge=2)] = 32
    commitment: Amount = 0.25
    revive_after: CountOrZero = 0
    fsq_levels: Annotated[tuple[Annotated[_Int, Field(ge=2)], ...], BeforeValidator(_comma_separated)] = (8, 5, 5, 5)

    def _require_whole_heads(self) -> None:
        if self.width % self.heads and not self.head_width:
            raise UserError(f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).")

    def require_gpt2_heads(self) -> None:
        idle = self.changed(LLAMA_ONLY)
        if idle:
            raise UserError(f"model.{idle[0]} needs model.block=llama.")
        self._require_whole_heads()

    def require_llama_heads(self) -> None:
        self._require_whole_heads()
        if self.heads % self.key_heads:
            raise UserError(f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads}).")
        if self.head_size % 2:
            raise UserError(f"Rotary positions turn pairs, so a head's width ({self.head_size}) must be even.")

    def require_a_quantizer(self) -> None:
        idle = self.changed(VQ_ONLY if self.quantizer == "fsq" else ["fsq_levels"])
        if idle:
            raise UserError(f"model.{idle[0]} has no effect on model.quantizer={self.quantizer}.")
        if len(self.fsq_levels) < 3 or math.prod(self.fsq_levels) > 1 << 20:
            raise UserError("model.fsq_levels should be three or more numbers whose product is at most 1,048,576.")

    @property
    def own_block(self) -> bool:
        return ":" in self.block

    @property
    def built_in(self) -> bool:
        return self.architecture == "gpt" and not self.own_block

    @property
    def code_count(self) -> int:
        return math.prod(self.fsq_levels) if self.quantizer == "fsq" else self.codes

    @property
    def is_reversible(self) -> bool:
        return self.architecture in ("reversible", "olmax")

    @property
    def full_context(self) -> int:
        """The longest text that the model takes, which may be more than it trains on at once."""
        return max(self.context, self.max_context or 0)

    def sees_a_window(self, length: int) -> bool:
        return self.window is not None and self.window < length

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def mlp_size(self) -> int:
        """SwiGLU has three matrices where GPT-2's MLP has two, so it is two thirds as wide."""
        return self.mlp_width or (4 * self.width if self.block == "gpt2" else max(8, self.width // 3 * 8))


BEYOND_LLAMA = ("token_shift", "embedding_norm")  # which no Hugging Face format has
LLAMA_ONLY = (
    "kv_heads",
    "head_width",
    "qk_norm",
    "qkv_bias",
    "window",
    "norm_eps",
    "rope_theta",
    "rope_factor",
    "rope_context",
    *BEYOND_LLAMA,
)
# What decides a model's weights and their meaning, apart from its context and the user's own options.
SHAPE_KEYS = tuple(
    f"model.{name}"
    for name in (
        *("architecture", "block", "layers", "heads", "width", "vocab", "mlp_width"),
        *("scale_by_inverse_layer", "tie_embeddings", *LLAMA_ONLY),
        *("version", "patch", "quantizer", "codes", "code_width", "fsq_levels"),
    )
)
VQ_ONLY = ("codes", "code_width", "commitment")
VIDEO_TASKS = ("video", "actions", "dynamics")
_READ_BY_SOME_TASKS: dict[tuple[str, ...], dict[str, tuple[str, ...]]] = {
    ("video", "actions"): {"model": ("revive_after", *VQ_ONLY)},
    ("video",): {"model": ("version", "quantizer", "fsq_levels"), "data": ("augment",)},
    VIDEO_TASKS: {"model": ("patch",), "data": ("height", "width", "fps")},
    ("language", "dynamics"): {"model": ("vocab",)},
    ("language",): {
        "model": (
            *("architecture", "block", "max_context", "dropout", "attention", "float32_attention"),
            *("scale_by_inverse_layer", "z_loss", "tie_embeddings", "init_std"),
        ),
        "data": ("tokenizer", "bpe_vocab", "field", "sources", "pack"),
        "lora": ("rank",),
        "eval": ("tasks",),
    },
}
_NOT_READ_BY_OLMAX = (
    *("block", "heads", "mlp_width", "dropout", "attention", "float32_attention"),
    *("scale_by_inverse_layer", "recompute", *LLAMA_ONLY),
)
# Where an optimizer's defaults differ from those below, and the keys that only some optimizers read.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "shampoo": {"lr": 1.8e-3, "beta1": 0.8, "beta2": 0.95},
    "soap": {"lr": 1.6e-3, "beta1": 0.8, "beta2": 0.95},
    "muon": {"lr": 2.5e-3},
}
READ_BY = {
    **dict.fromkeys(("beta1", "beta2", "eps", "weight_decay"), OPTIMIZERS),
    **dict.fromkeys(("block_size", "refresh_every"), ("shampoo", "soap")),
    **dict.fromkeys(("method", "root", "ridge"), ("shampoo",)),
}


class OptimConfig(Section):
    name: Annotated[Name, AfterValidator(_built_in_or_own(*OPTIMIZERS))] = "adamw"
    lr: Amount = 1e-3
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.99
    eps: Positive = 1e-8
    weight_decay: Amount = 0.1
    clip: Amount = 1.0
    schedule: Literal["cosine", "linear", "exponential", "wsd", "constant"] = "cosine"
    warmup: CountOrZero | None = None
    final_fraction: Fraction = 0.1
    decay_fraction: Fraction = 0.2
    max_skipped: Count = 10
    adaptive_clip: Amount = 0.0
    block_size: Annotated[_Int, Field(ge=2)] = 512
    refresh_every: Count = 10
    method: Literal["eigh", "newton"] = "eigh"
    root: Annotated[_Int, Field(ge=1, le=16)] = 2
    ridge: Annotated[_Float, Field(ge=1e-12, le=1)] = 1e-5

    @property
    def own(self) -> bool:
        return ":" in self.name

    @model_validator(mode="before")
    @classmethod
    def _with_the_optimizers_defaults(cls, values: Any) -> Any:
        return OPTIMIZER_DEFAULTS.get(str(values.get("name")), {}) | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _exponential_has_a_floor(self) -> Self:
        if self.schedule == "exponential" and self.final_fraction == 0:
            raise ValueError("an exponential schedule never reaches 0, so optim.final_fraction must be above 0")
        return self


class MeshConfig(Section):
    data: Count | None = None
    fsdp: Count = 1
    tensor: Count = 1
    cube: Count = 1
    pipeline: Count = 1

    @property
    def replica_size(self) -> int:
        """The devices that together hold one copy of the model."""
        return self.fsdp * self.tensor * self.cube**3 * self.pipeline

    @property
    def size(self) -> int:
        return (self.data or 1) * self.replica_size

    @property
    def batch_ways(self) -> int:
        """Into how many shares a batch is cut."""
        return (self.data or 1) * self.fsdp * self.cube**2

    def __str__(self) -> str:
        return " ".join(f"mesh.{axis}={size}" for axis, size in self if size and size > 1) or "mesh.data=1"


class LogConfig(Section):
    every: Count = 1
    peak_tflops: Positive | None = None
    hooks: Words = ()
    profile: CountOrZero = 0


class EvalConfig(Section):
    every: CountOrZero = 500
    max_tokens: Count = 131_072
    tasks: Words = ()
    limit: Count | None = None
    include_path: Name | None = None


class CheckpointConfig(Section):
    every: CountOrZero = 500
    keep: Count = 3
    keep_best: bool = True
    mirror: Annotated[Name, AfterValidator(_a_bucket)] | None = None


class RecoveryConfig(Section):
    skip_spikes: bool = False
    rollbacks: CountOrZero = 0


class SampleConfig(Section):
    every: CountOrZero = 0
    tokens: CountOrZero = 300
    prompt: str = "\n"


class RunConfig(Section):
    project: Name = "default"
    group: Name | None = None
    name: Name | None = None
    id: Name | None = None
    tags: Words = ()


class DebugConfig(Section):
    check_leaks: bool = False


class Config(Section):
    task: Name = "language"
    steps: Count = 2000
    epochs: Positive | None = None
    batch: Count = 12
    micro_batch: Count | None = None
    seed: CountOrZero = 0
    precision: Literal["fp32", "bf16", "auto"] = "auto"
    deterministic: bool = False
    cpu_kernels: bool = True
    init_from: Name | None = None
    fork_from: Name | None = None
    overfit: bool = False
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    optim: OptimConfig = OptimConfig()
    mesh: MeshConfig = MeshConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    sample: SampleConfig = SampleConfig()
    run: RunConfig = RunConfig()
    debug: DebugConfig = DebugConfig()
    options: Options = NO_OPTIONS

    @model_validator(mode="after")
    def _micro_batch_divides_batch(self) -> Self:
        if self.batch % self.sequences_at_once:
            raise ValueError(f"batch ({self.batch}) must be a multiple of micro_batch ({self.micro_batch})")
        return self

    @model_validator(mode="after")
    def _epochs_are_of_one_source(self) -> Self:
        if self.epochs and self.data.sources:
            raise ValueError("each of data.sources has epochs of its own, so give steps= in place of epochs")
        return self

    @model_validator(mode="after")
    def _keys_suit_the_task(self) -> Self:
        """A user's own code reads the keys that it likes. The built-in layers that it uses check theirs."""
        if self.task not in ("language", *VIDEO_TASKS):
            return self
        for readers, keys in _READ_BY_SOME_TASKS.items():
            idle = [f"{part}.{name}" for part, names in keys.items() for name in getattr(self, part).changed(names)]
            if idle and self.task not in readers:
                raise ValueError(f"{idle[0]} has no effect on task={self.task}. It is for task={' or '.join(readers)}")
        if self.model.architecture == "olmax":
            idle = self.model.changed(_NOT_READ_BY_OLMAX)
            if idle:
                raise ValueError(f"model.{idle[0]} has no effect on model.architecture=olmax")
        elif self.model.built_in and self.model.block == "llama":
            self.model.require_llama_heads()
        elif self.model.built_in:
            self.model.require_gpt2_heads()
        self.model.require_a_quantizer()
        return self

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    @property
    def own_code(self) -> dict[str, str]:
        """By its key, each MODULE:NAME that the model is made of."""
        names = (self.task, self.model.architecture, self.model.block)
        return {key: name for key, name in zip(CODE_KEYS, names, strict=True) if ":" in name}

    @property
    def imports_code(self) -> bool:
        return bool(self.own_code or self.log.hooks or self.optim.own or self.eval.include_path)

    @property
    def sequences_at_once(self) -> int:
        return min(self.micro_batch or self.batch, self.batch)

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.model.context


def flat_values(section: Section, prefix: str = "") -> dict[str, Any]:
    """Each dotted key with its value."""
    flat: dict[str, Any] = {}
    for name, value in section:
        if isinstance(value, Section):
            flat |= flat_values(value, f"{prefix}{name}.")
        elif isinstance(value, Options):
            flat |= {f"{name}.{option}": given for option, given in value.model_dump(mode="json").items()}
        elif name == "sources":
            flat[prefix + name] = [source.model_dump(mode="json", exclude_defaults=True) for source in value]
        else:
            flat[prefix + name] = value
    return flat


KEYS = tuple(flat_values(Config()))
