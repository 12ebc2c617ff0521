"""How a network's output lies on its input, and inference block by block.

A network is applied to a volume of any size, with a result that does not depend on the blocks.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from voxmill.errors import UserError, format_shape
from voxmill.volumes.box import Box, Point, round_up

if TYPE_CHECKING:
    from torch import Tensor

Scale = tuple[float, ...]
# By one of these, an input can grow and still fit the poolings of nearly any network.
GROWTHS = (32, 48, 54, 128, 192)


class TooLarge(Exception):
    """The device has no memory for an input of that size."""


@dataclass(frozen=True)
class ReceptiveField:
    """How a network's output lies on its input. All lengths are in voxels of the input."""

    patch: Point
    """The shape of an input that the network takes."""
    margin: Point
    """The voxels that valid convolutions take off each side."""
    scale: Scale
    """The length of an output voxel."""
    step: Point | None = None
    """The size multiple: the network takes inputs that differ by multiples of it, and its output moves with them."""
    context: Point | None = None
    """The farthest that an output can be from an input that it depends on."""
    in_clips: bool = False
    """Whether the network only ever gets as many frames as `patch` has, and its output is kept for all of them."""
    ends_with_image: bool = False
    """Whether its input ends where the image does, as far as `step` allows. Otherwise a mirror image is its context."""

    @staticmethod
    def of(patch: Point, output: Point, scale: Scale, step: Point | None, context: Point | None) -> "ReceptiveField":
        """Return the field of a network with these shapes, or raise a `UserError` if its output cannot be centred."""
        margin = (np.array(patch) - np.multiply(output, scale)) / 2
        if (margin < 0).any() or not np.allclose(margin, margin.round()):
            raise UserError(
                f"its output of {format_shape(output)} voxels, each {format_shape(scale)} of the data's, "
                f"cannot lie in the middle of its input of {format_shape(patch)}. "
                "Give a training.patch that loses the same on both sides.",
                key="model",
            )
        return ReceptiveField(patch, tuple(margin.round().astype(int).tolist()), scale, step, context)

    @property
    def covered(self) -> Point:
        """The shape of the part of the patch that the output covers."""
        return tuple(side - 2 * margin for side, margin in zip(self.patch, self.margin))


def on_data_grid(output: "Tensor", scale: Scale) -> "Tensor":
    """Resample a batch of outputs, whose voxels are `scale` times as long as the data's, to the data's grid."""
    # Planning reads a model's receptive field, and does without torch.
    from torch.nn.functional import interpolate

    if set(scale) <= {1}:
        return output
    shape = tuple(round(side * factor) for side, factor in zip(output.shape[2:], scale))
    linear = "bilinear" if len(scale) == 2 else "trilinear"
    return interpolate(output, shape, mode="area" if max(scale) <= 1 else linear)


def measure_scales(shapes: Callable[[Point], Mapping[str, Point]], patch: Point) -> dict[str, Scale]:
    """Measure the voxel length of each result that is an image, from how it grows with the input along each axis.

    `shapes` gives the shapes of the results for that of an input. One shape alone cannot tell cropping from pooling,
    so a network of fixed size gives only the results that keep that size.
    """
    base = {name: shape for name, shape in shapes(patch).items() if len(shape) == len(patch)}
    lengths = {name: np.where(np.equal(shape, patch), 1.0, np.nan) for name, shape in base.items()}
    for axis in range(len(patch)):
        unknown = [name for name in base if np.isnan(lengths[name][axis])]
        if not unknown:
            continue
        for growth in GROWTHS:
            with suppress(UserError):
                grown = shapes(tuple(side + growth if index == axis else side for index, side in enumerate(patch)))
                for name in unknown:
                    lengths[name][axis] = _length(growth, grown[name][axis] - base[name][axis])
                break
    return {name: tuple(scale.tolist()) for name, scale in lengths.items() if not np.isnan(scale).any()}


def _length(growth: int, gained: int) -> float:
    """Return an output voxel's length, given that the output gained that many voxels as the input grew.

    A stride that does not divide the growth rounds the result, so this takes the nearest whole ratio.
    """
    if gained <= 0:
        return np.nan
    return round(growth / gained) if gained <= growth else 1 / round(gained / growth)


def spatial_shape(tensor: "Tensor", ndim: int) -> Point:
    """Return the spatial shape of a batch of images, with or without channels, or `()` for any other tensor."""
    return tuple(tensor.shape[-ndim:]) if tensor.ndim in (ndim + 1, ndim + 2) else ()


def predict_blocks(
    forward: Callable[[Box, Box], np.ndarray],
    wanted: Box,
    block: Point,
    receptive_field: ReceptiveField,
    on_shrinking: Callable[[Point], None] = lambda block: None,
    image: Box | None = None,
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each block and its prediction.

    `forward` gets the box of an input, and the box within it to return the prediction of. It may find it `TooLarge`.

    Each input holds all the context of its block and starts on the grid of the network's step, so that its
    padding reaches no kept voxel and its pooling falls alike everywhere. A network that does not state both
    only ever gets the shape that it was trained on. `image` is the box that has data, for one that `ends_with_image`.
    """
    covered = np.array(receptive_field.covered)
    margin = np.array(receptive_field.margin)
    step = receptive_field.step
    halo = halo_of(receptive_field)
    if receptive_field.in_clips:
        halo[0] = 0
        step = step and (receptive_field.covered[0], *step[1:])
    if step is None or receptive_field.context is None:
        step = block = tuple((covered - 2 * halo).tolist())
    block = round_up(block, step)
    pending = [Box(_round_down(wanted.start, step), wanted.stop)]
    while pending:
        kept = pending.pop()
        if (np.array(kept.shape) > block).any():
            pending += reversed(list(kept.blocks(block)))
            continue
        shape = covered + round_up(kept.shape + 2 * halo - covered, step)
        output = Box.of(shape.tolist()).shift(kept.start - halo)
        if image and receptive_field.ends_with_image:
            output &= Box(_round_down(image.start, step), round_up(image.stop, step))
        try:
            values = forward(output.grow(margin.tolist()), kept & wanted)
        except TooLarge:
            block = _halved(kept.shape, block, step)
            on_shrinking(block)
            pending.append(kept)
        else:
            yield kept & wanted, values


def _round_down(corner: Point, step: Point) -> Point:
    return tuple(start // multiple * multiple for start, multiple in zip(corner, step))


def _halved(shape: Point, block: Point, step: Point) -> Point:
    """Return the block with one side cut to half of the longest side of `shape`, in multiples of `step`."""
    multiples = np.ceil(np.divide(shape, step)).astype(int)
    if multiples.max() == 1:
        raise UserError("the device has no memory even for the smallest block. Free it, or predict on the CPU.")
    axis = int(np.argmax(np.where(multiples > 1, shape, 0)))
    return tuple(
        int((multiples[index] + 1) // 2 * step[index]) if index == axis else side for index, side in enumerate(block)
    )


def halo_of(receptive_field: ReceptiveField) -> np.ndarray:
    """Return the voxels that are thrown away on each side of the output."""
    covered = np.array(receptive_field.covered)
    margin = np.array(receptive_field.margin)
    coarseness = np.ceil(receptive_field.scale).astype(int)
    # Interpolation reaches one output voxel further.
    blur = coarseness * (coarseness > 1)
    if receptive_field.context is None:
        reach = np.where(margin > 0, 0, covered // 4) + blur
    else:
        reach = np.maximum(receptive_field.context - margin, 0) + blur
        if receptive_field.step is not None:
            return np.array(round_up(reach, receptive_field.step))
    return np.minimum(round_up(reach, coarseness.tolist()), covered * 3 // 8 // coarseness * coarseness)
