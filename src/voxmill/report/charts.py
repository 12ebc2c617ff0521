"""The report's charts: curves of the loss and the validation score, and each swept setting against that score."""

import io
import statistics
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from voxmill.pipeline.sweep import as_text, without_repeats
from voxmill.report.ranking import RankedRun

# The most points in a curve.
POINTS = 150
# Each chart is a picture of its own, so that the page can put them side by side or below one another.
INCHES = (4, 3.2)
DPI = 150
COLOURS = [to_hex(colour) for colour in TABLEAU_COLORS]
MOST_VALUES = 6
LONGEST_LABEL = 18


def draw_curves(histories: dict[str, pd.DataFrame], ranking: str) -> dict[str, bytes]:
    """Return by title the PNGs of the runs' training loss, averaged over stretches of iterations, and validation."""
    titles = {"loss": "training loss", "validation_loss": "validation loss"}
    if any(f"validation_{ranking}" in history for history in histories.values()):
        titles[f"validation_{ranking}"] = f"validation {ranking}"
    charts = {}
    for column, title in titles.items():
        figure = Figure(figsize=INCHES)
        # Fixed margins, since finding them would draw the figure twice.
        axes = figure.subplots(gridspec_kw={"left": 0.16, "right": 0.95, "top": 0.97, "bottom": 0.15})
        for history, colour in zip(histories.values(), COLOURS):
            points = history.reindex(columns=["iteration", column]).dropna()
            means = points.groupby(np.arange(len(points)) * POINTS // max(len(points), 1)).mean()
            marker = "." if len(means) < 40 else None
            axes.plot(means["iteration"], means[column], color=colour, linewidth=1.2, marker=marker)
        axes.set_xlabel("iteration")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if column in ("loss", "validation_loss"):
            _limit_loss(axes, list(histories.values()))
        charts[title] = _as_png(figure)
    return charts


def _limit_loss(axes: Axes, histories: list[pd.DataFrame]) -> None:
    """Start the axis at 0, and end it so that one wild run does not flatten the others."""
    ceiling = 1.2 * float(np.median([history["loss"].iloc[0] for history in histories]))
    has_negative_loss = any(history["loss"].min() < 0 for history in histories)
    low, high = axes.get_ylim()
    axes.set_ylim(low if has_negative_loss else 0, min(high, ceiling) if ceiling > max(low, 0) else high)


def _as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=DPI)
    return picture.getvalue()


class Effect(NamedTuple):
    """The value of one swept setting in each run, and the runs' validation scores."""

    setting: str
    values: list[Any]
    scores: list[float]

    @property
    def means(self) -> dict[str, float]:
        """The mean score for each value, in the sweep's order. It is empty if the values are many different numbers."""
        by_value: dict[str, list[float]] = {}
        for value, score in zip(self.values, self.scores):
            by_value.setdefault(as_text(value), []).append(score)
        is_continuous = len(by_value) > MOST_VALUES or len(by_value) == len(self.values) > 3
        if is_continuous and all(type(value) in (int, float) for value in self.values):
            return {}
        return {text: statistics.fmean(scores) for text, scores in by_value.items()}


def find_effects(entries: list[RankedRun]) -> list[Effect]:
    """Return the effect of each setting that varies. With halving, it is at the first rung, which has all runs."""
    scores = [entry.rungs[min(entry.rungs)] if entry.rungs else entry.score for entry in entries]
    known = [(without_repeats(entry.run.swept), score) for entry, score in zip(entries, scores) if score is not None]
    if not known:
        return []
    effects = []
    for name in known[0][0]:
        # A first network of auto-context has a swept setting that other runs may lack.
        having = [(swept[name], score) for swept, score in known if name in swept]
        values = [value for value, _ in having]
        if len(set(map(as_text, values))) > 1:
            effects.append(Effect(name, values, [score for _, score in having]))
    return effects


def draw_effects(effects: list[Effect], label: str) -> dict[str, bytes]:
    """Return a PNG for each effect, by its setting. `label` names the score."""
    charts = {}
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        for effect in effects:
            figure = Figure(figsize=INCHES, layout="constrained")
            axes = figure.subplots()
            _draw(axes, effect)
            axes.set_ylabel(label)
            charts[effect.setting] = _as_png(figure)
    return charts


def _draw(axes: Axes, effect: Effect) -> None:
    axes.grid(alpha=0.3)
    means = effect.means
    if not means:
        axes.plot(effect.values, effect.scores, "o", alpha=0.6)
        if 0 < 8 * min(effect.values) < max(effect.values):
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        return
    texts = list(means)
    axes.plot([texts.index(as_text(value)) for value in effect.values], effect.scores, "o", alpha=0.5)
    axes.plot(list(means.values()), "_", color="black", markersize=26, markeredgewidth=2)
    labels = [text if len(text) <= LONGEST_LABEL else f"…{text[-LONGEST_LABEL:]}" for text in texts]
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 30 else {}
    axes.set_xticks(range(len(texts)), labels, **slanted)
    axes.set_xlim(-0.5, len(texts) - 0.5)
