"""How a network's output lies on its input."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import interpolate

from voxmill.errors import UserError, format_shape
from voxmill.volumes.box import Point

Scale = tuple[float, ...]
# By one of these, an input can grow and still fit the poolings of nearly any network.
GROWTHS = (32, 48, 54, 128, 192)


@dataclass(frozen=True)
class ReceptiveField:
    """All in voxels of the input."""

    patch: Point
    """An input that the network takes."""
    margin: Point
    """What valid convolutions take off each side."""
    scale: Scale
    """The length of an output voxel."""
    step: Point | None = None
    """The network also takes inputs that differ by multiples of this, and its output moves with them."""
    context: Point | None = None
    """How far an output can be from an input that it depends on."""
    in_clips: bool = False
    """Along the first axis, it only ever gets as much as `patch` has, and all of the output is kept."""

    @staticmethod
    def of(patch: Point, output: Point, scale: Scale, step: Point | None, context: Point | None) -> "ReceptiveField":
        margin = (np.array(patch) - np.multiply(output, scale)) / 2
        if (margin < 0).any() or not np.allclose(margin, margin.round()):
            raise UserError(
                f"model: its output of {format_shape(output)} voxels, each {format_shape(scale)} of the data's, cannot lie in the middle "
                f"of its input of {format_shape(patch)}. Give a training.patch that loses the same on both sides."
            )
        return ReceptiveField(patch, tuple(margin.round().astype(int).tolist()), scale, step, context)

    @property
    def covered(self) -> Point:
        return tuple(side - 2 * margin for side, margin in zip(self.patch, self.margin))


def on_data_grid(output: Tensor, scale: Scale) -> Tensor:
    shape = tuple(round(side * factor) for side, factor in zip(output.shape[2:], scale))
    if shape == output.shape[2:]:
        return output
    linear = "bilinear" if len(scale) == 2 else "trilinear"
    return interpolate(output, shape, mode="area" if max(scale) <= 1 else linear)


def measure_scales(shapes: Callable[[Point], Mapping[str, Point]], patch: Point) -> dict[str, Scale]:
    """The voxel length of each result that is an image, from how it grows with the input, one axis at a time.

    One shape alone cannot tell cropping from pooling, so a network of fixed size gives only what keeps that size.
    """
    base = {name: shape for name, shape in shapes(patch).items() if len(shape) == len(patch)}
    lengths = {name: np.where(np.equal(shape, patch), 1.0, np.nan) for name, shape in base.items()}
    for axis in range(len(patch)):
        unknown = [name for name in base if np.isnan(lengths[name][axis])]
        for growth in GROWTHS if unknown else ():
            with suppress(UserError):
                grown = shapes(tuple(side + growth * (n == axis) for n, side in enumerate(patch)))
                for name in unknown:
                    lengths[name][axis] = _length(growth, grown[name][axis] - base[name][axis])
                break
    return {name: tuple(found.tolist()) for name, found in lengths.items() if not np.isnan(found).any()}


def _length(growth: int, gained: int) -> float:
    """A stride that does not divide the growth rounds the result, so take the nearest whole ratio."""
    if gained <= 0:
        return np.nan
    return round(growth / gained) if gained <= growth else 1 / round(gained / growth)


def spatial_shape(tensor: Tensor, ndim: int) -> Point:
    """Empty for a tensor that is no batch of images, with or without channels."""
    return tuple(tensor.shape[-ndim:]) if tensor.ndim in (ndim + 1, ndim + 2) else ()
