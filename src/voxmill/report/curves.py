"""Loss curves."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

POINTS = 150


def draw_curves(histories: dict[str, list[dict[str, float]]]) -> bytes:
    """A PNG of each run's training loss, averaged over stretches of iterations, and validation loss."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, column, title in zip(panels, ("loss", "validation_loss"), ("training loss", "validation loss")):
        for name, rows in histories.items():
            points = np.array([(row["iteration"], row[column]) for row in rows if column in row]).reshape(-1, 2)
            stretches = np.array_split(points, min(len(points), POINTS)) if len(points) else []
            means = np.array([stretch.mean(axis=0) for stretch in stretches]).reshape(-1, 2)
            axes.plot(*means.T, label=name, linewidth=1.2, marker="." if len(means) < 40 else None)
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
    panels[1].legend(fontsize=8, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
