"""The balance of the classes in training: their weights, their shares of the loss, and how well batches mix them.

A network that hardly sees a class never answers it, and nothing in its loss shows that. So weights and orders that
would lead there are refused before training.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from voxmill.errors import UserError
from voxmill.tasks._heads import Classes
from voxmill.tasks.events import Events

# A class is starved if both hold: its share of the loss is this many times smaller than its share of the events,
STARVING_FACTOR = 10
# and it is below this part of the share that each class would have if all were equal.
STARVED_PART = 0.05
# Events count as sorted if both hold: a class starts and ends this many times less often than in a random order,
SORTING_FACTOR = 10
# and the stretches between are at least this part of a batch.
SORTED_PART = 0.25
# A warning comes if the effective number of events, given their weights, is below this share of their number.
FEW_EFFECTIVE = 0.01
ClassFactors = Mapping[str, Sequence[float]]
"""For each head with class weights, the factor on the weight of each class."""

log = logging.getLogger(__name__)


def _heads_of_classes(task: Events, truth: np.ndarray) -> Iterator[tuple[str, Classes, np.ndarray]]:
    """Yield the name of each head of classes, the head, and each event's class number."""
    for name, head, _, targets in task.placed():
        if isinstance(head, Classes):
            yield name, head, truth[:, targets.start].astype(int)


def class_factors(task: Events, truth: np.ndarray, weights: np.ndarray) -> ClassFactors:
    """Return the factors that `class_weights` ask for. A later head is balanced after the factors of the earlier."""
    factors = {}
    for name, head, classes in _heads_of_classes(task, truth):
        if head.class_weights == "balanced":
            totals = np.bincount(classes, weights, len(head.classes))
            of_head = np.divide(totals.max(), totals, out=np.ones(len(totals)), where=totals > 0)
        elif head.class_weights:
            of_head = np.array([head.class_weights.get(class_name, 1) for class_name in head.classes])
        else:
            continue
        factors[name] = of_head.tolist()
        weights = weights * of_head[classes]
    return factors


def loss_weights(task: Events, truth: np.ndarray, weights: np.ndarray, factors: ClassFactors) -> np.ndarray:
    """Return the events' weights times the factors of their classes."""
    for name, _, classes in _heads_of_classes(task, truth):
        if name in factors:
            weights = weights * np.array(factors[name])[classes]
    return weights


def check_balance(task: Events, truth: np.ndarray, weights: np.ndarray) -> list[str]:
    """Refuse weights of the training events that starve a class. Return sentences on how the loss is shared."""
    is_weighted = weights.min() < weights.max()
    weights = weights / weights.max()
    sentences = []
    for name, head, classes in _heads_of_classes(task, truth):
        of_events = np.bincount(classes, minlength=len(head.classes)) / len(classes)
        of_loss = np.bincount(classes, weights, len(head.classes)) / weights.sum()
        is_starved = (of_loss < STARVED_PART / len(head.classes)) & (of_loss < of_events / STARVING_FACTOR)
        if is_starved.any():
            starved = is_starved.argmax()
            raise UserError(
                f"with these weights, the class {head.outputs[starved]} has {of_events[starved]:.1%} of the training "
                f"events, but {100 * of_loss[starved]:.2g}% of the loss, so the network would hardly ever answer it. "
                f"{_way_out(name, head, of_loss[starved])}",
                key="task.weight" if task.weight and not head.class_weights else f"task.heads.{name}.class_weights",
            )
        sentences.append(f"Of the training events, in {name}: {_shares(head, of_events)}.")
        if is_weighted:
            sentences.append(f"Of the loss, in {name}: {_shares(head, of_loss)}.")
    if is_weighted:
        # This is Kish's effective sample size.
        effective = weights.sum() ** 2 / np.square(weights).sum()
        sentences.append(
            f"With their weights, the {len(weights):,} training events are worth {effective:,.0f} equal ones."
        )
        if effective < FEW_EFFECTIVE * len(weights):
            log.warning("%s Flatten task.weight, as with sqrt(), or remove it.", sentences[-1])
    return sentences


def _way_out(name: str, head: Classes, share_of_loss: float) -> str:
    if not share_of_loss:
        return "Give its events weights above 0, or remove task.weight."
    if head.class_weights == "balanced":
        return "Remove the `class_weights` of the heads after it."
    return f"Write `class_weights: balanced` in task.heads.{name}, which keeps the weights within each class."


def _shares(head: Classes, shares: np.ndarray) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in zip(head.classes, shares))


def check_mixing(task: Events, truth: np.ndarray, batch_size: int) -> None:
    """Refuse training events that are sorted by class, given their truths in the order in which they are trained on."""
    for name, head, classes in _heads_of_classes(task, truth):
        for number, class_name in enumerate(head.classes):
            is_member = classes == number
            changes = np.count_nonzero(np.diff(is_member))
            by_chance = 2 * len(classes) * is_member.var()
            stretch = len(classes) / (changes + 1)
            if changes < by_chance / SORTING_FACTOR and stretch >= SORTED_PART * batch_size:
                raise UserError(
                    f"the training events are sorted by {name}, as files of one class each are: {class_name} and the "
                    f"rest alternate only every {stretch:,.0f} events. The network would learn to answer the class "
                    "that it saw last. Remove this, so that the events are shuffled.",
                    key="training.shuffle",
                )
