"""From a preset, a YAML file or a dict, and changes to it, to a checked config."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pydantic

from stoker.common.errors import UserError, did_you_mean
from stoker.common.yamlfile import NULLS, parse_yaml, read_yaml
from stoker.train.config.schema import CODE_KEYS, KEYS, OPTIMIZERS, READ_BY, Config, Options, SourceConfig, flat_values
from stoker.train.user_code import name_of

PRESETS = {file.stem: file for file in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
MAX_BASES = 8

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]  # as key=value, or a dict whose keys may be dotted

_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key} | {"options"}
_OPTION = re.compile(r"options\.[A-Za-z]\w*")
_LISTS = (
    *("data.path", "data.val_path", "data.sources"),
    *("log.hooks", "run.tags", "model.fsq_levels", "lora.targets", "eval.tasks"),
)
_LORA_RATE = 10  # over that of full tuning (Schulman et al., 2025)
_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")


def _known(key: str) -> str:
    if key in KEYS or _OPTION.fullmatch(key):
        return key
    if key.partition(".")[0] == "options":
        raise UserError(f"'{key}' should be options.NAME, with a name that starts with a letter.")
    if key in _SECTIONS:
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"'{key}' is a section. Set one of its keys: {inside}")
    same_ending = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean '{same_ending[0]}'?" if len(same_ending) == 1 else did_you_mean(key, [*KEYS, *_SECTIONS])
    raise UserError(f"Unknown config key '{key}'.{hint}")


def layered(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A setting that the optimizer would not read is a mistake, unless it is only inherited."""
    values = base | changes
    before, name = (str(layer.get("optim.name", "adamw")) for layer in (base, values))
    if before != name and "optim.lr" in base.keys() - changes.keys() and {before, name} <= set(OPTIMIZERS):
        # The rate was tuned for another optimizer, so it moves as their default rates differ.
        rate = build_config({"optim.lr": base["optim.lr"]}).optim.lr
        old, new = (build_config({"optim.name": one}).optim.lr for one in (before, name))
        values["optim.lr"] = float(f"{rate * new / old:.3g}")
    with_lora = [str(layer.get("lora.rank", 0)) != "0" for layer in (base, values)]
    if with_lora == [False, True] and "optim.lr" in base.keys() - changes.keys():
        rate = build_config({"optim.lr": values["optim.lr"]}).optim.lr
        values["optim.lr"] = float(f"{rate * _LORA_RATE:.3g}")
    if "steps" in changes and changes.get("epochs"):
        raise UserError("Both steps and epochs say how long to train. Give one.")
    if "steps" in changes:
        values["epochs"] = None
    if changes.get("data.sources") and "epochs" not in changes:
        values["epochs"] = None
    for key, readers in READ_BY.items():
        if f"optim.{key}" in changes and ":" in name:
            raise UserError(f"optim.{key} has no effect on {name}. Give its arguments as options.NAME.")
        if f"optim.{key}" in changes and name in OPTIMIZERS and name not in readers:
            raise UserError(f"optim.{key} has no effect on {name}. It needs optim.name={' or '.join(readers)}.")
    return values


def _plain(key: str, value: Any) -> Any:
    """A dict from Python may hold classes and paths."""
    if key in (*CODE_KEYS, "optim.name") and (callable(value) or hasattr(value, "init")):
        return name_of(value)
    items = value if isinstance(value, list | tuple) else [value]
    if key == "data.sources" and value is not None:
        if not all(isinstance(item, Mapping) for item in items):
            raise UserError("data.sources should be a list such as [{name: web, path: web.jsonl, weight: 0.7}].")
        return [{name: _plain(name, own) if "path" in str(name) else own for name, own in one.items()} for one in items]
    if any(isinstance(item, Mapping | list) for item in items):
        raise UserError(f"{key} takes a value or a plain list of values.")
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    return items if isinstance(value, list | tuple) else items[0]


def _flattened(values: Mapping[str, Any], origin: object) -> dict[str, Any]:
    entries = []
    for name, value in values.items():
        if name in _SECTIONS and (value is None or isinstance(value, Mapping)):
            entries += [(f"{name}.{inner}", held) for inner, held in (value or {}).items()]
        else:
            entries.append((str(name), value))
    flat: dict[str, Any] = {}
    for key, value in entries:
        if key in flat:
            raise UserError(f"{origin} sets '{key}' twice.")
        flat[key] = _plain(_known(key), value)
    return flat


def _on_its_base(
    values: Mapping[str, Any], origin: object, folder: Path, presets: bool, depth: int = 0
) -> dict[str, Any]:
    own = _flattened({key: value for key, value in values.items() if key != "base"}, origin)
    base = _plain("base", values.get("base"))
    return layered(_read(str(base), folder, presets, depth + 1) if base else {}, own)


def _read(source: str, folder: Path, presets: bool, depth: int = 0) -> dict[str, Any]:
    if source in PRESETS and not presets:
        return {}
    file = PRESETS.get(source) or folder / Path(source).expanduser()
    if not file.exists() or file.is_dir():
        hint = did_you_mean(source, PRESETS)
        raise UserError(f"'{source}' is neither a preset ({', '.join(PRESETS)}) nor a YAML file.{hint}")
    if depth > MAX_BASES:
        raise UserError(f"{file}: `base` leads through more than {MAX_BASES} files, or in a circle.")
    values = read_yaml(file, " Data goes in data.path=.")
    if not isinstance(values, dict):
        raise UserError(f"{file} should hold `key: value` lines, such as `steps: 1000`.")
    return _on_its_base(values, file, file.parent, presets, depth)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return _flattened(overrides, "The dict")
    if isinstance(overrides, str):
        overrides = [overrides]
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' should be key=value, such as optim.lr=3e-4. Quote a glob that is a value.")
        if _known(key) in _LISTS and text.startswith("[") and text.endswith("]"):
            values[key] = _plain(key, parse_yaml(text, key))
        else:
            values[key] = None if text in NULLS and key != "sample.prompt" else text
    return values


def _explain(problem: Mapping[str, Any], section: str = "") -> str:
    key = ".".join(part for part in (section, *problem["loc"]) if part and isinstance(part, str))
    if section:
        key = ".".join(key.split(".")[:2])  # a union names each of its types after the key
    if key.startswith("data.sources."):
        key = f"{problem['loc'][3]} of entry {problem['loc'][2] + 1} in data.sources"
        if problem["type"] == "extra_forbidden":
            return f"{key} is unknown. A source has {', '.join(SourceConfig.model_fields)}"
    if problem["type"] == "missing":
        return f"{key} has no default, so it must be set"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to parse")[0]
    is_of_a_key = key in KEYS or _OPTION.fullmatch(key) or key.endswith(" in data.sources")
    return f"{key} {message}, not {problem['input']!r}" if is_of_a_key else message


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
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "int_parsing" and key in KEYS and _SCIENTIFIC.fullmatch(problem["input"]):
                return build_config({**values, key: float(problem["input"])})
        raise UserError("; ".join(map(_explain, problems)) + ".") from error


def stored_config(values: Mapping[str, Any]) -> Config:
    """A checkpoint's. Release 0.1 had no keys for the versions of the data's rules and of the video tokenizer."""
    first = {"data.version": 1} | ({"model.version": 1} if values.get("task", "language") != "language" else {})
    return build_config(first | dict(values))


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    return build_config(flat_values(config) | dict(changes))


@cache
def _joined(kinds: tuple[type[Options], ...]) -> type[Options]:
    bases = [kind for kind in kinds if not any(other is not kind and issubclass(other, kind) for other in kinds)]
    return type("Options", (*bases,) or (Options,), {"__module__": __name__})


def typed_options(config: Config, kinds: Iterable[type[Options]], drop_unknown: bool = False) -> Config:
    """With the types and defaults of the options that the config's code declares."""
    kind = _joined(tuple(dict.fromkeys(kinds)))
    given = config.options.model_dump()
    declared = [f"options.{name}" for name in kind.model_fields]
    for name in given.keys() - kind.model_fields.keys():
        if drop_unknown:
            del given[name]
        elif declared:
            hint = did_you_mean(f"options.{name}", declared) or f" There are {', '.join(declared)}."
            raise UserError(f"Unknown config key 'options.{name}'.{hint}")
        else:
            raise UserError(
                f"options.{name} has no effect: no block, model, task or optimizer of this run has options. "
                "A class declares them in an inner subclass of stoker.models.Options."
            )
    try:
        return config.model_copy(update={"options": kind.model_validate(given)})
    except pydantic.ValidationError as error:
        raise UserError("; ".join(_explain(problem, "options") for problem in error.errors()) + ".") from error


def config_values(source: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """The dotted keys that the source and the overrides set. A branch has its parent's in place of a preset's."""

    def values(presets: bool) -> dict[str, Any]:
        if isinstance(source, Mapping):
            own = _on_its_base(source, "The dict", Path(), presets)
        else:
            own = _read(os.fspath(source), Path(), presets)
        return layered(own, parse_overrides(overrides))

    with_presets = values(presets=True)
    return values(presets=False) if with_presets.get("fork_from") else with_presets


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    return build_config(config_values(source, overrides))
