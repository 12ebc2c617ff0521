"""What every task is."""

from typing import TYPE_CHECKING, ClassVar, Literal

from voxmill.settings import BaseConfig

if TYPE_CHECKING:
    from torch import Tensor


class Task(BaseConfig):
    """A task's fields are its section of the config.

    Planning imports tasks, so they import torch and the like only inside the methods that need them.
    """

    kind: str

    data: ClassVar[Literal["images", "events"]]
    """What it learns from. That decides the rest of the config, and names the folders that plan and do its jobs."""
    version: ClassVar[int]
    """Raise it when the same settings give other targets, or a default changes."""

    def activate(self, output: "Tensor") -> "Tensor":
        """The network's output as a prediction."""
        return output
