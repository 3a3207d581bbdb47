"""From a preset or YAML file and `key=value` arguments to a checked config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from stoker.common.errors import UserError, did_you_mean
from stoker.common.yamlfile import NULLS, compose, read_node, scalar
from stoker.train.config import KEYS, OPTIMIZERS, READ_BY, Config

PRESETS = {file.stem: file for file in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
MAX_BASES = 8

_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
_LISTS = ("data.path", "data.val_path", "log.hooks", "run.tags", "model.fsq_levels")
_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")


def _value(key: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return scalar(node)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(f"{key} takes a value or a plain list of values.")


def _entries(node: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in node.value:
        key = prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?")
        if key in _SECTIONS and isinstance(child, yaml.MappingNode):
            yield from _entries(child, f"{key}.")
        elif key not in _SECTIONS or child.value:
            yield key, _value(key if key == "base" else _known(key), child)


def _known(key: str) -> str:
    if key in KEYS:
        return key
    if key in _SECTIONS:
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"'{key}' is a section. Set one of its keys: {inside}")
    same_ending = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean '{same_ending[0]}'?" if len(same_ending) == 1 else did_you_mean(key, [*KEYS, *_SECTIONS])
    raise UserError(f"Unknown config key '{key}'.{hint}")


def _layered(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A setting that the optimizer would not read is a mistake, unless it is only inherited."""
    values = base | changes
    before, name = (str(layer.get("optim.name", "adamw")) for layer in (base, values))
    if before != name and "optim.lr" in base.keys() - changes.keys() and {before, name} <= set(OPTIMIZERS):
        # The rate was tuned for another optimizer, so it moves as their default rates differ.
        rate = build_config({"optim.lr": base["optim.lr"]}).optim.lr
        old, new = (build_config({"optim.name": one}).optim.lr for one in (before, name))
        values["optim.lr"] = float(f"{rate * new / old:.3g}")
    for key, readers in READ_BY.items():
        if f"optim.{key}" in changes and name in OPTIMIZERS and name not in readers:
            raise UserError(f"optim.{key} has no effect on {name}. It needs optim.name={' or '.join(readers)}.")
    return values


def _read(source: str, folder: Path, depth: int = 0) -> dict[str, Any]:
    file = PRESETS.get(source) or folder / Path(source).expanduser()
    if not file.exists() or file.is_dir():
        hint = did_you_mean(source, PRESETS)
        raise UserError(f"'{source}' is neither a preset ({', '.join(PRESETS)}) nor a YAML file.{hint}")
    if depth > MAX_BASES:
        raise UserError(f"{file}: `base` leads through more than {MAX_BASES} files, or in a circle.")
    node = read_node(file, " Data goes in data.path=.")
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{file} should hold `key: value` lines, such as `steps: 1000`.")
    values: dict[str, Any] = {}
    for key, value in _entries(node):
        if key in values:
            raise UserError(f"{file} sets '{key}' twice.")
        values[key] = value
    base = values.pop("base", None)
    return _layered(_read(str(base), file.parent, depth + 1) if base else {}, values)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' should be key=value, such as optim.lr=3e-4. Quote a glob that is a value.")
        if _known(key) in _LISTS and text.startswith("[") and text.endswith("]"):
            values[key] = _value(key, compose(text, key) or yaml.ScalarNode("", ""))
        else:
            values[key] = None if text in NULLS and key != "sample.prompt" else text
    return values


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to parse")[0]
    return f"{key} {message}, not {problem['input']!r}" if key in KEYS else message


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def build_config(values: Mapping[str, Any]) -> Config:
    """A config from dotted keys."""
    try:
        return Config.model_validate(_nested(values))
    except pydantic.ValidationError as error:
        problems = error.errors()
        for problem in problems:  # steps=1e5 is a whole number too
            if problem["type"] == "int_parsing" and _SCIENTIFIC.fullmatch(problem["input"]):
                return build_config({**values, ".".join(map(str, problem["loc"])): float(problem["input"])})
        raise UserError("; ".join(map(_explain, problems)) + ".") from error


def config_values(source: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The dotted keys that the source and the overrides set."""
    return _layered(_read(source, Path()), parse_overrides(overrides))


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    return build_config(config_values(source, overrides))
