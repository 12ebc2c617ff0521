"""The tasks: what a network learns, and how its predictions are decoded and scored.

Each kind of task has one file. The file's name is the kind, and it ends with `TASK = <its class>`.
"""

import importlib
import pkgutil

from voxmill.errors import UserError, suggest
from voxmill.tasks._base import Candidate, ImageTask, Labelled, Prediction, Segmentation, Task

__all__ = ["Candidate", "ImageTask", "Labelled", "Prediction", "Segmentation", "Task", "kinds", "task_class"]


def kinds() -> list[str]:
    """Return the names of all kinds of task."""
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def task_class(kind: str) -> type[Task]:
    """Return the class of a kind of task, or raise a `UserError` if there is no such kind."""
    if kind not in kinds():
        raise UserError(f'there is no task "{kind}". {suggest(kind, kinds())}')
    return importlib.import_module(f"{__name__}.{kind}").TASK
