"""What can be checked of a config without its devices, and the config as a file that depends on no other."""

import json
from collections.abc import Mapping
from typing import Any

from stoker.common.buckets import Bucket, is_url
from stoker.common.errors import UserError
from stoker.record.store import Store, with_step
from stoker.train.checkpoints.mirror import Mirror
from stoker.train.config.schema import READ_BY, Config, flat_values
from stoker.train.data.sources import find_files
from stoker.train.job.init_from import require_named_model
from stoker.train.parallel.meshes import resolved_mesh
from stoker.train.tasks.registry import BUILT_IN, sized_task, task_for
from stoker.train.user_code import load_hook


class Checker:
    """What the runs of a sweep have in common is checked once."""

    def __init__(self, devices: int | None, reach_out: bool) -> None:
        self._devices, self._reach_out = devices, reach_out
        self._checked: set[object] = set()

    def _new(self, *what: object) -> bool:
        known = what in self._checked
        self._checked.add(what)
        return not known

    def parameters(self, config: Config) -> int | None:
        """After checking. None for fine-tuning, where the source gives the shape."""
        parts = config.data.parts.values()
        if not (config.data.path or config.data.sources or config.fork_from) and config.task in BUILT_IN:
            raise UserError("No data to train on. Add data.path=FILE, a folder or a quoted glob.")
        named = [pair for data in parts for pair in (("data.path", data.path), ("data.val_path", data.val_path))]
        for key, patterns in named:
            for pattern in (pattern for pattern in patterns if self._new(pattern)):
                if is_url(pattern):
                    Bucket(pattern)  # for its client. The job's hosts download the data
                else:
                    find_files([pattern], key)
        for name in (name for name in config.log.hooks if self._new(name)):
            load_hook(name)
        url = config.checkpoint.mirror
        if url and self._reach_out and self._new(url):
            Mirror(url).check()
        require_named_model(config, None)
        if config.fork_from:
            Store().find(with_step(config.fork_from)[0])
        if config.init_from or config.fork_from:
            task_for(config)
            return None
        resolved_mesh(config, self._devices or config.mesh.size, use_all=False)
        return sum(sized_task(config).parameter_counts().values())


def as_yaml(config: Config, given: Mapping[str, Any]) -> str:
    """The keys that were given, with the values that they came to. JSON's values are YAML's too."""
    idle = {f"optim.{key}" for key, readers in READ_BY.items() if config.optim.name not in readers}
    values = {key: value for key, value in flat_values(config).items() if key in given and key not in idle}
    if config.epochs:
        values.pop("steps", None)
    return "".join(f"{key}: {_scalar(value)}\n" for key, value in values.items())


def _scalar(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
