"""Curves of the loss and of the validation score."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

POINTS = 150


def draw_curves(histories: dict[str, list[dict[str, float]]], ranking: str) -> bytes:
    """A PNG of each run's training loss, averaged over stretches of iterations, and of its validation."""
    columns = ["loss", "validation_loss", f"validation_{ranking}"]
    if not any(columns[2] in row for rows in histories.values() for row in rows):
        columns.pop()
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True)
    panels[1].sharey(panels[0])
    for axes, column, title in zip(panels, columns, ("training loss", "validation loss", f"validation {ranking}")):
        for rows in histories.values():
            points = np.array([(row["iteration"], row[column]) for row in rows if column in row]).reshape(-1, 2)
            stretches = np.array_split(points, min(len(points), POINTS)) if len(points) else []
            means = np.array([stretch.mean(axis=0) for stretch in stretches]).reshape(-1, 2)
            axes.plot(*means.T, linewidth=1.2, marker="." if len(means) < 40 else None)
        axes.set(title=title, xlabel="iteration")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    # One wild run must not flatten the others.
    starts = [rows[0]["loss"] for rows in histories.values()]
    low, high = panels[0].get_ylim()
    ceiling = 1.2 * float(np.median(starts))
    negative = any(row["loss"] < 0 for rows in histories.values() for row in rows)
    panels[0].set_ylim(low if negative else 0, min(high, ceiling) if ceiling > 0 else high)
    figure.legend(panels[0].lines, histories, loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
