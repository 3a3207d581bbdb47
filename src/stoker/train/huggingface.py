"""GPT-2 weights to and from the folders of Hugging Face `transformers`. Only safetensors are read, never pickles."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from stoker.common.errors import UserError
from stoker.common.textfile import decode_whole
from stoker.train.config import ModelConfig
from stoker.train.config_loading import build_config
from stoker.train.data.tokenizer import END_OF_TEXT, Tokenizer, bytes_as_spec
from stoker.train.hub import model_file
from stoker.train.models.gpt import GPT
from stoker.train.models.layers import NORM_EPSILON
from stoker.train.named_arrays import filled, named

_PARTS = {
    "tokens": "wte.weight", "positions": "wpe.weight", "blocks": "h", "norm": "ln_f", "attention_norm": "ln_1",
    "qkv": "attn.c_attn", "attention_out": "attn.c_proj", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj",
}  # fmt: skip
_KEYS = {
    "layers": "n_layer", "heads": "n_head", "width": "n_embd", "context": "n_positions", "vocab": "vocab_size",
    "scale_by_inverse_layer": "scale_attn_by_inverse_layer_idx", "float32_attention": "reorder_and_upcast_attn",
}  # fmt: skip
_FIXED = {
    "model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": NORM_EPSILON,
    "scale_attn_weights": True, "tie_word_embeddings": True, "add_cross_attention": False,
}  # fmt: skip


def _their_name(name: str) -> str:
    return ".".join(_PARTS.get(part, part) for part in name.split("."))


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(decode_whole(file.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} should hold a JSON object.")
    return content


def read_model_config(source: str) -> ModelConfig:
    file = model_file(source, "config.json")
    if file is None:
        raise UserError(f"'{source}' is neither a Stoker checkpoint nor a Hugging Face model: it has no config.json.")
    theirs = _read_json(file)
    if theirs.get("activation_function") == "gelu_pytorch_tanh":  # the same function under another name
        del theirs["activation_function"]
    for key, value in _FIXED.items():
        if theirs.get(key, value) != value:
            raise UserError(f"'{source}' is not GPT-2 as published: its {key} is {theirs[key]!r}, not {value!r}.")
    published = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257} | theirs
    return build_config({f"model.{ours}": published[key] for ours, key in _KEYS.items() if key in published}).model


def _weight_files(source: str) -> list[Path]:
    if whole := model_file(source, "model.safetensors"):
        return [whole]
    if index := model_file(source, "model.safetensors.index.json"):
        names = sorted(set(map(str, _read_json(index).get("weight_map", {}).values())))
        return [file for name in names if re.fullmatch(r"[\w.-]+", name) and (file := model_file(source, name))]
    raise UserError(f"'{source}' has no model.safetensors. Stoker reads no pickles: save it again with `transformers`.")


def read_model(source: str, config: ModelConfig) -> GPT:
    theirs: dict[str, Any] = {}
    for file in _weight_files(source):
        try:
            theirs |= {name.removeprefix("transformer."): w for name, w in safetensors.numpy.load_file(file).items()}
        except (safetensors.SafetensorError, TypeError, ValueError) as error:
            raise UserError(f"{file} is damaged: {error}") from error
    shapes, arrays = GPT.abstract(config), {}
    for name, expected in named(shapes).items():
        array = theirs.get(_their_name(name))
        if array is None or array.shape != expected.shape:
            found = "is missing" if array is None else f"has shape {array.shape}"
            raise UserError(f"In '{source}', {_their_name(name)} {found}, and its config asks for {expected.shape}.")
        arrays[name] = array.astype(np.float32, copy=False)
    return filled(shapes, arrays)


def write_folder(folder: Path, model: GPT, tokenizer: Tokenizer) -> None:
    config = model.config
    settings = _FIXED | {theirs: getattr(config, ours) for ours, theirs in _KEYS.items()}
    settings |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout)
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.separator)
    spec = tokenizer.spec or bytes_as_spec()
    marks = dict.fromkeys(("bos_token", "eos_token"), END_OF_TEXT) if END_OF_TEXT in spec else {}
    files = {
        "config.json": json.dumps(settings | {"architectures": ["GPT2LMHeadModel"]}, indent=2),
        "tokenizer.json": spec,
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": config.context} | marks, indent=2
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"transformer.{_their_name(name)}": np.asarray(array) for name, array in named(model).items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
