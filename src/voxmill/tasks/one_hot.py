"""One class for each voxel."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from voxmill.errors import UserError
from voxmill.sampling.item import Item
from voxmill.settings import Auto, Derived
from voxmill.targets.weights import Balance, class_weights
from voxmill.tasks._base import Labelled
from voxmill.tasks._classes import RegionTask
from voxmill.volumes.box import Box
from voxmill.volumes.flip_transpose import FlipTranspose
from voxmill.volumes.geometry import Geometry

if TYPE_CHECKING:
    from torch import Tensor, nn

WAY_OUT = "The classes of one_hot cannot overlap; those of hot_distance can."


class OneHot(RegionTask):
    background: Auto[bool] = None
    """The first channel is for the voxels of no class. Without it, those are left out of the loss."""
    balance: Balance = "none"
    """Where the shares of the classes are counted that the loss weights even out."""

    version = 1

    def check(self, geometry: Geometry) -> None:
        super().check(geometry)
        for (one, ours), (other, theirs) in itertools.combinations((self.classes or {}).items(), 2):
            if shared := sorted(set(ours) & set(theirs)):
                raise UserError(f"the value {shared[0]} is in {one} and in {other}. {WAY_OUT}", key="task.classes")
        if self.background is False and len(self.class_names) == 1:
            raise UserError("one class alone leaves nothing to tell apart. Remove this.", key="task.background")

    def check_labels(self, labels: Labelled) -> None:
        for (one, ours), (other, theirs) in itertools.combinations(self.held(labels).items(), 2):
            if (ours & theirs).any():
                raise UserError(f"{one} and {other} share voxels. {WAY_OUT}", key=f"datasets.{labels.name}.classes")

    def derive(self, geometry: Geometry, labels: Sequence[Labelled] = ()) -> dict[str, Derived]:
        # Where some classes are not annotated, a voxel of none may well be of those.
        complete = [own for own in labels if all(map(own.annotation.covers, self.class_names))]
        covered = all(np.any([*self.held(own).values()], axis=0).all() for own in complete)
        needed = not (complete and covered and len(self.class_names) > 1)
        reason = "some voxels are of no class" if needed else "the classes cover all values of the labels"
        return super().derive(geometry, labels) | {"background": Derived(needed, reason)}

    def target_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.keyed().items() if name not in ("balance", "background")}

    def channel_names(self, geometry: Geometry) -> list[str]:
        return ["background", *(name or "foreground" for name in self.class_names)][self._first :]

    def targets(self, item: Item, box: Box) -> dict[str, np.ndarray]:
        """A voxel of no annotated class may be background, or of any class that is not annotated."""
        members = self.members(item, box)
        unclaimed = item.mask.read(box) & ~members.any(axis=0)
        return {"allowed": np.concatenate([unclaimed[None], members | (unclaimed & ~self.annotated(item))])}

    def count(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """A voxel that may be of several classes counts for none."""
        certain = stored["allowed"].sum(axis=0) == 1
        return np.array([np.count_nonzero(channel[certain]) for channel in stored["allowed"]])

    def patch(self, item: Item, box: Box, turn: FlipTranspose) -> tuple[np.ndarray, np.ndarray]:
        allowed = turn.apply(item.targets["allowed"].read(box)[self._first :])
        return allowed.astype(np.float32), np.broadcast_to(allowed.any(axis=0), allowed.shape)

    def weights(self, target: np.ndarray, known: np.ndarray, counts: np.ndarray, geometry: Geometry) -> np.ndarray:
        if self.balance == "none":
            return known.astype(np.float32)
        counts = counts[self._first :] if self.balance == "dataset" else self.count({"allowed": target.swapaxes(0, 1)})
        each = class_weights(counts).astype(np.float32).reshape(-1, *[1] * geometry.ndim)
        # Of several classes that a voxel may be, it weighs like the commonest.
        return known * np.where(target > 0, each, each.max()).min(axis=1, keepdims=True)

    def loss(self, geometry: Geometry) -> "nn.Module":
        from voxmill.losses import SoftmaxLoss

        return SoftmaxLoss()

    def activate(self, output: "Tensor") -> "Tensor":
        return output.softmax(dim=1)

    def decoders(self) -> Sequence[str]:
        return ("argmax", "components")

    def thresholds(self) -> list[float]:
        return []

    def foreground(self, prediction: np.ndarray, channel: int, threshold: float) -> np.ndarray:
        own = channel + 1 - self._first
        # Of equal channels the first wins, as in an argmax.
        return (prediction[own] > prediction[:own]).all(axis=0) & (prediction[own] >= prediction[own + 1 :]).all(axis=0)

    @property
    def _first(self) -> int:
        """Of the stored channels."""
        return int(self.background is False)


TASK = OneHot
