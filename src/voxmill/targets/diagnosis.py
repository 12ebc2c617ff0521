"""Signs that labels are not what a task takes them for. Each function looks at a part of one image."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import label

from voxmill.volumes.ids import Overlaps, ranked

# The largest values of the usual types, which programs use for "nothing". CREMI reserves the last three of 64 bits.
FILL_VALUES = (2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 3, 2**64 - 2, 2**64 - 1)
# A piece is a speck if it is under a tenth of its id's largest piece. That limit is held within these voxel counts.
SPECK = 4
NO_SPECK = 30


def surrounding_value(labels: np.ndarray, known: np.ndarray) -> int | None:
    """Return the value other than 0 that lies around all objects like a background, if there is one."""
    values, sizes = np.unique(labels[known], return_counts=True)
    value = int(values[sizes.argmax()])
    size = sizes.max()
    is_value = labels == value
    if not value or size < 0.3 * sizes.sum() or _border(is_value).mean() < 0.5:
        return None
    if value in FILL_VALUES and size > 0.5 * sizes.sum():
        return value
    pieces = label(np.where(is_value, 0, ranked(labels) + 1))
    others = np.bincount(pieces.ravel())
    is_enclosed = (others >= SPECK) & ~np.isin(np.arange(len(others)), [0, *np.unique(_border(pieces))])
    differ = labels[..., 1:] != labels[..., :-1]
    on_value = differ & (is_value[..., 1:] | is_value[..., :-1])
    encloses = is_enclosed.sum() >= 2 and size > 5 * others[1:].max() and on_value.sum() > 0.7 * differ.sum()
    return value if encloses else None


def _border(values: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of all planes."""
    return np.concatenate([values[..., [0, -1], :].ravel(), values[..., [0, -1]].ravel()])


def count_pieces(labels: np.ndarray, known: np.ndarray) -> tuple[int, int]:
    """Return how many ids have known voxels, and in how many separate pieces they lie, without specks."""
    pieces = label(ranked(labels))
    overlaps = Overlaps.of(labels, pieces)
    overlaps = overlaps.where((overlaps.truth != 0) & np.isin(overlaps.found, pieces[known]))
    ids, id_of_piece = np.unique(overlaps.truth, return_inverse=True)
    largest = np.zeros(len(ids), np.int64)
    np.maximum.at(largest, id_of_piece, overlaps.voxels)
    least = np.clip(largest // 10, SPECK, NO_SPECK)
    return len(ids), int(np.count_nonzero(overlaps.voxels >= least[id_of_piece]))


def count_switches(stack: np.ndarray) -> tuple[int, int]:
    """Return how many objects lie in the same place in the next section or frame, and how many change their id."""
    matches = switches = 0
    for plane, following in itertools.pairwise(stack):
        overlaps = Overlaps.of(plane, following)
        same_place = overlaps.where((overlaps.truth != 0) & (overlaps.found != 0) & (overlaps.ious() > 0.5))
        matches += len(same_place.truth)
        switches += int(np.count_nonzero(same_place.truth != same_place.found))
    return matches, switches


class LookAlikes(NamedTuple):
    """The number of labelled objects in a plane, and of unlabelled ones that look like them."""

    labelled: int
    unlabelled: int


class Plane:
    """One labelled plane, with the smoothed channel of raw in which its objects stand out most."""

    def __init__(self, raw: np.ndarray, labels: np.ndarray, known: np.ndarray) -> None:
        self.ids = ranked(labels)
        self.known = known
        self.inside = labels != 0
        distances = ndimage.distance_transform_edt(~self.inside)
        self.rim = known & (distances > 1) & (distances <= 4)
        self.outline = known & (distances == 1)
        self.far = known & (distances > 4)
        self.outside = known & (distances > 1)
        self.smooth = max(map(_smoothed, raw), key=self._separation)

    @property
    def can_be_judged(self) -> bool:
        """Whether the plane has both objects and a known rim around them."""
        return bool(self.rim.any() and self.inside.any())

    def count_look_alikes(self, explained: np.ndarray) -> "LookAlikes":
        """Count what a threshold finds besides the labelled objects, if it finds enough of those to be trusted.

        Where `explained` is true, nothing counts: an object of a nearby section shines through there.
        """
        inner = np.median(self.smooth[self.inside])
        outer = np.median(self.smooth[self.rim])
        likeness = (self.smooth - outer) / ((inner - outer) or np.inf)
        pieces, count = ndimage.label(likeness > 0.5)
        overlaps = Overlaps.of(self.ids, pieces)
        labelled = int(self.ids.max())
        matched = overlaps.found[(overlaps.truth != 0) & (overlaps.found != 0) & (overlaps.ious() > 0.5)]
        if 3 * len(matched) < labelled:
            return LookAlikes(labelled, 0)

        areas = np.bincount(pieces.ravel(), minlength=count + 1)

        def mean_in_pieces(values: np.ndarray) -> np.ndarray:
            return np.bincount(pieces.ravel(), values.ravel(), count + 1) / np.maximum(areas, 1)

        usual_area = np.median(areas[matched])
        is_alike = (areas > usual_area / 3) & (areas < usual_area * 3) & (mean_in_pieces(likeness) > 0.75)
        is_free = (mean_in_pieces(explained | self.inside) < 0.1) & (mean_in_pieces(self.known) > 0.9)
        return LookAlikes(labelled, int(np.count_nonzero((is_alike & is_free)[1:])))

    def lies_in_tissue(self) -> bool:
        """Return whether much of the rest looks like the objects, and is crossed by lines like their outlines.

        That is so where only some cells of a dense tissue are labelled.
        """
        if self.far.sum() < 0.25 * self.known.sum() or not self.outline.any():
            return False
        inner, outline, rest = (np.median(self.smooth[where]) for where in (self.inside, self.outline, self.far))
        spread = 1.5 * np.median(np.abs(self.smooth[self.inside] - inner))
        if abs(inner - outline) <= 0.5 * spread or abs(inner - rest) > 0.6 * abs(inner - outline):
            return False
        is_like_outline = (self.smooth - inner) / (outline - inner) > 1
        return bool(is_like_outline[self.far].mean() > max(0.05, 0.6 * is_like_outline[self.inside].mean()))

    def has_markers(self, of_any_size: bool) -> bool:
        """Return whether the labels are dots within larger objects, so that raw shows no edge where they end.

        They must also be of one size or, with `of_any_size`, stand out from the rest of the plane.
        """
        if self.inside.sum() > 0.2 * self.known.sum():
            return False
        inner, rim, rest = (np.median(self.smooth[where]) for where in (self.inside, self.rim, self.outside))
        noise = 1.5 * np.median(np.abs(self.smooth[self.outside] - rest))
        areas = np.bincount(self.ids.ravel())[1:]
        lower, middle, upper = np.percentile(areas, [25, 50, 75])
        stands_out = abs(inner - rest) > 3 * noise
        is_uniform = len(areas) >= 5 and upper - lower <= 0.1 * middle
        if stands_out:
            return bool(abs(inner - rim) < 0.25 * abs(inner - rest) and (is_uniform or of_any_size))
        return bool(of_any_size and is_uniform and abs(inner - rim) < noise)

    def _separation(self, channel: np.ndarray) -> float:
        """Return how far the objects differ from their rims in a channel, in its standard deviations."""
        if not self.can_be_judged or not channel.std():
            return 0
        return float(abs(channel[self.inside].mean() - channel[self.rim].mean()) / channel.std())


def remaining_contrast(raw: np.ndarray, beyond: np.ndarray, inside: np.ndarray) -> float | None:
    """Return the share of their contrast that the objects of a plane keep in the plane `beyond`.

    Both have a channel axis. The result is `None` if the objects stand out in no channel.
    """
    has_surroundings = inside.mean() < 0.7
    if not has_surroundings:
        return None
    shares = []
    for here, there in zip(raw.astype(np.float64), beyond):
        around = here[~inside]
        contrast = here[inside].mean() - around.mean()
        if abs(contrast) > around.std():
            shares.append(float((there[inside].mean() - around.mean()) / contrast))
    return min(shares, default=None)


def _smoothed(channel: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(channel.astype(np.float64), 1)
