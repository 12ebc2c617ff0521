"""The definitions of all scores, and the rule of thumb that says whether a score is good."""

from typing import Literal

from voxmill.metrics import classes, events, instances, tracks
from voxmill.metrics.definition import Definition
from voxmill.metrics.scorer import cost

DEFINITIONS = instances.DEFINITIONS | classes.DEFINITIONS | tracks.DEFINITIONS | events.DEFINITIONS

Grade = Literal["good", "fair", "poor", "useless"]
GRADES: tuple[Grade, ...] = ("good", "fair", "poor", "useless")
# For each grade but the last, the share of the gap from a trivial result to a perfect one that a result must close.
LEAST_GAINS = (0.8, 0.5, 0.1)
GRADING = (
    "It says how much of the way the score has come from a result that ignores the data to a perfect one: "
    "{:.0%} for good, {:.0%} for fair and {:.0%} for poor."
).format(*LEAST_GAINS)
# A trivial result can be so nearly perfect, as on a crop of one object, that it is no yardstick.
LEAST_GAP = 0.1


def define(score: str, element: str = "voxel") -> Definition | None:
    """Return the definition of a score such as `dice` or `dice/nucleus`. One of a user's own task has none.

    >>> define("voxel_recall/nucleus", "pixel").meaning
    'The share of the labelled pixels that were predicted.'
    """
    definition = DEFINITIONS.get(score.partition("/")[0])
    if not definition:
        return None
    return definition._replace(
        title=definition.title.replace("voxel", element), meaning=definition.meaning.replace("voxel", element)
    )


def explain_grades(score: str) -> str:
    """Return what `grade` asks of a score, in words."""
    definition = define(score)
    if not definition or not definition.limits:
        return GRADING
    good, fair = definition.limits
    return f"{GRADING} Besides, a good {score} is at most {good:g}, and a fair one at most {fair:g}."


def gain(score: str, value: float, trivial: float | None) -> float:
    """Return the share of the gap from a result that ignores the data to a perfect one that a value closes.

    >>> gain("roc_auc/particle", 0.75, 0.5), gain("voi", 1.0, 4.0)
    (0.5, 0.75)
    """
    is_error = cost(score, 1) > 0
    if is_error:
        return 1 - value / trivial if trivial else float(value == 0)
    baseline = trivial if trivial is not None and trivial < 1 - LEAST_GAP else 0
    return (value - baseline) / (1 - baseline)


def grade(score: str, value: float, trivial: float | None) -> Grade:
    """Return how good the value of a score that ranks runs is, beside that of a result which ignores the data.

    >>> grade("dice", 0.9, 0.2), grade("dice", 0.55, 0.5), grade("dice", 0.0, 0.2), grade("voi", 0.9, 6.0)
    ('good', 'poor', 'useless', 'fair')
    """
    shortfall = sum(gain(score, value, trivial) < least for least in LEAST_GAINS)
    definition = define(score)
    if definition and definition.limits:
        shortfall = max(shortfall, sum(value > most for most in definition.limits))
    return GRADES[shortfall]
