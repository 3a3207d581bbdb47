"""The parts of wandb that Stoker lacks. Each says so by name. Those that only add to a record let training go on."""

from typing import Any

from stoker.track.recorder import warn

# Using one of these warns once and records nothing.
PASSED_OVER = (
    *("watch", "unwatch", "log_code", "link_artifact", "link_model", "mark_preempting", "plot", "plot_table"),
    *("Audio", "Html", "Object3D", "Molecule", "Plotly", "Graph", "Classes", "JoinedTable", "tensorboard"),
)
# A script cannot go on without the result of these.
INSTEAD = {
    "Api": "stoker.runs() and stoker.open_run() read the store",
    "restore": "stoker.open_run(id).files lists what was saved",
    "sweep": "start a run for each setting, in one group",
    "agent": "start a run for each setting, in one group",
}
_warned: set[str] = set()


def say_lacking(name: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warn(f"wandb's {name} is not in Stoker, so nothing is recorded for it.")


class Lacking:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **options: Any) -> "Lacking":
        say_lacking(self._name)
        return self

    def __getattr__(self, name: str) -> "Lacking":
        if name.startswith("_"):
            raise AttributeError(name)
        return Lacking(f"{self._name}.{name}")


def lacking(name: str, owner: str) -> Lacking:
    if name in PASSED_OVER:
        return Lacking(name)
    instead = f": {INSTEAD[name]}" if name in INSTEAD else ""
    raise AttributeError(f"{owner} has no '{name}'. If that is wandb's, Stoker lacks it{instead}.")
