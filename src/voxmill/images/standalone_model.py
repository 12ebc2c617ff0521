"""A network with all that surrounds it in inference, as one module that other programs can run on a whole image.

This repeats in torch what `voxmill.sampling.normalisation` and `predict_blocks` do in NumPy. No shape in it depends on
the values, so that it can be exported: where those modules select values, this one masks them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from voxmill.models.binding import BoundModel
from voxmill.models.receptive_field import ReceptiveField, halo_of, on_data_grid
from voxmill.sampling import normalisation as reference
from voxmill.sampling.normalisation import ImageScaling

# What is masked gets this value, and so is sorted to the end.
LAST = 3e38


class StandaloneModel(nn.Module):
    """A map from images of any size, with their intensities as they were recorded, to their predictions.

    It takes `raw` and then the `further` arrays, each of shape `(batch, channels, *space)`.
    """

    def __init__(
        self,
        network: BoundModel,
        activate: Callable[[Tensor], Tensor],
        receptive_field: ReceptiveField,
        further: Sequence[str],
        scaling: ImageScaling | None,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.module = network.model
        self.network = network
        self.activate = activate
        self.receptive_field = receptive_field
        self.halo = (halo_of(receptive_field) * (not receptive_field.ends_with_image)).tolist()
        self.further = further
        self.scaling = scaling
        by_channel = (-1, *[1] * len(self.halo))
        self.mean = nn.Buffer(torch.tensor(mean, dtype=torch.float32).view(by_channel))
        self.std = nn.Buffer(torch.tensor([value or 1 for value in std], dtype=torch.float32).view(by_channel))

    def forward(self, raw: Tensor, *further: Tensor) -> Tensor:
        """Return the prediction, on the voxels of `raw`."""
        scaled = _scaled(raw, self.scaling) if self.scaling else raw
        tensors = {"raw": (scaled - self.mean) / self.std} | dict(zip(self.further, further))
        padded = {name: self._padded(tensor, is_mirrored=True) for name, tensor in tensors.items()}
        if "mask" in self.network.binding.names:
            padded["mask"] = self._padded(torch.ones_like(raw[:, :1]), is_mirrored=False)[:, 0] > 0
        output = on_data_grid(self.network(padded)["output"].float(), self.receptive_field.scale)
        for axis, halo in enumerate(self.halo, start=2):
            output = output.index_select(axis, torch.arange(raw.shape[axis]) + halo)
        return self.activate(output)

    def _padded(self, image: Tensor, is_mirrored: bool) -> Tensor:
        """Continue an image by its mirror image or by zeros, to the size that the network takes with its context."""
        field = self.receptive_field
        assert field.step
        for axis, (halo, margin, covered, step) in enumerate(
            zip(self.halo, field.margin, field.covered, field.step), 2
        ):
            side = image.shape[axis]
            length = (side + 2 * halo - covered % step + step - 1) // step * step + covered % step + 2 * margin
            places = torch.arange(length) - halo - margin
            sides = torch.full((1,), side)
            periodic = places % (2 * sides)
            image = image.index_select(axis, torch.minimum(periodic, 2 * sides - 1 - periodic))
            if not is_mirrored:
                image = image * (periodic == places.clamp(min=0).minimum(sides - 1)).view(
                    -1, *[1] * (image.ndim - 1 - axis)
                )
        return image


class _Ranges(NamedTuple):
    """What `IntensityRange` holds of each channel of each image, in shape `(batch, channels, 1)`."""

    low: Tensor
    median: Tensor
    high: Tensor
    noise: Tensor


def _scaled(raw: Tensor, scaling: ImageScaling) -> Tensor:
    """Scale each channel of each image by its own range, as `ImageScaling.apply` does."""
    squares = _squares(raw)
    low, median, high, noise = _measure(squares, _not_padding(squares))
    least_contrast, median_level = (
        torch.tensor(own).view(-1, 1) for own in (scaling.least_contrast, scaling.median_level)
    )
    image_span = high - low
    span = torch.maximum(image_span, least_contrast * noise)
    span = torch.where(span > 0, span, 1)
    image_level = (median - low) / torch.where(image_span > 0, image_span, 1)
    level = median_level + (image_level - median_level) * (image_span / span) ** 2
    over_space = (..., *[None] * (raw.ndim - 3))
    return ((raw - (median - level * span)[over_space]) / span[over_space]).clamp(
        reference.DARKEST, reference.BRIGHTEST
    )


def _squares(raw: Tensor) -> Tensor:
    """Return the squares of 3×3 pixels in each plane, in shape `(batch, channels, squares, 9)`."""
    is_large = torch.sym_min((raw[0, 0].numel() - 1) // reference.SMALL_IMAGE, 1)
    stride = 1 + 2 * is_large
    rows, columns = (torch.arange((side - 3) // stride + 1) * stride for side in raw.shape[-2:])
    pixels = [raw.index_select(-2, rows + y).index_select(-1, columns + x) for y in range(3) for x in range(3)]
    return torch.stack([pixel.flatten(2) for pixel in pixels], dim=-1)


def _count(mask: Tensor) -> Tensor:
    return mask.sum(dim=-1, keepdim=True)


def _not_padding(squares: Tensor) -> Tensor:
    """Return which squares count: all but those of a constant fill around the image."""
    least = squares.amin(dim=(-2, -1))[..., None]
    fill_pixels = (squares == least[..., None]).sum(dim=-1)
    is_rest = fill_pixels == 0
    rest_size = _count(is_rest)
    edge_size = _count((fill_pixels > 0) & (fill_pixels < 9))
    is_one_region = rest_size > reference.LEAST_IMAGE_SHARE * _count(fill_pixels >= 0)
    is_one_region &= edge_size < reference.LONGEST_EDGE * rest_size
    rest = _measure(squares, is_rest | (rest_size == 0))
    is_apart = (rest.noise > 0) & (rest.low - least > reference.SIGNAL_FROM * rest.noise)
    return is_rest | ~((_count(fill_pixels == 9) > 0) & is_one_region & is_apart)


def _measure(squares: Tensor, counts: Tensor) -> _Ranges:
    """Return the statistics of the squares that count."""
    medians = torch.where(counts, squares.sort(dim=-1).values[..., 4], LAST).sort(dim=-1).values
    total = _count(counts)

    def percentile(share: float, first: Tensor, count: Tensor) -> Tensor:
        """Return a percentile of so many of the sorted medians, from the first on."""
        place = (first + (count - 1).clamp(min=0).double() * share / 100).minimum((total - 1).double())
        below = medians.gather(-1, place.floor().long())
        return below + (medians.gather(-1, place.ceil().long()) - below) * (place - place.floor()).float()

    start = torch.zeros_like(total)
    low, median, high = (
        percentile(share, start, total) for share in (reference.LOW_PERCENTILE, 50, reference.HIGH_PERCENTILE)
    )
    noise = _noise(squares, counts)
    bright = _count((medians > median + reference.SIGNAL_FROM * noise) & (medians < LAST))
    dark = _count(medians < median - reference.SIGNAL_FROM * noise)
    high = torch.where(bright > 0, high.maximum(percentile(reference.SIGNAL_PERCENTILE, total - bright, bright)), high)
    low = torch.where(dark > 0, low.minimum(percentile(100 - reference.SIGNAL_PERCENTILE, start, dark)), low)
    return _Ranges(low, median, high, noise)


def _noise(squares: Tensor, counts: Tensor) -> Tensor:
    diagonals = [(squares[..., first] - squares[..., last]).abs() for first, last in ((0, 8), (2, 6))]
    differences = torch.cat([torch.where(counts, diagonal, LAST) for diagonal in diagonals], dim=-1).sort(dim=-1).values
    small = (reference.SMALL_DIFFERENCES * 2 * _count(counts).double()).round().clamp(min=1).long()
    is_small = torch.arange(differences.shape[-1]) < small
    mean = (torch.where(is_small, differences, 0).double().sum(dim=-1, keepdim=True) / small).float()
    smallest = torch.where(differences > 0, differences, LAST).amin(dim=-1, keepdim=True)
    return torch.maximum(
        mean / reference.MEAN_SMALL_DIFFERENCE, reference.ROUNDING_NOISE * smallest * (smallest < LAST)
    )
