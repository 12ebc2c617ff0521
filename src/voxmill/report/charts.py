"""The report's charts: curves of the loss and the validation score, and each swept setting against that score."""

import io
import math
import statistics
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from voxmill.pipeline.sweep import apart_from_seed, as_text
from voxmill.report.ranking import RankedRun

# The most points in a curve.
POINTS = 150
LEGEND_COLUMNS = 3
COLUMNS = 3
MOST_VALUES = 6
LONGEST_LABEL = 18


def draw_curves(histories: dict[str, pd.DataFrame], ranking: str) -> bytes:
    """Return a PNG of each run's training loss, averaged over stretches of iterations, and of its validation."""
    titles = {"loss": "training loss", "validation_loss": "validation loss"}
    if any(f"validation_{ranking}" in history for history in histories.values()):
        titles[f"validation_{ranking}"] = f"validation {ranking}"
    figure = Figure(figsize=(11, 4.2))
    # Fixed margins, since finding them would draw the figure twice.
    bottom = 0.13 + 0.045 * math.ceil(len(histories) / LEGEND_COLUMNS)
    margins = {"left": 0.06, "right": 0.985, "top": 0.93, "bottom": bottom, "wspace": 0.2}
    panels = figure.subplots(1, len(titles), sharex=True, gridspec_kw=margins)
    panels[1].sharey(panels[0])
    for axes, (column, title) in zip(panels, titles.items()):
        for history in histories.values():
            points = history.reindex(columns=["iteration", column]).dropna()
            means = points.groupby(np.arange(len(points)) * POINTS // max(len(points), 1)).mean()
            axes.plot(means["iteration"], means[column], linewidth=1.2, marker="." if len(means) < 40 else None)
        axes.set(title=title, xlabel="iteration")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    # One wild run must not flatten the others.
    ceiling = 1.2 * float(np.median([history["loss"].iloc[0] for history in histories.values()]))
    has_negative_loss = any(history["loss"].min() < 0 for history in histories.values())
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(low if has_negative_loss else 0, min(high, ceiling) if ceiling > 0 else high)
    figure.legend(panels[0].lines, histories, loc="lower center", ncols=LEGEND_COLUMNS, fontsize=8, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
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
    known = [(apart_from_seed(entry.run.swept), score) for entry, score in zip(entries, scores) if score is not None]
    if not known:
        return []
    effects = []
    for name in known[0][0]:
        values = [swept[name] for swept, _ in known]
        if len(set(map(as_text, values))) > 1:
            effects.append(Effect(name, values, [score for _, score in known]))
    return effects


def draw_effects(effects: list[Effect], label: str) -> bytes:
    """Return a PNG with a panel for each effect. `label` names the score."""
    columns = min(len(effects), COLUMNS)
    rows = -(-len(effects) // COLUMNS)
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(0.5 + 3.5 * columns, 3.2 * rows), layout="constrained")
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, effect in zip(panels.flat, effects):
            _draw(axes, effect)
        for axes in panels.flat:
            axes.set_visible(axes.has_data())
        for axes in panels[:, 0]:
            axes.set_ylabel(label)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def _draw(axes: Axes, effect: Effect) -> None:
    axes.set_xlabel(effect.setting)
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
