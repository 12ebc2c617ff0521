"""Whether a run has learnt anything: its validation score against that of a result which ignores the data."""

import logging
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from voxmill.config.training import TrainingConfig
from voxmill.metrics.glossary import LEAST_GAP
from voxmill.metrics.scorer import cost
from voxmill.pipeline.context import JobContext

# A run must close this share of the gap between the trivial score and a perfect one.
LEAST_GAIN = 0.05
# A shorter run is a trial of the workflow, of which nobody expects a model.
LEAST_ITERATIONS_JUDGED = 20
FEW_ITERATIONS = 300
log = logging.getLogger(__name__)


class ScoringOutcome(NamedTuple):
    """What scoring has written, and what tells whether the model learnt anything."""

    files: list[Path]
    validation_score: float | None
    trivial_score: float | None
    """The validation score of a result that ignores the data."""
    least_gain: float = LEAST_GAIN
    """The share of the gap from that to a perfect score that the model must close."""


def check_learning(context: JobContext, outcome: ScoringOutcome) -> None:
    """Record in the run's folder why it learnt nothing, or that it did learn."""
    _, score, trivial, least_gain = outcome
    failure = None
    history = context.folder.history()
    if score is not None and trivial is not None and len(history) >= LEAST_ITERATIONS_JUDGED:
        is_error = cost(context.ranking, 1) > 0
        gap = trivial if is_error else 1 - trivial
        gain = trivial - score if is_error else score - trivial
        if gap > (0 if is_error else LEAST_GAP) and gain < least_gain * gap:
            failure = (
                f"its validation {context.ranking} is {score:.3f}, and a result that ignores the data gets "
                f"{trivial:.3f}. {_likely_cause(history, context.settings.training)}"
            )
            log.error("it learnt nothing: %s", failure)
    if failure != context.folder.learnt_nothing:
        context.folder.update_record(learnt_nothing=failure)


def _likely_cause(history: pd.DataFrame, training: TrainingConfig) -> str:
    """Return why a run may have learnt nothing, as far as its loss curves tell."""
    span = max(len(history) // 10, 1)
    first = history["loss"].head(span).mean()
    last = history["loss"].tail(span).mean()
    if history["validation_loss"].min() > 2 * abs(last) and last < first:
        return (
            "Its loss is far higher on validation data than on training data, so the two seem to differ. Check that "
            "they are of one kind and labelled alike, or give more training data."
        )
    if len(history) < FEW_ITERATIONS:
        length, _ = training.length_for(FEW_ITERATIONS)
        return (
            f"The likely cause is that {len(history)} iterations are too few: raise training.{length}. If that does "
            "not help, check that the labels belong to the data."
        )
    if last > 0.95 * first:
        return (
            "Its loss did not fall. Check that training.optimizer.lr is neither tiny nor huge, and that the labels "
            "belong to the data, as `snakemake preview` shows."
        )
    return (
        "Its loss fell, but not to a useful result, so the data may not show what the labels mark. Check with "
        "`snakemake preview` that the labels lie on what they mark, and that no file is paired wrongly."
    )
