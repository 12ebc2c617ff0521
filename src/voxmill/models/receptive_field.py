"""How a network's output lies on its input."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import interpolate

from voxmill.errors import UserError, format_shape
from voxmill.volumes.box import Box, Point, round_up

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
                f"its output of {format_shape(output)} voxels, each {format_shape(scale)} of the data's, cannot lie in the middle "
                f"of its input of {format_shape(patch)}. Give a training.patch that loses the same on both sides.",
                key="model",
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


# Apply a network to a volume of any size, with a result that does not depend on the blocks.


class TooLarge(Exception):
    """The device has no memory for an input of that size."""


def predict_blocks(
    forward: Callable[[Box], np.ndarray],
    wanted: Box,
    block: Point,
    receptive_field: ReceptiveField,
    on_shrinking: Callable[[Point], None] = lambda block: None,
) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each block and its prediction. `forward` predicts from the input in a box, or finds it `TooLarge`.

    Each input holds all the context of its block and starts on the grid of the network's step, so that its
    padding reaches no kept voxel and its pooling falls alike everywhere. A network that does not state both
    only ever gets the shape that it was trained on.
    """
    covered = np.array(receptive_field.covered)
    margin = np.array(receptive_field.margin)
    step = receptive_field.step
    halo = _halo(receptive_field)
    if receptive_field.in_clips:
        halo[0] = 0
        step = step and (receptive_field.covered[0], *step[1:])
    if step is None or receptive_field.context is None:
        step = block = tuple((covered - 2 * halo).tolist())
    block = round_up(block, step)
    pending = [Box(tuple(a // b * b for a, b in zip(wanted.start, step)), wanted.stop)]
    while pending:
        kept = pending.pop()
        if (np.array(kept.shape) > block).any():
            pending += reversed(list(kept.blocks(block)))
            continue
        shape = covered + round_up(kept.shape + 2 * halo - covered, step)
        output = Box.of(shape.tolist()).shift(kept.start - halo)
        try:
            values = forward(output.grow(margin.tolist()))
        except TooLarge:
            on_shrinking(block := _halved(kept.shape, block, step))
            pending.append(kept)
        else:
            yield kept & wanted, values[(kept & wanted).relative_to(output).index]


def _halved(shape: Point, block: Point, step: Point) -> Point:
    """The block, with half of the longest side of that shape."""
    steps = np.ceil(np.divide(shape, step)).astype(int)
    if steps.max() == 1:
        raise UserError("the device has no memory even for the smallest block. Free it, or predict on the CPU.")
    axis = int(np.argmax(np.where(steps > 1, shape, 0)))
    return tuple(int((steps[n] + 1) // 2 * step[n]) if n == axis else side for n, side in enumerate(block))


def _halo(receptive_field: ReceptiveField) -> np.ndarray:
    """What is thrown away on each side of the output."""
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
