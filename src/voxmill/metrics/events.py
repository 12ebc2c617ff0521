"""A head's predictions beside its truths, and their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxmill.metrics.scorer import Scores

ONE_SIGMA = math.erf(0.5**0.5)
LOW = (1 - ONE_SIGMA) / 2
HIGH = (1 + ONE_SIGMA) / 2


@dataclass(frozen=True)
class ClassificationResult:
    probabilities: np.ndarray
    truth: np.ndarray
    """Each event's class, by its number."""
    names: Sequence[str]

    @property
    def right(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1) == self.truth

    @property
    def faults(self) -> np.ndarray:
        return 1 - self.probabilities[np.arange(len(self.truth)), self.truth]

    def confusion(self) -> np.ndarray:
        """A row for each true class."""
        count = len(self.names)
        pairs = self.truth * count + self.probabilities.argmax(axis=1)
        return np.bincount(pairs, minlength=count**2).reshape(count, count)

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The ROC of each class against the rest, where there are both."""
        sides = {number: self.truth == number for number in range(len(self.names))}
        return {self.names[n]: roc(self.probabilities[:, n], own) for n, own in sides.items() if 0 < own.mean() < 1}

    def scores(self) -> Scores:
        areas = [np.trapezoid(true, false) for false, true in self.curves().values()]
        return {"accuracy": float(self.right.mean()), "roc_auc": float(np.mean(areas)) if areas else None}

    def trivial(self) -> "ClassificationResult":
        """Return the outcome of a prediction that ignores the events, as those of the other heads do."""
        return replace(self, probabilities=np.ones_like(self.probabilities))


@dataclass(frozen=True)
class RegressionResult:
    """For a head with a logarithm, all are of that."""

    values: np.ndarray
    truth: np.ndarray
    sigma: np.ndarray | None
    label: str

    @property
    def errors(self) -> np.ndarray:
        return self.values - self.truth

    @property
    def faults(self) -> np.ndarray:
        return np.abs(self.errors)

    @property
    def pulls(self) -> np.ndarray:
        assert self.sigma is not None
        return np.abs(self.errors) / self.sigma

    def scores(self) -> Scores:
        low, median, high = np.quantile(self.errors, [LOW, 0.5, HIGH]).tolist()
        found: Scores = {"median_error": median, "median_absolute_error": float(np.median(np.abs(self.errors)))}
        found["interval_68"] = (high - low) / 2
        return found if self.sigma is None else found | {"coverage_68": float((self.pulls <= 1).mean())}

    def trivial(self) -> "RegressionResult":
        return replace(self, values=np.full_like(self.values, np.median(self.truth)))


@dataclass(frozen=True)
class DirectionResult:
    """Unit vectors."""

    directions: np.ndarray
    truth: np.ndarray

    @property
    def angles(self) -> np.ndarray:
        """In degrees. Unlike the arc cosine, this is accurate for small ones."""
        apart, together = (np.linalg.norm(self.directions + sign * self.truth, axis=1) for sign in (-1, 1))
        return np.degrees(2 * np.arctan2(apart, together))

    faults = angles

    def scores(self) -> Scores:
        return dict(zip(("angular_error", "angular_error_68"), np.quantile(self.angles, [0.5, ONE_SIGMA]).tolist()))

    def trivial(self) -> "DirectionResult":
        mean = self.truth.mean(axis=0)
        return replace(self, directions=np.broadcast_to(mean / (np.linalg.norm(mean) or 1), self.truth.shape))


HeadResult = ClassificationResult | RegressionResult | DirectionResult


def all_scores(by_head: Mapping[str, HeadResult]) -> Scores:
    return {f"{score}/{name}": value for name, own in by_head.items() for score, value in own.scores().items()}


def roc(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the negatives and of the positives that pass each threshold.

    >>> [shares.tolist() for shares in roc(np.array([0.9, 0.5, 0.5, 0.1]), np.array([True, True, False, False]))]
    [[0.0, 0.0, 0.5, 1.0], [0.0, 0.5, 1.0, 1.0]]
    """
    order = np.argsort(-scores)
    ends = np.append(np.diff(scores[order]) != 0, True)
    false, true = (np.append(0, side[order].cumsum()[ends]) / side.sum() for side in (~positive, positive))
    return false, true
