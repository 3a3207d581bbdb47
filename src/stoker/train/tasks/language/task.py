"""Predicting the next token of a text."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.train import hardware
from stoker.train.config.schema import Config
from stoker.train.data.batches import Examples, HeldOut, eval_windows
from stoker.train.data.packing import CHANNELS, INPUTS, POSITIONS, TARGETS, TOTAL, as_packed, targets_of
from stoker.train.data.tokenizer import Tokenizer, prompt_tokens, vocab_size
from stoker.train.models import size
from stoker.train.models.compute import Compute, Passed
from stoker.train.models.cross_entropy import CrossEntropy, TokenScores
from stoker.train.models.gpt import EXTRA_LOSS, GPT, LanguageModel, block_class, mixes_only_by_attention, model_class
from stoker.train.models.sampling import Decoder, Sampler, continuation, sample_text
from stoker.train.models.weights import Initializer, abstract_model
from stoker.train.tasks.base import ScoredExample, Scores, Source, Task
from stoker.train.tasks.language.chats import ChatDataset
from stoker.train.tasks.language.data import TextData, load_data, load_held_out

_RECORDED = {"loss", "accuracy", "grad_norm", "lr", "epoch", "answer_tokens"}


def _is_gpt(config: Config) -> bool:
    return issubclass(model_class(config.model), GPT)


def _features(model: LanguageModel, batch: jax.Array, compute: Compute, key: jax.Array | None = None) -> Passed:
    """Of windows of text, in which -1 is padding, or of packed rows."""
    if batch.ndim == 2:
        return model.features(jnp.maximum(batch[:, :-1], 0), compute, key)
    if isinstance(model, GPT) and mixes_only_by_attention(model):
        return model.features(batch[:, INPUTS], compute, key, batch[:, POSITIONS])
    return model.features(batch[:, INPUTS], compute, key)


def token_scores(model: LanguageModel, batch: jax.Array, compute: Compute) -> TokenScores:
    features, _ = _features(model, batch, compute)
    head = CrossEntropy.of(model.config, compute, sparse=batch.ndim == 3)
    return head.scores(features, model.table, targets_of(batch).ravel())


_token_scores_alone = jax.jit(partial(token_scores, compute=Compute()))


class LanguageTask(Task):
    axes = ("data", "fsdp", "tensor", "cube", "pipeline")
    data: TextData

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model = config.model
        # Nothing is known of the arithmetic of a user's model.
        self._plain_gpt = model.built_in and type(self).create is LanguageTask.create
        self.uniform_layers = ":" not in model.architecture and type(self).create is LanguageTask.create
        self.work = {"tokens": model.context}
        if self._plain_gpt and model.vocab and not config.lora.rank:
            self.flops_an_example = model.context * size.flops_per_token(model)
        kept = 2 * model.width + model.mlp_size if self._plain_gpt and not model.recompute else model.width
        self.least_activations = model.context * (1 if model.is_reversible else model.layers) * kept

    @classmethod
    def mesh_axes(cls, config: Config) -> tuple[str, ...]:
        return cls.axes if _is_gpt(config) and not config.model.is_reversible else Task.axes

    @classmethod
    def option_owners(cls, config: Config) -> list[type]:
        owners: list[type] = [cls, model_class(config.model)]
        if _is_gpt(config) or config.model.own_block:
            owners.append(block_class(config.model))
        return owners

    def create(self, make: Initializer) -> LanguageModel:
        return model_class(self.config.model)(make, self.config.model, self.config.options)

    def _packs(self) -> bool:
        shallow = type(self)(self.config.with_model(layers=1, vocab=self.config.model.vocab or 1))
        return self.config.data.pack and mixes_only_by_attention(abstract_model(shallow.create))

    @property
    def _has_chats(self) -> bool:
        return getattr(getattr(self, "data", None), "has_chats", False)

    def load_data(self, tokenizer: Tokenizer | None = None) -> TextData:
        return load_data(self.config, tokenizer, self._packs)

    def open(self, earlier: Source | None) -> dict[str, Any]:
        kept = None
        if earlier:  # a run keeps its own tokenizer, though that may have been retrained or updated since
            now, before = self.config.data, earlier.config.data
            if self.config.init_from or (now.tokenizer, now.bpe_vocab) == (before.tokenizer, before.bpe_vocab):
                kept = earlier.tokenizer()
        self.data = self.load_data(kept)
        return {"model.vocab": self._vocab(self.data.tokenizer.size)}

    def open_held_out(self, source: Source) -> HeldOut | None:
        self.data = load_held_out(self.config, source.tokenizer(), self._packs)
        return self.data.held_out

    def held_out_size(self, examples: Examples) -> dict[str, int]:
        return {"tokens": int(np.count_nonzero(targets_of(np.asarray(examples)) >= 0))}

    def keys_from_source(self, source: Config) -> dict[str, Any]:
        """The context may be shorter, or with rotary positions, longer. A block of one's own stays."""
        keys = super().keys_from_source(source)
        keys |= self.config.own_code
        model = self.config.with_model(block=keys["model.block"], architecture=keys["model.architecture"])
        folds = model.model.architecture == "olmax"  # its mixers' strides follow from the full context
        if folds or _is_gpt(model):
            context, full = self.config.model.context, source.model.full_context
            if folds or block_class(model.model).learned_positions:
                keys["model.context"] = min(context, full)
            keys["model.max_context"] = full if full > context else None
        return keys

    def _vocab(self, tokens: int) -> int:
        vocab = self.config.model.vocab or tokens
        if vocab < tokens:
            raise UserError(f"model.vocab ({vocab:,}) is smaller than the tokenizer's {tokens:,} tokens.")
        return vocab

    def sized(self) -> Config:
        return self.config.with_model(vocab=self.config.model.vocab or vocab_size(self.config.data))

    def example(self) -> jax.ShapeDtypeStruct:
        context = self.config.model.context
        return jax.ShapeDtypeStruct((CHANNELS, context) if self._has_chats else (context + 1,), jnp.int32)

    def with_kernels(self, compute: Compute, on_fallback: Callable[[str], None]) -> Compute:
        compute = hardware.with_native_kernels(compute, self.config, on_fallback)
        return hardware.with_fused_attention(compute, self.config.model, on_fallback, self._has_chats)

    def parameter_counts(self) -> dict[str, int]:
        if not self._plain_gpt:
            return super().parameter_counts()
        adapters = {"lora": self.weight_bytes()["trained"] // 4} if self.config.lora.rank else {}
        return size.parameter_counts(self.config.model) | adapters

    def loss(
        self, model: LanguageModel, batch: jax.Array, compute: Compute, key: jax.Array
    ) -> tuple[jax.Array, Scores]:
        features, extras = _features(model, batch, compute, key)
        if extras.keys() & _RECORDED:
            raise UserError(f"The model logs '{min(extras.keys() & _RECORDED)}', which Stoker does too. Rename it.")
        packed = batch.ndim == 3
        with jax.named_scope("loss"):
            head = CrossEntropy.of(model.config, compute, sparse=packed)
            loss, scores = head.mean(features, model.table, targets_of(batch).ravel())
        # The recorded loss is the cross-entropy alone, so that it compares between runs.
        means = {"loss": scores.nats.mean(), "accuracy": scores.right.mean()}
        if packed:  # from a mean over all places to one over the step's targets
            total = batch[0, TOTAL, 0].astype(jnp.float32)
            scale = self.config.tokens_per_step / total
            loss, means = loss * scale, {name: mean * scale for name, mean in means.items()} | {"answer_tokens": total}
        return loss + extras.get(EXTRA_LOSS, 0), means | extras

    def score(self, model: LanguageModel, batch: jax.Array, compute: Compute) -> Scores:
        scores, targets = token_scores(model, batch, compute), targets_of(batch)
        nats, right = (each.reshape(targets.shape).sum(1) for each in (scores.nats, scores.right))
        return {"nats": nats, "right": right, "tokens": (targets >= 0).sum(1)}

    def evaluation(self, sums: Mapping[str, NDArray[np.float64]], examples: Examples) -> dict[str, float]:
        targets, loss = targets_of(np.asarray(examples)), float(sums["nats"] / sums["tokens"])
        text_bytes = max(1, self.data.tokenizer.count_bytes(targets[targets >= 0]))
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": float(sums["nats"]) / math.log(2) / text_bytes,
            "accuracy": float(sums["right"] / sums["tokens"]),
        }

    @property
    def has_preview(self) -> bool:
        return self.config.sample.tokens > 0

    def preview(self, model: LanguageModel) -> dict[str, str]:
        config, tokenizer = self.config, self.data.tokenizer
        chats = [part for part in self.data.parts.values() if isinstance(part, ChatDataset)]
        if chats and not config.sample.changed(["prompt"]):
            answer = continuation(
                self._decoder(model), tokenizer, chats[0].prompt, config.sample.tokens, Sampler(temperature=0)
            )
            return {"sample": tokenizer.decode([*chats[0].prompt, *answer], marks=True)}
        return {"sample": self._sample(model, tokenizer, Sampler(seed=config.seed))}

    def sample_text(self, model: LanguageModel, source: Source, **sampler: Any) -> str:
        return self._sample(model, source.tokenizer(), Sampler(**sampler))

    def _decoder(self, model: LanguageModel) -> Decoder:
        """The kernels read frozen bf16 weights as they are, where XLA would convert them all for each token."""
        if not self.config.lora.rank:
            return Decoder(model)
        compute = hardware.compute_for(self.config)
        return Decoder(model, hardware.with_native_kernels(compute, self.config, lambda _: None))

    def _sample(self, model: LanguageModel, tokenizer: Tokenizer, sampler: Sampler) -> str:
        return sample_text(
            self._decoder(model), tokenizer, self.config.sample.prompt, self.config.sample.tokens, sampler
        )

    def scored_examples(
        self, model: LanguageModel, batch: NDArray[Any], config: Config, step: int
    ) -> list[ScoredExample]:
        """Each chat of a packed row is an example of its own."""
        if not getattr(self.data, "parts", None):  # a subclass has loaded data of its own
            return super().scored_examples(model, batch, config, step)
        names, numbered = self.data.files_in_batch(config, step)
        found = []
        for row, (tokens, files) in enumerate(zip(as_packed(batch), as_packed(numbered)[:, INPUTS], strict=True)):
            nats = np.asarray(_token_scores_alone(model, batch[row : row + 1]).nats)
            starts = np.flatnonzero(tokens[POSITIONS] == 0).tolist()
            for start, end in pairwise([*starts, len(nats)]):
                targets = tokens[TARGETS, start:end]
                if not (targets >= 0).any():
                    continue  # padding
                whole = [*tokens[INPUTS, start:end].tolist(), *targets[-1:][targets[-1:] >= 0].tolist()]
                text = self.data.tokenizer.decode(whole, marks=True)
                sources = tuple(
                    names[number - 1] for number in dict.fromkeys(files[start:end].tolist()) if 0 < number <= len(names)
                )
                found.append(ScoredExample(float(nats[start:end][targets >= 0].mean()), row, text, sources))
        return found

    def score_text(self, model: LanguageModel, source: Source, text: str) -> NDArray[np.float32]:
        tokens = np.array(prompt_tokens(source.tokenizer(), text), np.int32)
        if len(tokens) < 2:
            return np.zeros(0, np.float32)
        context = self.config.model.context
        windows = eval_windows(tokens, context, len(tokens) + context)
        nats = [np.asarray(_token_scores_alone(model, window[None]).nats) for window in windows]
        return -np.concatenate(nats)[: len(tokens) - 1]
