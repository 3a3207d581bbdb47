"""From a config to its task. This is where the user's classes are imported, and their options typed."""

from collections.abc import Mapping
from typing import Any

from stoker.train.config.loading import changed, typed_options
from stoker.train.config.schema import Config, Options
from stoker.train.optimizers import chain
from stoker.train.tasks.base import Task
from stoker.train.user_code import load_class

BUILT_IN = {
    "language": "stoker.train.tasks.language.task:LanguageTask",
    "video": "stoker.train.tasks.video.task:VideoTask",
    "actions": "stoker.train.tasks.actions.task:ActionTask",
    "dynamics": "stoker.train.tasks.dynamics.task:DynamicsTask",
}


def task_class(name: str) -> type[Task]:
    found: type[Task] = load_class(name, "task", Task, BUILT_IN)
    return found


def option_classes(config: Config) -> list[type[Options]]:
    declared = [getattr(owner, "Options", None) for owner in task_class(config.task).option_owners(config)]
    kinds = [kind for kind in declared if isinstance(kind, type) and issubclass(kind, Options)]
    return [*kinds, chain.options_class(config.optim)]


def task_for(config: Config) -> Task:
    return task_class(config.task)(typed_options(config, option_classes(config)))


def reconfigured(task: Task, changes: Mapping[str, Any]) -> Task:
    """Under other settings, and with whatever it has kept from reading its data."""
    other = task_for(changed(task.config, changes))
    for name, kept in vars(task).items():
        vars(other).setdefault(name, kept)
    return other


def sized_task(config: Config) -> Task:
    """One whose model can be counted, though no data has been read."""
    return task_for(task_for(config).sized())
