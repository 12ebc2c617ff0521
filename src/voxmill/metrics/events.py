"""A head's predictions beside its truths, and their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxmill.metrics.definition import ERROR, Definition
from voxmill.metrics.scorer import Scores

# The share of a Gaussian that lies within one standard deviation, and the quantiles at the ends of that interval.
ONE_SIGMA = math.erf(0.5**0.5)
LOW = (1 - ONE_SIGMA) / 2
HIGH = (1 + ONE_SIGMA) / 2
WEIGHTED = "weighted_"
_PLAIN = {
    "accuracy": Definition("accuracy", "The share of the events whose likeliest class is the true one."),
    "roc_auc": Definition(
        "area under the ROC curve",
        "The chance that an event of a class is rated higher for it than an event of another. Guessing gives 0.5.",
    ),
    "median_error": Definition(
        "bias",
        "The median of predicted minus true. For a head with log, all errors are those of log₁₀.",
        "Of either sign; nearer to 0 is better.",
    ),
    "median_absolute_error": Definition(
        "median absolute error", "Half of the predictions are nearer to the truth than this.", ERROR
    ),
    "interval_68": Definition("resolution", "Half the width of the interval that holds 68% of the errors.", ERROR),
    "coverage_68": Definition(
        "coverage",
        "The share of the events whose truth lies within their own predicted 68% interval, or cone for a direction.",
        "From 0 to 1; nearer to 0.68 is better.",
    ),
    "angular_error": Definition(
        "median angular error",
        "Half of the predicted directions are nearer to the true one than this angle.",
        "From 0 to 180 degrees; lower is better.",
    ),
    "angular_error_68": Definition(
        "68% angular error",
        "68% of the predicted directions are nearer to the true one than this angle.",
        "From 0 to 180 degrees; lower is better.",
    ),
}
DEFINITIONS = _PLAIN | {
    WEIGHTED + name: plain._replace(
        title=f"weighted {plain.title}", meaning=f"{plain.meaning} Each event counts by its weight."
    )
    for name, plain in _PLAIN.items()
}
Weights = np.ndarray | None
"""Each event's weight, or `None` if all count alike."""


@dataclass(frozen=True)
class ClassificationResult:
    """The predicted probabilities, of shape `(events, classes)`, beside the true classes."""

    probabilities: np.ndarray
    truth: np.ndarray
    """Each event's class, by its number."""
    names: Sequence[str]

    @property
    def right(self) -> np.ndarray:
        """Whether each event's likeliest class is its true one."""
        return self.probabilities.argmax(axis=1) == self.truth

    @property
    def faults(self) -> np.ndarray:
        """How wrong each prediction is: the probability that it gives to the wrong classes."""
        return 1 - self.probabilities[np.arange(len(self.truth)), self.truth]

    def confusion(self) -> np.ndarray:
        """Return the confusion matrix, with a row for each true class."""
        count = len(self.names)
        pairs = self.truth * count + self.probabilities.argmax(axis=1)
        return np.bincount(pairs, minlength=count**2).reshape(count, count)

    def curves(self, weights: Weights = None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the ROC curve of each class against the rest, where there are events of both."""
        weights = np.ones(len(self.truth)) if weights is None else weights
        curves = {}
        for number, name in enumerate(self.names):
            positive = self.truth == number
            if weights[positive].any() and weights[~positive].any():
                curves[name] = roc(self.probabilities[:, number], positive, weights)
        return curves

    def scores(self, weights: Weights = None) -> Scores:
        """Return the accuracy, and the mean area under the classes' ROC curves."""
        areas = [np.trapezoid(true, false) for false, true in self.curves(weights).values()]
        accuracy = float(np.average(self.right, weights=weights))
        return {"accuracy": accuracy, "roc_auc": float(np.mean(areas)) if areas else None}

    def trivial(self) -> "ClassificationResult":
        """Return the result of a baseline that ignores the events, and rates all classes alike."""
        return replace(self, probabilities=np.ones_like(self.probabilities))


@dataclass(frozen=True)
class RegressionResult:
    """The predicted values, with any uncertainties, beside the truths. For a head with `log`, all are logarithms."""

    values: np.ndarray
    truth: np.ndarray
    sigma: np.ndarray | None
    label: str

    @property
    def errors(self) -> np.ndarray:
        """Each event's prediction less its truth."""
        return self.values - self.truth

    @property
    def faults(self) -> np.ndarray:
        """How wrong each prediction is: its absolute error."""
        return np.abs(self.errors)

    @property
    def pulls(self) -> np.ndarray | None:
        """Each event's absolute error in its predicted standard deviations, if those are predicted."""
        return None if self.sigma is None else np.abs(self.errors) / self.sigma

    def scores(self, weights: Weights = None) -> Scores:
        """Return the median error and absolute error, half the central 68% interval, and any coverage."""
        low, median, high = _quantiles(self.errors, [LOW, 0.5, HIGH], weights)
        (median_absolute,) = _quantiles(self.faults, [0.5], weights)
        scores: Scores = {"median_error": median, "median_absolute_error": median_absolute}
        return scores | {"interval_68": (high - low) / 2} | _coverage(self.pulls, weights)

    def trivial(self) -> "RegressionResult":
        """Return the result of a baseline that ignores the events, and predicts the median."""
        return replace(self, values=np.full_like(self.values, np.median(self.truth)))


@dataclass(frozen=True)
class DirectionResult:
    """The predicted directions beside the true ones, as unit vectors."""

    directions: np.ndarray
    truth: np.ndarray
    radius: np.ndarray | None = None
    """The angle in degrees around each prediction that should hold the truth in 68% of the events."""

    @property
    def angles(self) -> np.ndarray:
        """Each event's angular error in degrees. Unlike the arc cosine, this formula is accurate for small angles."""
        apart, together = (np.linalg.norm(self.directions + sign * self.truth, axis=1) for sign in (-1, 1))
        return np.degrees(2 * np.arctan2(apart, together))

    faults = angles

    @property
    def pulls(self) -> np.ndarray | None:
        """Each event's angular error as a multiple of its predicted radius, if that is predicted."""
        return None if self.radius is None else self.angles / self.radius

    def scores(self, weights: Weights = None) -> Scores:
        """Return the median and the 68% quantile of the angular error, and any coverage."""
        median, of_most = _quantiles(self.angles, [0.5, ONE_SIGMA], weights)
        return {"angular_error": median, "angular_error_68": of_most, **_coverage(self.pulls, weights)}

    def trivial(self) -> "DirectionResult":
        """Return the result of a baseline that ignores the events, and predicts the mean direction."""
        mean = self.truth.mean(axis=0)
        return replace(self, directions=np.broadcast_to(mean / (np.linalg.norm(mean) or 1), self.truth.shape))


HeadResult = ClassificationResult | RegressionResult | DirectionResult


def all_scores(by_head: Mapping[str, HeadResult], weights: Weights = None) -> Scores:
    """Return the scores of all heads as `score/head`, and with weights that are not all 0, `weighted_score/head`."""
    scores = {f"{score}/{name}": value for name, result in by_head.items() for score, value in result.scores().items()}
    if weights is not None and weights.any():
        for name, result in by_head.items():
            scores |= {f"{WEIGHTED}{score}/{name}": value for score, value in result.scores(weights).items()}
    return scores


def roc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ROC curve: the shares of the negatives' weight, and of the positives', that pass each threshold.

    >>> curve = roc(np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, True, False, False]), np.ones(4))
    >>> [shares.tolist() for shares in curve]
    [[0.0, 0.0, 0.5, 1.0], [0.0, 0.5, 1.0, 1.0]]
    """
    order = np.argsort(-scores)
    ends = np.append(np.diff(scores[order]) != 0, True)
    sides = (weights * ~positive, weights * positive)
    false, true = (np.append(0, side[order].cumsum()[ends]) / side.sum() for side in sides)
    return false, true


def _quantiles(values: np.ndarray, shares: list[float], weights: Weights) -> list[float]:
    """Return quantiles. A weighted one is the least value at which that share of the weight is reached."""
    if weights is None:
        return np.quantile(values, shares).tolist()
    return np.quantile(values, shares, weights=weights, method="inverted_cdf").tolist()


def _coverage(pulls: np.ndarray | None, weights: Weights) -> Scores:
    return {} if pulls is None else {"coverage_68": float(np.average(pulls <= 1, weights=weights))}
