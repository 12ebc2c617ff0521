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
DEFINITIONS = {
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
        "The share of the events whose truth lies within their own predicted 68% interval.",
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

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the ROC curve of each class against the rest, where there are events of both."""
        curves = {}
        for number, name in enumerate(self.names):
            positive = self.truth == number
            if 0 < positive.mean() < 1:
                curves[name] = roc(self.probabilities[:, number], positive)
        return curves

    def scores(self) -> Scores:
        """Return the accuracy, and the mean area under the classes' ROC curves."""
        areas = [np.trapezoid(true, false) for false, true in self.curves().values()]
        return {"accuracy": float(self.right.mean()), "roc_auc": float(np.mean(areas)) if areas else None}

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
    def pulls(self) -> np.ndarray:
        """Each event's absolute error, in its predicted standard deviations."""
        assert self.sigma is not None
        return np.abs(self.errors) / self.sigma

    def scores(self) -> Scores:
        """Return the median error and absolute error, half the central 68% interval, and any coverage."""
        low, median, high = np.quantile(self.errors, [LOW, 0.5, HIGH]).tolist()
        scores: Scores = {"median_error": median, "median_absolute_error": float(np.median(np.abs(self.errors)))}
        scores["interval_68"] = (high - low) / 2
        return scores if self.sigma is None else scores | {"coverage_68": float((self.pulls <= 1).mean())}

    def trivial(self) -> "RegressionResult":
        """Return the result of a baseline that ignores the events, and predicts the median."""
        return replace(self, values=np.full_like(self.values, np.median(self.truth)))


@dataclass(frozen=True)
class DirectionResult:
    """The predicted directions beside the true ones, as unit vectors."""

    directions: np.ndarray
    truth: np.ndarray

    @property
    def angles(self) -> np.ndarray:
        """Each event's angular error in degrees. Unlike the arc cosine, this formula is accurate for small angles."""
        apart, together = (np.linalg.norm(self.directions + sign * self.truth, axis=1) for sign in (-1, 1))
        return np.degrees(2 * np.arctan2(apart, together))

    faults = angles

    def scores(self) -> Scores:
        """Return the median and the 68% quantile of the angular error."""
        return dict(zip(("angular_error", "angular_error_68"), np.quantile(self.angles, [0.5, ONE_SIGMA]).tolist()))

    def trivial(self) -> "DirectionResult":
        """Return the result of a baseline that ignores the events, and predicts the mean direction."""
        mean = self.truth.mean(axis=0)
        return replace(self, directions=np.broadcast_to(mean / (np.linalg.norm(mean) or 1), self.truth.shape))


HeadResult = ClassificationResult | RegressionResult | DirectionResult


def all_scores(by_head: Mapping[str, HeadResult]) -> Scores:
    """Return the scores of all heads, each as `score/head`."""
    return {f"{score}/{name}": value for name, result in by_head.items() for score, value in result.scores().items()}


def roc(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ROC curve: the shares of the negatives, and of the positives, that pass each threshold.

    >>> [shares.tolist() for shares in roc(np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, True, False, False]))]
    [[0.0, 0.0, 0.5, 1.0], [0.0, 0.5, 1.0, 1.0]]
    """
    order = np.argsort(-scores)
    ends = np.append(np.diff(scores[order]) != 0, True)
    false, true = (np.append(0, side[order].cumsum()[ends]) / side.sum() for side in (~positive, positive))
    return false, true
