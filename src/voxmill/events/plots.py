"""Pictures of single events, and figures of how well each head of a network did on a dataset.

The stages `preview` and `drawing` are here too.
"""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from voxmill.events.context import EventContext
from voxmill.events.dataset import open_rows
from voxmill.events.readings import HitReading, Reading
from voxmill.io import store
from voxmill.metrics.events import (
    HIGH,
    LOW,
    ONE_SIGMA,
    ClassificationResult,
    DirectionResult,
    HeadResult,
    RegressionResult,
)
from voxmill.report.panels import PanelPlace, PanelRow, PictureLayout, save_figure
from voxmill.sampling.batch import EventLocation
from voxmill.sampling.hit_lists import HitArrays

# The side of one view of an event.
INCHES = 1.9
# The width of the text beside the views, as a multiple of that side.
TEXT = 2.2
# The width and height of one figure of a head, and the shares of those at which its axes lie.
CELL_INCHES = (4, 3.5)
CELL_MARGINS = {"left": 0.22, "right": 0.92, "bottom": 0.21, "top": 0.91}
# The most bins of energy in a figure, and the fewest events in each.
MOST_BINS = 12
LEAST_IN_A_BIN = 8
# With more classes than this, a figure has no counts and no legend.
MOST_LABELLED = 10
CURVE_POINTS = 2000
# The number of events in a preview.
EVENTS = 8
# What the figures of each kind of head show.
CAPTIONS = {
    ClassificationResult: "In the confusion matrix, right answers lie on the diagonal. The nearer a ROC curve comes to "
    "the top left corner, the better that class is told from the rest.",
    RegressionResult: "Exact predictions lie on the grey diagonal. If the head predicts its uncertainty, that is "
    "honest where the calibration curve follows the diagonal too.",
    DirectionResult: "The angle is that between the predicted and the true direction, so smaller is better. If the "
    "head predicts its uncertainty, that is honest where narrow and wide regions alike lie on the grey line.",
}
log = logging.getLogger(__name__)


class Event(NamedTuple):
    """One event to draw: where it is from, the arrays of its inputs, and the lines of text beside them."""

    place: EventLocation
    arrays: dict[str, np.ndarray]
    lines: list[str]


class Scatter(NamedTuple):
    """A view of an event's hits: where each is drawn, and the value that colours it."""

    across: np.ndarray
    up: np.ndarray
    colours: np.ndarray


class Energies(NamedTuple):
    """The column that results are plotted against, usually the true energy: its name and each event's value."""

    name: str
    values: np.ndarray


def preview(context: EventContext) -> list[Path]:
    """Draw a run's first events as the network will get them, before any training, and return the picture's path."""
    batch = open_rows(context, range(EVENTS))[1]
    picture = context.plan.paths.preview(context.run.name)
    events = []
    for number, place in enumerate(batch.places):
        assert isinstance(place, EventLocation)
        arrays = {name: array[number] for name, array in batch.arrays.items()}
        events.append(Event(place, arrays, context.settings.task.in_words(arrays["target"], None, {})))
    draw_events(picture, events, context.run.readings)
    log.info("its first events are in %s", picture)
    return [picture]


def drawing(context: EventContext, picture: Path, snapshot: Path, title: str) -> None:
    """Draw a stored snapshot of a training event."""
    group: Any = store.open_group(snapshot)
    arrays = {name: array[...] for name, array in group["volumes"].arrays()}
    place = EventLocation(*(group.attrs[name] for name in ("dataset", "item", "row")))
    lines = context.settings.task.in_words(arrays["target"], arrays["prediction"], {})
    draw_events(picture, [Event(place, arrays, lines)], context.run.readings, title)


def draw_events(path: Path, events: Sequence[Event], readings: Mapping[str, Reading], title: str = "") -> None:
    """Draw a row for each event: its inputs as the network gets them, summed over their channels, and its text."""
    rows = [list(_views(event, readings)) for event in events]
    widths = [1] * len(rows[0]) + [TEXT]
    texts = [_caption(event, readings) for event in events]
    height = max(INCHES, 0.17 * texts[0].count("\n") + 0.5)
    title_height = 0.3 if title else 0
    figure = Figure(figsize=(INCHES * sum(widths), height * len(rows) + title_height))
    spacing = _spacing(figure, left=0.5, top=0.25 + title_height, bottom=0.3, wspace=0.25, hspace=0.4)
    grid = figure.subplots(len(rows), len(widths), squeeze=False, width_ratios=widths, gridspec_kw=spacing)
    for text, views, (*panels, words) in zip(texts, rows, grid):
        for axes, (name, view) in zip(panels, views):
            if isinstance(view, Scatter):
                axes.scatter(view.across, view.up, s=6, c=view.colours, linewidths=0)
            elif view.ndim == 1:
                axes.stairs(view)
            else:
                axes.imshow(view, cmap="RdBu_r", norm=CenteredNorm(), origin="lower", aspect="auto")
            axes.set_title(name, fontsize=9, parse_math=False)
            axes.tick_params(labelsize=7)
        words.text(0, 0.5, text, fontsize=9, va="center", parse_math=False, in_layout=False)
        words.set_axis_off()
    figure.suptitle(title, fontsize=10)
    explanation = "One training event as the network gets it, beside its truth and what the network predicted for it."
    save_figure(path, figure, PictureLayout(explanation, []))


def draw_outcomes(path: Path, outcomes: Mapping[str, HeadResult], energies: Energies | None) -> None:
    """Draw how well each head did on a dataset, in a row of up to three figures."""
    # Names of columns and classes stay text, whatever dollar signs they have.
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(3 * CELL_INCHES[0], len(outcomes) * CELL_INCHES[1]), dpi=120)
        layout = PictureLayout("How well each head did, in a row of figures for each.", [])
        cells = figure.subfigures(len(outcomes), 3, squeeze=False, wspace=0, hspace=0)
        for (name, outcome), row_cells in zip(outcomes.items(), cells):
            row = [cell.subplots(gridspec_kw=CELL_MARGINS) for cell in row_cells]
            if isinstance(outcome, ClassificationResult):
                _confusion(row[0], outcome)
                _roc(row[1], outcome)
                _against(row[2], energies, outcome.right, "accuracy")
            elif isinstance(outcome, RegressionResult):
                _correlation(row[0], outcome)
                _against(row[1], energies, outcome.errors, f"error in {outcome.label}")
                _calibration(row[2], outcome)
            else:
                _angles(row[0], outcome)
                _against(row[1], energies, outcome.angles, "angular error in degrees")
                _cone_coverage(row[2], outcome)
            places = []
            for cell, axes in zip(row_cells, row):
                axes.set_visible(axes.has_data())
                axes.set_title(f"{name}: {axes.get_title()}")
                if axes.has_data():
                    places.append(PanelPlace.of("", cell.bbox, figure))
            layout.rows.append(PanelRow(f"{name}: {CAPTIONS[type(outcome)]}", places))
        save_figure(path, figure, layout)


def _caption(event: Event, readings: Mapping[str, Reading]) -> str:
    """Return the text beside an event's views."""
    lines = [f"row {event.place.row} of {Path(event.place.item).name}"]
    for name, reading in readings.items():
        if isinstance(reading, HitReading):
            colours = "; later ones are yellow" if reading.time else ""
            lines.append(f"{name}: {event.arrays[HitArrays.of(name).mask].sum():,} hits, standardised{colours}")
    return "\n".join([*lines, "", *event.lines]).replace(", predicted", "\n    predicted")


def _views(event: Event, readings: Mapping[str, Reading]) -> Iterator[tuple[str, np.ndarray | Scatter]]:
    """Yield the titled views of all inputs of an event."""
    for name, reading in readings.items():
        if isinstance(reading, HitReading):
            yield from _hit_views(name, reading, event.arrays)
        else:
            yield from _image_views(name, event.arrays[name])


def _hit_views(name: str, reading: HitReading, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, Scatter]]:
    """Yield each column of the position against the next, and the last against time. Later hits are yellower."""
    hits = arrays[name][arrays[HitArrays.of(name).mask]]
    columns = dict(zip(reading.columns, hits.T))
    shown = reading.axes if len(reading.axes) > 1 else reading.columns[:2]
    order = columns[reading.time or reading.columns[0]].argsort().argsort()
    for across, up in list(itertools.pairwise(shown)) or [(shown[0], shown[0])]:
        yield f"{up} against {across}", Scatter(columns[across], columns[up], order)


def _image_views(name: str, image: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the titled views of an image: itself if it has one or two axes of space, or else its three projections."""
    summed = np.nan_to_num(image.sum(axis=0))
    if summed.ndim < 3:
        yield name, summed
        return
    for up, across in itertools.combinations(range(3), 2):
        yield f"{name}: axes {up} and {across}", summed.sum(axis=3 - up - across)


def _confusion(axes: Axes, outcome: ClassificationResult) -> None:
    """Draw the confusion matrix, shaded by the share of each true class."""
    counts = outcome.confusion()
    ticks = range(len(outcome.names))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title="confusion matrix", xlabel="predicted", ylabel="true")
    is_crowded = len(ticks) > 3
    axes.set_xticks(ticks, outcome.names, rotation=45 if is_crowded else 0, ha="right" if is_crowded else "center")
    axes.set_yticks(ticks, outcome.names)
    if len(counts) > MOST_LABELLED:
        return
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)


def _roc(axes: Axes, outcome: ClassificationResult) -> None:
    """Draw the ROC curve of each class against the rest."""
    curves = outcome.curves()
    for name, (false_positives, true_positives) in curves.items():
        kept = np.unique(np.linspace(0, len(false_positives) - 1, CURVE_POINTS).astype(int))
        axes.plot(
            false_positives[kept],
            true_positives[kept],
            label=f" {name} ({np.trapezoid(true_positives, false_positives):.3f})",
        )
    axes.set(
        title="ROC, each class against the rest", xlabel="share of the rest that passes", ylabel="share of the class"
    )
    if 0 < len(curves) <= MOST_LABELLED:
        axes.legend(title="area", frameon=False, loc="lower right")


def _correlation(axes: Axes, outcome: RegressionResult) -> None:
    """Draw a 2D histogram of the predicted values against the true ones."""
    low, high = np.quantile(np.concatenate([outcome.truth, outcome.values]), [0.001, 0.999])
    edges = np.linspace(low, high if high > low else low + 1, min(60, 5 + math.isqrt(len(outcome.truth))))
    counts = np.histogram2d(outcome.values, outcome.truth, [edges, edges])[0]
    mesh = axes.pcolormesh(edges, edges, np.ma.masked_equal(counts, 0), norm=LogNorm(1, max(counts.max(), 10)))
    axes.figure.colorbar(mesh, label="events", format="{x:g}").ax.yaxis.set_minor_formatter(NullFormatter())
    axes.axline((low, low), slope=1, color="grey", linewidth=0.8)
    axes.set(title="predicted against true", xlabel=f"true {outcome.label}", ylabel="predicted")


def _calibration(axes: Axes, outcome: RegressionResult) -> None:
    """Draw how often the predicted intervals hold the truth, if the head predicts its uncertainty."""
    if outcome.pulls is None:
        return
    sigmas = np.linspace(0, 3.5, 71)
    held = np.searchsorted(np.sort(outcome.pulls), sigmas, side="right") / len(outcome.truth)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    axes.plot([math.erf(sigma / 2**0.5) for sigma in sigmas], held)
    covered = (outcome.pulls <= 1).mean()
    axes.plot(ONE_SIGMA, covered, "o", label=f"68% intervals hold {covered:.1%}")
    axes.set(title="calibration", xlabel="share that an interval should hold", ylabel="share that it holds")
    axes.legend(frameon=False, loc="lower right")


def _cone_coverage(axes: Axes, outcome: DirectionResult) -> None:
    """Draw how often the predicted cones hold the truth, from the narrowest to the widest, if the head predicts any."""
    if outcome.radius is None or outcome.pulls is None:
        return
    is_covered = outcome.pulls <= 1
    bins = _equal_bins(outcome.radius.argsort())
    middles = [np.median(outcome.radius[events]) for events in bins]
    axes.axhline(ONE_SIGMA, color="grey", linewidth=0.8)
    label = f"68% regions hold {is_covered.mean():.1%}"
    axes.plot(middles, [is_covered[events].mean() for events in bins], "o-", label=label, clip_on=False)
    axes.set(title="calibration", xlabel="predicted radius in degrees", ylabel="share that it holds", ylim=(0, 1))
    axes.legend(frameon=False, loc="lower right")


def _equal_bins(ordered: np.ndarray) -> list[np.ndarray]:
    """Split the numbers of events into bins of equally many."""
    return np.array_split(ordered, min(max(len(ordered) // LEAST_IN_A_BIN, 1), MOST_BINS))


def _angles(axes: Axes, outcome: DirectionResult) -> None:
    """Draw a histogram of the angular errors."""
    angles = outcome.angles
    axes.hist(angles, min(60, 5 + math.isqrt(len(angles))), range=(0, np.quantile(angles, 0.99) or 1))
    axes.set(title="angular error", xlabel="degrees", ylabel="events")


def _against(axes: Axes, energies: Energies | None, values: np.ndarray, label: str) -> None:
    """Draw values against energy, in bins of equally many events.

    Boolean values are drawn as a share, and others as their median within the central 68%.
    """
    if not energies:
        return
    known = np.flatnonzero(np.isfinite(energies.values))
    if not known.size:
        return
    bins = _equal_bins(known[np.argsort(energies.values[known])])
    middles = np.array([np.median(energies.values[events]) for events in bins])
    if values.dtype == bool:
        axes.plot(middles, [values[events].mean() for events in bins], "o-", clip_on=False)
        axes.set_ylim(min(axes.get_ylim()[0], 0.9), 1)
    else:
        low, median, high = np.transpose([np.quantile(values[events], [LOW, 0.5, HIGH]) for events in bins])
        axes.plot(middles, median, "o-", label="median")
        axes.fill_between(middles, low, high, alpha=0.25, label="central 68%")
        axes.legend(frameon=False)
    if 0 < 20 * middles[0] < middles[-1]:
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    kind = "accuracy" if values.dtype == bool else "resolution"
    axes.set(title=f"{kind} against {energies.name}", xlabel=f"true {energies.name}", ylabel=label)
    axes.grid(alpha=0.3)


def _spacing(figure: Figure, left: float, top: float, bottom: float, **gaps: float) -> dict[str, float]:
    """Return a grid's spacing with those margins in inches. Letting matplotlib find them would draw it all twice."""
    width, height = figure.get_size_inches()
    return {"left": left / width, "right": 1 - 0.15 / width, "top": 1 - top / height, "bottom": bottom / height} | gaps
