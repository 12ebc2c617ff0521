"""How an input of events is stored, or binned from hits."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from voxmill.errors import UserError, error_prefix, suggest
from voxmill.metrics.events import ONE_SIGMA, HeadResult, RegressionResult
from voxmill.settings import Auto, BaseConfig, Derived, OneOrMore, PositiveInt, SchemaAlternative, Unkeyed, config_error
from voxmill.tasks._base import Task
from voxmill.tasks._heads import AnyHead, Columns, Head, finite

if TYPE_CHECKING:
    from torch import Tensor, nn

MOST_BINS = 2**24
TAKEN_NAMES = ("gt", "target", "weight", "input", "output", "prediction", "gradients", "loss")


def free_name(name: str) -> str:
    if name in TAKEN_NAMES:
        raise config_error("voxmill uses this name itself. Choose another.")
    if not re.fullmatch(r"[A-Za-z]\w*(-\w+)*", name, re.ASCII) or len(name) > 64:
        raise config_error("start this name with a letter, and use up to 64 letters, digits, underscores and hyphens.")
    return name


FreeName = Annotated[str, AfterValidator(free_name)]


class Bins(BaseConfig):
    """A list in its place is its `edges`."""

    edges: Annotated[list[float], Field(min_length=2)] | None = None
    """Of the bins."""
    range: tuple[float, float] | None = None
    """The first and the last edge."""
    count: Annotated[PositiveInt, Field(le=MOST_BINS)] | None = None
    """Of equal bins in that range."""

    @model_validator(mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return {"edges": given} if isinstance(given, list) else given

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if bool(self.edges) == bool(self.range) or bool(self.range) != bool(self.count):
            raise config_error("give a list of edges, or {range: [LOW, HIGH], count: BINS}.")
        if any(low >= high for low, high in itertools.pairwise(self.edges or self.range or ())):
            raise config_error(
                "each edge must be above the last. For equal bins, write {range: [LOW, HIGH], count: BINS}."
            )
        return self

    def __len__(self) -> int:
        return self.count or len(self.edges or ()) - 1

    def as_edges(self) -> tuple[float, ...]:
        return tuple(np.linspace(*self.range, len(self) + 1).tolist() if self.range else self.edges or ())


class EventInput(BaseConfig):
    """Plain text in its place is its `array`."""

    array: str | None = None
    """In each file; by default x."""
    channels: Auto[Literal["first", "last", "none"]] = None
    """Which axis of an event's image they are."""
    bins: Annotated[dict[str, Annotated[Bins, SchemaAlternative('{"type": "array"}')]], Field(max_length=4)] = {}
    """For lists of hits: an axis for each of these columns."""
    weight: str | None = None
    """A column of the hits to add up, in place of counting them."""

    shorthand = "array"

    @model_validator(mode="after")
    def _binned(self) -> Self:
        if self.weight and not self.bins:
            raise config_error(
                "only hits that are binned have one. For the weights of events, write task.weight.", "weight"
            )
        if (size := math.prod(map(len, self.bins.values()))) > MOST_BINS:
            raise config_error(f"these make {size:,} bins, and the limit is {MOST_BINS:,}. Give fewer.", "bins")
        return self


# A few numbers for each detector event, from its images: any number of heads on the columns of a table.


USUAL_IDS = ("run_id", "event_id")
USUAL_ENERGY = "energy"
Spreads = Mapping[str, float]
"""For each head with an uncertainty, the factor on it."""


class Placed(NamedTuple):
    """A head, with its part of the network's output and of the truths."""

    name: str
    head: Head
    outputs: slice
    targets: slice


class Events(Task):
    heads: Annotated[dict[FreeName, AnyHead], Field(min_length=1, max_length=64)]
    """What is learnt, by name."""
    inputs: Annotated[dict[FreeName, EventInput], Field(max_length=16), Unkeyed] = {}
    """Keys hold how each is read in the end."""
    table: str = "y"
    """The truths in each file, with a row for each event."""
    weight: str | None = None
    """The column of the events' weights in the loss."""
    ids: Annotated[Auto[OneOrMore[str]], Unkeyed] = None
    """Columns to copy into the table of predictions; by default `run_id` and `event_id`."""
    against: Annotated[Auto[str], Unkeyed] = None
    """The column that the report draws resolutions against; by default `energy`, or the first regression's."""
    rank_by: Annotated[str | None, Unkeyed] = None
    """The head whose score ranks the runs; by default the first."""
    calibrate: Annotated[bool, Unkeyed] = True
    """Scale each uncertainty so that its intervals hold 68% of the validation events."""

    data = "events"
    version = 1

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        if self.rank_by and self.rank_by not in self.heads:
            raise config_error(f'there is no head "{self.rank_by}". {suggest(self.rank_by, self.heads)}', "rank_by")
        return self

    def keyed(self) -> dict[str, Any]:
        """Keys sort what is a dict, but the order of the heads is that of the channels."""
        return super().keyed() | {"heads": [[name, head.keyed()] for name, head in self.heads.items()]}

    def placed(self) -> Iterator[Placed]:
        outputs = targets = 0
        for name, head in self.heads.items():
            more_outputs = outputs + len(head.outputs)
            more_targets = targets + len(head.sources)
            yield Placed(name, head, slice(outputs, more_outputs), slice(targets, more_targets))
            outputs = more_outputs
            targets = more_targets

    @property
    def channel_names(self) -> list[str]:
        return [f"{name}: {output}" for name, head in self.heads.items() for output in head.outputs]

    @property
    def learned_columns(self) -> list[str]:
        columns = itertools.chain(*(head.sources for head in self.heads.values()), filter(None, [self.weight]))
        return list(dict.fromkeys(columns))

    @property
    def matching_columns(self) -> list[str]:
        """Those that tell whether two files are of the same events."""
        return [*USUAL_IDS, *(self.ids or ()), *(column for head in self.heads.values() for column in head.sources)]

    @property
    def ranking(self) -> str:
        name = self.rank_by or next(iter(self.heads))
        return f"{self.heads[name].ranking}/{name}"

    # Training

    def target_settings(self) -> list[Any]:
        """The settings that the stored truths depend on."""
        free = ("factor", "uncertainty", "mean", "std")
        heads = [
            {name: value for name, value in head.keyed().items() if name not in free} for head in self.heads.values()
        ]
        return [heads, self.table, self.weight, self.version, *(self.ids or ())]

    def truths(self, columns: Columns, rows: range) -> dict[str, np.ndarray]:
        """The arrays to store for those rows."""
        parts = []
        for name, head in self.heads.items():
            with error_prefix(key=f"task.heads.{name}"):
                parts.append(head.truth(columns, rows))
        with error_prefix(key="task.weight"):
            weights = finite(columns, self.weight, rows) if self.weight else np.ones(len(rows))
            if weights.min() < 0:
                raise UserError(f"{self.weight} is negative in row {rows[weights.argmin()]}. Name another column.")
        return {"truth": np.concatenate(parts, axis=1, dtype=np.float64), "weight": weights}

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        derived: dict[str, Derived] = {}
        for name, head, _, targets in self.placed():
            with error_prefix(key=f"task.heads.{name}"):
                derived |= {f"heads.{name}.{key}": found for key, found in head.derive(truth[:, targets]).items()}
        return derived

    def balance(self, truth: np.ndarray) -> Iterator[str]:
        for name, head, _, targets in (own for own in self.placed() if own.head.kind == "classes"):
            counts = np.bincount(truth[:, targets.start].astype(int), minlength=len(head.outputs))
            shares = (f"{own} {count / len(truth):.1%}" for own, count in zip(head.outputs, counts))
            yield f"Of the training events, in {name}: {', '.join(shares)}."

    def targets(self, truth: np.ndarray) -> np.ndarray:
        return np.concatenate([own.head.target(truth[:, own.targets]) for own in self.placed()], 1, dtype=np.float32)

    def loss(self) -> "nn.Module":
        from voxmill.losses.heads import HeadsLoss, Term

        return HeadsLoss({p.name: Term(p.head.error(), p.outputs, p.targets, p.head.factor) for p in self.placed()})

    # Results

    def activate(self, output: "Tensor") -> "Tensor":
        import torch

        return torch.cat([own.head.activate(output[:, own.outputs]) for own in self.placed()], dim=1)

    def outcomes(self, prediction: np.ndarray, truth: np.ndarray, spreads: Spreads) -> dict[str, HeadResult]:
        return {
            name: head.outcome(prediction[:, outputs], truth[:, targets], spreads.get(name, 1))
            for name, head, outputs, targets in self.placed()
        }

    def spreads(self, prediction: np.ndarray, truth: np.ndarray) -> Spreads:
        """From validation events."""
        return {
            name: float(np.quantile(outcome.pulls, ONE_SIGMA)) or 1
            for name, outcome in self.outcomes(prediction, truth, {}).items()
            if self.calibrate and isinstance(outcome, RegressionResult) and outcome.sigma is not None
        }

    def copied_columns(self, present: list[str]) -> list[str]:
        return [column for column in (*(self.ids or USUAL_IDS), self.weight) if column and column in present]

    def energy_column(self, present: list[str]) -> str | None:
        regressed = [head.column for head in self.heads.values() if head.kind == "regression"]
        return next((column for column in [self.against or USUAL_ENERGY, *regressed] if column in present), None)

    def tabulated(self, prediction: np.ndarray, columns: Columns, spreads: Spreads) -> dict[str, np.ndarray]:
        """Each head's predictions, after its truths where `columns` has those."""
        found: dict[str, np.ndarray] = {}
        for name, head, outputs, _ in self.placed():
            truths = head.shown(columns) if set(head.sources) <= columns.keys() else {}
            own = {**truths, **head.predicted(prediction[:, outputs], spreads.get(name, 1))}
            found |= {f"{name}_{ending}": values for ending, values in own.items()}
        return found

    def in_words(self, target: np.ndarray, prediction: np.ndarray | None = None) -> list[str]:
        """A line for each head, on one event."""
        return [
            f"{name}: {head.in_words(target[targets], is_target=True)}"
            + ("" if prediction is None else f", predicted {head.in_words(prediction[outputs], is_target=False)}")
            for name, head, outputs, targets in self.placed()
        ]


TASK = Events
