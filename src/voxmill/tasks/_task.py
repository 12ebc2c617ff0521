"""What the stages ask of a task."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from voxmill.sampling.item import Item
from voxmill.settings import Derived, Section
from voxmill.volumes.box import Box, Point
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.turn import AxisGroups, Turn, swappable_axes

if TYPE_CHECKING:
    from torch import Tensor, nn


class Task(Section):
    """A task's fields are its section of the config.

    Planning imports tasks, so they import torch and the like only inside the methods that need them.
    """

    kind: str

    version: ClassVar[int]
    """Raise it when the same settings give other targets, or a default changes."""
    ranking: ClassVar[str]
    """The score that tunes the decoder and ranks the runs; lower is better."""

    @abstractmethod
    def check(self, geometry: Geometry) -> None:
        """Raise a `UserError` if the settings do not fit such data."""

    @abstractmethod
    def derive(self, geometry: Geometry) -> dict[str, Derived]:
        """Values for the settings that are `auto`. The methods below may rely on having them."""

    @abstractmethod
    def target_settings(self) -> dict[str, Any]:
        """The settings that the stored targets depend on."""

    @abstractmethod
    def channels(self, geometry: Geometry) -> list[str]:
        """A name for each channel of the target, which the network's output matches."""

    @abstractmethod
    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """The arrays to store for one block. They must not depend on how the item is cut into blocks."""

    @abstractmethod
    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """The class counts of one block of stored targets. They are summed over the training set."""

    def swappable(self, geometry: Geometry) -> AxisGroups:
        return swappable_axes(geometry.spacing)

    @abstractmethod
    def patch(self, item: Item, box: Box, turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        """The target that the turned labels would give in the turned box, and where it is known."""

    @abstractmethod
    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        """The loss weights of a batch of patches."""

    @abstractmethod
    def loss(self) -> "nn.Module": ...

    @abstractmethod
    def activate(self, output: "Tensor") -> "Tensor":
        """The network's output as a prediction."""

    def mirror_reach(self) -> Point | int:
        """How far `unmirror` moves a value."""
        return 0

    def unmirror(self, prediction: np.ndarray, mirrored: Sequence[bool]) -> np.ndarray:
        """What a prediction on mirrored data, turned back like an image, says of the data; NaN where nothing."""
        return prediction

    @abstractmethod
    def largest_decodable(self) -> int:
        """How many voxels `decode` can take at once."""

    @abstractmethod
    def decode(self, prediction: np.ndarray) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Each candidate setting of the decoder, with the segmentation that it gives."""

    @abstractmethod
    def with_decoder(self, chosen: dict[str, Any]) -> Self:
        """The task with that candidate alone."""

    @abstractmethod
    def score(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
        """The scores of one item, from blocks of its truth (0 where unknown) and its segmentation."""


def reach(vectors: Iterable[Iterable[int]]) -> Point:
    """
    >>> reach([(1, 0), (0, -4)])
    (1, 4)
    """
    return tuple(max(map(abs, lengths)) for lengths in zip(*vectors))
