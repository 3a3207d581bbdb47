"""What a task of your own needs. It needs the `train` extra; `docs/tasks.md` has an example."""

from stoker.train.tasks.base import Data, Task

__all__ = ["Data", "Task"]
