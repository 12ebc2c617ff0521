"""What repeats over seeds say of a mean, by Student's t distribution."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95


def confidence_interval(values: Sequence[float]) -> float | None:
    """Half the width of the mean's confidence interval."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)) * math.sqrt(_variance_of_mean(values))


def welch_p_value(one: Sequence[float], other: Sequence[float]) -> float:
    """Of means so far apart if only the seeds differed, by Welch's test. Each side needs two values."""
    from scipy.special import stdtr

    gap, spreads = abs(statistics.fmean(one) - statistics.fmean(other)), [*map(_variance_of_mean, (one, other))]
    if not sum(spreads):
        return float(not gap)
    freedom = sum(spreads) ** 2 / sum(spread**2 / (len(own) - 1) for spread, own in zip(spreads, (one, other)))
    return 2 * float(stdtr(freedom, -gap / math.sqrt(sum(spreads))))


def _variance_of_mean(values: Sequence[float]) -> float:
    return statistics.variance(values) / len(values)
