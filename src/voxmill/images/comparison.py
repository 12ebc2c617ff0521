"""Pictures of a result beside its truth, in which matched objects share a colour and mistakes stand out.

All is judged within the section that is shown, as the person who looks at it would.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import hsv_to_rgb
from scipy import ndimage

from voxmill.images.findings import element_name, is_dense
from voxmill.images.plan import PlannedItem
from voxmill.images.plots import (
    Legend,
    Panel,
    class_legend,
    colour,
    colour_key,
    flat_section,
    merge_classes,
    paint,
    save_panels,
    stretched,
    views_of,
)
from voxmill.images.tune import comparable
from voxmill.metrics.counts import Fates, find_fates
from voxmill.metrics.instances import KINDS, mistakes
from voxmill.metrics.scorer import Layers
from voxmill.report.findings import percent
from voxmill.sampling.item import Item
from voxmill.tasks import ImageTask
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps, ranked
from voxmill.volumes.volume import Volume

# The colours of the kinds of mistake: blue, orange, yellow and magenta.
MARKS = ((0.1, 0.55, 1), (1, 0.45, 0), (1, 0.95, 0.2), (1, 0.25, 0.85))
# The colours of an object without a partner, and of one where nothing is labelled. Matches have hues far from red.
UNMATCHED = (0.95, 0.05, 0.05)
UNJUDGED = (0.75, 0.75, 0.75)
MATCHED_HUES = (0.14, 0.76)
# A panel's longer side in inches, and the pixels in an inch.
INCHES = 3.2
DPI = 160
# An outline grows by one pixel for each so many along the side of a section, so that it survives being scaled down.
SIDE_PER_OUTLINE = 256


class Section(NamedTuple):
    """One section of an item with its result. Each layer and the mask have the shape (y, x)."""

    grey: np.ndarray
    predicted: Layers
    truth: Layers
    """The layers of the classes that are annotated. Without labels, there are none."""
    judged: Layers
    """For those classes, what the labels can judge of the result."""
    known: np.ndarray


class Case(NamedTuple):
    """A section to draw, with where it lies and what is wrong in it."""

    name: str
    section: Section
    mistakes: str = ""


def compare_section(
    task: ImageTask, planned: PlannedItem, box: Box, raw: Volume, segmentation: Volume, labels: Item | None
) -> Section:
    """Read a box that is one section thick."""

    def flat(layers: Layers) -> Layers:
        return {name: flat_section(layer, box)[0] for name, layer in layers.items()}

    grey = stretched(flat_section(raw.read(box), box))
    predicted = task.layers(segmentation.read(box))
    if not labels:
        return Section(grey, flat(predicted), {}, {}, np.zeros(box.shape[-2:], bool))
    known = labels.mask.read(box)
    truth, judged = comparable(task, planned, box, task.truth(labels, box), predicted, known)
    return Section(grey, flat(predicted), flat(truth), flat(judged), flat_section(known, box)[0])


def rate_section(
    task: ImageTask, geometry: Geometry, truth: Layers, predicted: Layers, known: np.ndarray
) -> tuple[float, str]:
    """Return how wrong a section is, as a number that is 0 for no mistake and in words.

    Separate objects are rated by the number of mistakes. Regions and dense tissue are rated by the share of wrong
    voxels, among those that are labelled or predicted.
    """
    if _has_separate_objects(task, geometry):
        counts = Counter[str]()
        for name, layer in truth.items():
            fates = find_fates(Overlaps.of(layer * known, predicted[name] * known))
            counts.update({kind: len(ids) for kind, ids in _mistaken_ids(fates).items()})
        return float(counts.total()), ", ".join(f"{count} {kind}" for kind, count in counts.most_common() if count)
    wrong = np.count_nonzero(_wrong_voxels(task, geometry, truth, predicted, known))
    if not wrong:
        return 0.0, ""
    involved = np.count_nonzero(known & np.any([(truth[name] != 0) | (predicted[name] != 0) for name in truth], axis=0))
    share = float(wrong / involved)
    return share, f"{percent(share)} of the {element_name(geometry)}s wrong"


def draw_overlay(path: Path, task: ImageTask, geometry: Geometry, case: Case, prediction: np.ndarray) -> None:
    """Draw a section with its result and any truth, and what the network gave for it."""
    section = case.section
    views = views_of(task, prediction.reshape(-1, *section.known.shape), geometry)
    panels = _panels(task, geometry, section) + [(name, colour(view)) for name, view in views.items()]
    explanation = _explain(task, geometry, section)
    explanation += " Last comes the network's output, which the result is made of."
    if len(views.get("prediction", ())) > 1:
        key = colour_key(task.channel_names(geometry)[:3]).replace("\n", "; ")
        explanation += f" Its channels are {key}."
    legend = _legend(task, geometry, section)
    save_panels(path, [panels], [case.name], INCHES, legend=legend, explanation=explanation, dpi=DPI)


def draw_cases(path: Path, task: ImageTask, geometry: Geometry, cases: Sequence[Case]) -> None:
    """Draw a row for each case: the image, the result, the labels and the mistakes."""
    rows = [_panels(task, geometry, case.section) for case in cases]
    captions = [f"{case.name}:\n{case.mistakes}" for case in cases]
    first = cases[0].section
    legend = _legend(task, geometry, first)
    save_panels(path, rows, captions, INCHES, legend=legend, explanation=_explain(task, geometry, first), dpi=DPI)


def _has_separate_objects(task: ImageTask, geometry: Geometry) -> bool:
    return task.finds_objects and not is_dense(task, geometry)


def _panels(task: ImageTask, geometry: Geometry, section: Section) -> list[Panel]:
    grey = section.grey
    box = Box.of(section.known.shape)
    if not section.truth:
        return [("image", grey), ("result", paint(grey, merge_classes(section.predicted, task, box)))]
    if task.finds_objects:
        result, labels = paint_matches(section, is_dense(task, geometry))
    else:
        result = paint(grey, merge_classes(section.predicted, task, box))
        labels = paint(grey, merge_classes(section.truth, task, box))
    if _has_separate_objects(task, geometry):
        kinds = wrong_objects(section)
    else:
        kinds = _wrong_voxels(task, geometry, section.truth, section.judged, section.known)
    marked = np.where(kinds[..., None], 0.15 * grey + 0.85 * np.array(MARKS)[kinds.astype(int) - 1], 0.6 * grey)
    return [("image", grey), ("result", result), ("labels", labels), ("mistakes", marked)]


def paint_matches(section: Section, is_dense: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return RGB images of the predicted and of the true objects, in which the two of a match have the same colour."""
    grey = section.grey.mean(axis=-1, keepdims=True)
    result = np.repeat(0.6 * grey, 3, axis=-1)
    labels = result.copy()
    for name, layer in section.predicted.items():
        if name not in section.truth:
            _paint_objects(result, grey, ranked(layer), np.full(result.shape, UNJUDGED))
    matches_so_far = 0
    for name, layer in section.truth.items():
        true_ids = ranked(layer * section.known)
        predicted_ids = ranked(section.predicted[name])
        counts_here = true_ids != 0 if is_dense else section.known
        judged_ids = predicted_ids * (counts_here & (section.judged[name] != 0))
        fates = find_fates(Overlaps.of(true_ids, judged_ids))
        match_colours = _match_colours(matches_so_far + np.arange(len(fates.found)))
        matches_so_far += len(fates.found)

        true_colours = np.full((true_ids.max() + 1, 3), UNMATCHED)
        true_colours[fates.found] = match_colours
        _paint_objects(labels, grey, true_ids, true_colours[true_ids])
        predicted_colours = np.full((predicted_ids.max() + 1, 3), UNJUDGED)
        predicted_colours[np.unique(judged_ids)] = UNMATCHED
        predicted_colours[fates.partners] = match_colours
        _paint_objects(result, grey, predicted_ids, predicted_colours[predicted_ids])
    return result, labels


def _match_colours(numbers: np.ndarray) -> np.ndarray:
    lowest, highest = MATCHED_HUES
    hues = lowest + (highest - lowest) * (numbers * 0.618034 % 1)
    return hsv_to_rgb(np.stack([hues, 0.55 + 0.2 * (numbers % 3), np.ones(len(numbers))], axis=-1))


def _paint_objects(image: np.ndarray, grey: np.ndarray, ids: np.ndarray, colours: np.ndarray) -> None:
    """Tint the objects in an RGB image. Those without a partner get a white outline, which needs no colour vision."""
    inside = ids != 0
    image[inside] = (0.4 * grey + 0.6 * colours)[inside]
    is_unmatched = inside & (colours == UNMATCHED).all(axis=-1)
    unmatched_ids = ids * is_unmatched
    # The outline lies outside of an object, which may be only a few pixels wide.
    nearby = ndimage.maximum_filter(unmatched_ids, 1 + 2 * _outline_width(ids))
    image[nearby > unmatched_ids] = 1


def _outline_width(section: np.ndarray) -> int:
    return max(round(max(section.shape) / SIDE_PER_OUTLINE), 1)


def wrong_objects(section: Section) -> np.ndarray:
    """Return for each pixel the number of its object's kind of mistake in `KINDS`, from 1, or 0 if it has none."""
    kinds = np.zeros(section.known.shape, np.uint8)
    for name, layer in section.truth.items():
        true_ids = ranked(layer * section.known)
        predicted_ids = ranked(section.judged[name] * section.known)
        fates = find_fates(Overlaps.of(true_ids, predicted_ids))
        # An object with a poor outline is both missed and false. The false one is drawn last, so that both show.
        for number, (kind, ids) in enumerate(_mistaken_ids(fates).items(), start=1):
            kinds[np.isin(predicted_ids if kind == "false" else true_ids, ids)] = number
    grown = ndimage.maximum_filter(kinds, 2 * _outline_width(kinds) - 1)
    return np.where(kinds, kinds, grown)


def _mistaken_ids(fates: Fates) -> dict[str, np.ndarray]:
    """Return the ids with each kind of mistake, in the order of `KINDS`."""
    return dict(zip(KINDS, (fates.split, fates.merged, fates.missed, fates.false), strict=True))


def _wrong_voxels(
    task: ImageTask, geometry: Geometry, truth: Layers, predicted: Layers, known: np.ndarray
) -> np.ndarray:
    """Return the kind of mistake at each voxel, or 0 for none, over all classes that are annotated."""
    dense = is_dense(task, geometry)
    return np.max([mistakes(layer * known, predicted[name] * known, dense) for name, layer in truth.items()], axis=0)


def _legend(task: ImageTask, geometry: Geometry, section: Section) -> Legend:
    legend = class_legend(task)
    if not section.truth:
        return legend
    marks = dict(zip(KINDS, MARKS))
    if not task.finds_objects:
        return legend | {f"{kind} {element_name(geometry)}s": marks[kind] for kind in ("missed", "false")}
    if is_dense(task, geometry):
        del marks["false"]
    return {"no match": UNMATCHED} | marks


def _explain(task: ImageTask, geometry: Geometry, section: Section) -> str:
    """Return the caption that says how to read the panels."""
    element = element_name(geometry)
    if not section.truth:
        return f"The image and the result, with a colour for each {'object' if task.finds_objects else 'class'}."
    if not task.finds_objects:
        return (
            f"Each class has the same colour in the result and in the labels. The mistakes are labelled {element}s "
            f"that were missed, and predicted {element}s that are false."
        )
    text = (
        "An object that was found has the same colour in the result and in the labels. One without a match is red, "
        "with a white outline."
    )
    if is_dense(task, geometry):
        text += f" The mistakes are the {element}s that were split off their object, merged into another, or missed."
    else:
        text += " The panel of mistakes says what went wrong with each of those."
    if not section.known.all():
        text += " Grey objects lie where nothing is labelled, and are not judged."
    if geometry.ndim == 3:
        text += f" Objects are matched within this {'frame' if 't' in geometry.axes else 'section'} alone."
    return text
