"""From the config's `task` to its class."""

from stoker.common.errors import UserError
from stoker.train.config import Config
from stoker.train.hooks import load_named
from stoker.train.tasks.base import Task

BUILT_IN = {"language": "stoker.train.tasks.language:LanguageTask", "video": "stoker.train.tasks.video:VideoTask"}


def task_class(name: str) -> type[Task]:
    if name not in BUILT_IN and ":" not in name:
        raise UserError(f"task should be {', '.join(BUILT_IN)} or MODULE:CLASS, not '{name}'.")
    found = load_named(BUILT_IN.get(name, name), "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task: '{name}' is not a subclass of stoker.task.Task.")
    if lacking := sorted(found.__abstractmethods__):
        raise UserError(f"task: '{name}' lacks {', '.join(lacking)}.")
    return found


def task_for(config: Config) -> Task:
    return task_class(config.task)(config)


def sized_task(config: Config) -> Task:
    """One whose model can be counted, though no data has been read."""
    return task_for(task_for(config).sized())
