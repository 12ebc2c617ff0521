"""What to try next, from the evidence of a run. Advice on settings rests on validation data alone."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from voxmill.files import display_path
from voxmill.pipeline.plan import Plan
from voxmill.report.findings import percent
from voxmill.report.outcome import Outcome, describe_outcome, outcomes_on
from voxmill.report.ranking import WITH_SCORES, RankedPoint, RankedRun
from voxmill.report.verdict import FEW_ITERATIONS

if TYPE_CHECKING:
    import pandas as pd

# The trend of a loss is taken over this last share of the iterations.
LAST_SHARE = 1 / 3
# A run is still improving if its validation loss fell by this share in that time.
LEAST_FALL = 0.03
# It overfits if that loss was lowest before then, and has since risen by this share.
LEAST_RISE = 0.05


class NextStep(NamedTuple):
    """Something to try, with the evidence for it."""

    text: str
    line: str = ""
    """What to write into the config, or to type."""
    is_remedy: bool = False
    """Whether it should make the model better. The terminal shows only these."""


def next_steps(plan: Plan, leader: RankedPoint) -> list[NextStep]:
    """Return what to try after the best point, the most promising first. One that is not scored gives no evidence."""
    entry = leader.model
    if entry.state not in WITH_SCORES:
        return []
    on_validation = outcomes_on(entry, "validation")
    is_good = all(outcome.grade == "good" for outcome in on_validation)
    outcomes = describe_outcome(entry)
    steps: list[NextStep] = []
    if not all(outcome.is_nearly_perfect for outcome in on_validation):
        steps += _on_training(plan, leader.best, is_good)
    steps += _on_data(plan, entry, outcomes, is_good)
    if outcomes and all(outcome.grade in ("good", "fair") for outcome in outcomes):
        command = f"voxmill predict {shlex.quote(display_path(plan.paths.model))} INPUT OUTPUT"
        steps.append(NextStep("If this is good enough, apply the model to new data:", command))
    return steps


def _on_training(plan: Plan, entry: RankedRun, is_good: bool) -> Iterator[NextStep]:
    """Yield the one change of settings or training data that the curves speak for, if any."""
    history = entry.folder.history()
    losses = history.dropna(subset="validation_loss").set_index("iteration")["validation_loss"]
    if losses.empty:
        return
    iterations = int(losses.index[-1])
    earlier = losses[losses.index <= (1 - LAST_SHARE) * iterations]
    more_data = f"more: {{split: train, {plan.modality.dataset_keys}}}"

    if _overfits(history, losses, earlier):
        yield NextStep(
            f"Give it more labelled data. The validation loss was lowest at iteration {losses.idxmin()} and has risen "
            "since, while the training loss fell: the network is learning its examples by heart. Under `datasets`, add",
            more_data,
            is_remedy=True,
        )
    elif evidence := _why_train_longer(entry, losses, earlier, is_good):
        training = entry.run.settings.training
        name, wanted = training.length_for(max(2 * iterations, FEW_ITERATIONS))
        is_swept = f"training.{name}" in entry.run.swept
        starts_anew = training.schedule.kind == "cosine" or is_swept
        effect = "That starts a new run." if starts_anew else "The run goes on where it stopped."
        place = "Under `sweep.grid`" if is_swept else "Under `training`"
        line = f"training.{name}: [{wanted}]" if is_swept else f"{name}: {wanted}"
        yield NextStep(f"Train for longer: {evidence}. {effect} {place}, write", line, is_remedy=True)
    elif not is_good and entry.state != "failed":
        yield NextStep(
            "The validation loss has levelled off, so more iterations are unlikely to help. Check that the labels are "
            "right, as `snakemake preview` shows them, and label more data like the validation data's worst cases. "
            "Under `datasets`, add",
            more_data,
            is_remedy=True,
        )


def _overfits(history: "pd.DataFrame", losses: "pd.Series", earlier: "pd.Series") -> bool:
    later = losses.iloc[len(earlier) :]
    if earlier.empty or later.min() - earlier.min() <= LEAST_RISE * abs(earlier.min()):
        return False
    span = max(len(history) // 10, 1)
    loss_then = history.loc[history["iteration"] <= earlier.idxmin(), "loss"].tail(span).mean()
    return bool(history["loss"].tail(span).mean() < loss_then)


def _why_train_longer(entry: RankedRun, losses: "pd.Series", earlier: "pd.Series", is_good: bool) -> str:
    """Return the evidence that more iterations would help, or nothing if there is none."""
    iterations = losses.index[-1]
    if entry.folder.record().stopped_early:
        return ""
    if earlier.min() - losses.min() > LEAST_FALL * abs(earlier.min()):
        amount = f" by {percent(earlier.min() - losses.min(), earlier.min())}" if losses.min() > 0 else ""
        return f"the validation loss still fell{amount} between iterations {earlier.index[-1]} and {iterations}"
    if not is_good and (earlier.empty or iterations < FEW_ITERATIONS):
        return f"it ended at iteration {iterations}, too early for the validation loss to show a trend"
    return ""


def _on_data(plan: Plan, entry: RankedRun, outcomes: list[Outcome], is_good: bool) -> Iterator[NextStep]:
    """Yield what to look at and to add. This may rest on test data, since it chooses no setting."""
    has_test_data = any(dataset.split == "test" for dataset in entry.run.datasets.values())
    for outcome in outcomes[:1]:
        if has_test_data and is_good and outcome.grade in ("poor", "useless"):
            yield NextStep(
                f"The validation data do far better than {outcome.dataset}, so the two seem to differ. Check that they "
                "were recorded and labelled alike, or add training data of that kind."
            )
        if outcome.worst:
            yield NextStep(
                f"Look at the worst cases of {outcome.dataset} below: {'; '.join(outcome.worst)}. "
                "Where the result is right and the label wrong, correct the label."
            )
    if not has_test_data:
        yield NextStep(
            "For figures that you can quote, label some data that the training never sees. Under `datasets`, add",
            f"unseen: {{split: test, {plan.modality.dataset_keys}}}",
        )
