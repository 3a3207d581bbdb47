"""Weights to and from the folders of Hugging Face `transformers`. Only safetensors are read, never pickles."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from stoker.common.errors import UserError
from stoker.common.textfile import decode_whole
from stoker.train import huggingface_names as names
from stoker.train.config import ModelConfig
from stoker.train.data.tokenizer import Tokenizer, bytes_as_spec
from stoker.train.hub import model_file
from stoker.train.models.gpt import GPT
from stoker.train.named_arrays import filled, named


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
    return names.model_config(_read_json(file), source)


def _weight_files(source: str) -> list[Path]:
    if whole := model_file(source, "model.safetensors"):
        return [whole]
    if index := model_file(source, "model.safetensors.index.json"):
        files = sorted(set(map(str, _read_json(index).get("weight_map", {}).values())))
        return [file for name in files if re.fullmatch(r"[\w.-]+", name) and (file := model_file(source, name))]
    raise UserError(f"'{source}' has no model.safetensors. Stoker reads no pickles: save it again with `transformers`.")


def read_model(source: str, config: ModelConfig) -> GPT:
    theirs: dict[str, Any] = {}
    trunk = names.trunk(config)
    for file in _weight_files(source):
        try:
            theirs |= {name.removeprefix(trunk): w for name, w in safetensors.numpy.load_file(file).items()}
        except (safetensors.SafetensorError, TypeError, ValueError) as error:
            raise UserError(f"{file} is damaged: {error}") from error
    shapes, arrays = GPT.abstract(config), {}
    for name, expected in named(shapes).items():
        their_name, order = (
            names.weight_name(name, config).removeprefix(trunk),
            -1 if names.is_transposed(name, config) else 1,
        )
        array, shape = theirs.pop(their_name, None), expected.shape[::order]
        if array is None or array.shape != shape:
            found = "is missing" if array is None else f"has shape {array.shape}"
            raise UserError(f"In '{source}', {their_name} {found}, and its config asks for {shape}.")
        if array.dtype.kind in "iub" or array.dtype.itemsize < 2:
            raise UserError(f"In '{source}', {their_name} is {array.dtype}. Stoker reads no quantised weights.")
        arrays[name] = (array if order == 1 else array.T).astype(np.float32, copy=False)
    return filled(shapes, arrays)


def write_folder(folder: Path, model: GPT, tokenizer: Tokenizer) -> None:
    config = model.config
    settings = names.settings(config) | dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.separator)
    spec = tokenizer.spec or bytes_as_spec()
    marks = dict.fromkeys(("bos_token", "eos_token"), tokenizer.end_mark) if tokenizer.end_mark else {}
    files = {
        "config.json": json.dumps(settings, indent=2),
        "tokenizer.json": spec,
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": config.context} | marks, indent=2
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    weights = {
        names.weight_name(name, config): np.ascontiguousarray(
            np.asarray(array).T if names.is_transposed(name, config) else array
        )
        for name, array in named(model).items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
