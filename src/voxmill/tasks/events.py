"""The `events` task: a few numbers for each detector event, predicted from its images or its hits.

Each input is stored as images, is binned from lists of hits, or stays such a list. Any number of heads learn the
columns of a table.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from voxmill.errors import UserError, error_prefix, suggest
from voxmill.metrics.events import ONE_SIGMA, ClassificationResult, HeadResult
from voxmill.settings import (
    Auto,
    BaseConfig,
    Derived,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    SchemaAlternative,
    Unkeyed,
    config_error,
)
from voxmill.tasks._base import Task
from voxmill.tasks._heads import AnyHead, Columns, Head, Rows, finite

if TYPE_CHECKING:
    from torch import Tensor, nn

MOST_BINS = 2**24
MOST_HITS = 2**16
FOR_LISTS = ("columns", "position", "time", "direction", "speed", "time_zero", "most_hits")
TAKEN_NAMES = ("gt", "target", "weight", "input", "output", "prediction", "gradients", "loss")
USUAL_IDS = ("run_id", "event_id")
USUAL_ENERGY = "energy"
Spreads = Mapping[str, float]
"""For each head with an uncertainty, the factor on it."""


def free_name(name: str) -> str:
    """Return the name of an input or a head, or raise if it is reserved or malformed."""
    if name in TAKEN_NAMES:
        raise config_error("voxmill uses this name itself. Choose another.")
    if not re.fullmatch(r"[A-Za-z]\w*(-\w+)*", name, re.ASCII) or len(name) > 64:
        raise config_error("start this name with a letter, and use up to 64 letters, digits, underscores and hyphens.")
    return name


FreeName = Annotated[str, AfterValidator(free_name)]


class Bins(BaseConfig):
    """The bins along one column of the hits. A plain list gives their `edges`."""

    edges: Annotated[list[float], Field(min_length=2)] | None = None
    """The edges of the bins, in rising order."""
    range: tuple[float, float] | None = None
    """The first and the last edge of equal bins."""
    count: Annotated[PositiveInt, Field(le=MOST_BINS)] | None = None
    """The number of equal bins in `range`."""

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
        """Return the edges of the bins, however they were given."""
        return tuple(np.linspace(*self.range, len(self) + 1).tolist() if self.range else self.edges or ())


class EventInput(BaseConfig):
    """How one input of the network is read from the files of events. Plain text gives its `array`."""

    array: str | None = None
    """The name of the input's array in each file; by default x."""
    channels: Auto[Literal["first", "last", "none"]] = None
    """Which axis of an event's image holds the channels."""
    bins: Annotated[dict[str, Annotated[Bins, SchemaAlternative('{"type": "array"}')]], Field(max_length=4)] = {}
    """The bins for each column of a list of hits. Each of these columns becomes an axis of the image."""
    weight: str | None = None
    """A column of the hits to add up in each bin, in place of counting the hits."""
    where: Annotated[str, Field(min_length=1)] | None = None
    """A condition on the columns of the hits that a hit must meet, such as `triggered > 0`."""
    columns: Auto[Annotated[OneOrMore[str], Field(max_length=256)]] = None
    """The hits' columns or expressions to take without bins; by default position, time, direction, tot and charge."""
    position: Auto[Annotated[OneOrMore[str], Field(max_length=3)]] = None
    """The columns of a hit's position; by default pos_x, pos_y and pos_z, or x, y and z."""
    time: Auto[str] = None
    """The column of a hit's time; by default time or t."""
    direction: Auto[Annotated[list[str], Field(min_length=2, max_length=3)]] = None
    """The columns of a vector that `training.augment` turns with the hits; by default dir_x, dir_y and dir_z."""
    speed: Auto[PositiveFloat] = None
    """The distance that a unit of time counts as between neighbours; by default, times spread as positions do."""
    time_zero: Literal["median", "stored"] = "median"
    """Whether the hits' times count from the median of their event, or stay as they are stored."""
    most_hits: Annotated[PositiveInt, Field(le=MOST_HITS)] = 2048
    """The most hits of an event that the network gets. A longer event is thinned evenly over its time."""

    shorthand = "array"

    @property
    def list_settings(self) -> list[str]:
        """The names of the settings that the config gives and that apply only to hits without bins."""
        return [name for name in FOR_LISTS if name in self.keyed()]

    @model_validator(mode="after")
    def _binned(self) -> Self:
        if self.weight and not self.bins:
            raise config_error(
                "only hits that are binned have one. For the weights of events, write task.weight.", "weight"
            )
        if self.list_settings and (self.bins or self.channels):
            other = "bins" if self.bins else "channels"
            raise config_error(f"this is for hits that stay a list. Remove it, or `{other}`.", self.list_settings[0])
        size = math.prod(map(len, self.bins.values()))
        if size > MOST_BINS:
            raise config_error(f"these make {size:,} bins, and the limit is {MOST_BINS:,}. Give fewer.", "bins")
        return self


class Placed(NamedTuple):
    """A head, with its part of the network's output and of the truths."""

    name: str
    head: Head
    outputs: slice
    targets: slice


class Events(Task):
    """A task that predicts classes, values and directions of detector events."""

    heads: Annotated[dict[FreeName, AnyHead], Field(min_length=1, max_length=64)]
    """The heads by name, each of which learns one thing of an event."""
    # Cache keys hold how each input is read in the end, and so leave this setting out.
    inputs: Annotated[dict[FreeName, EventInput], Field(max_length=16), Unkeyed] = {}
    """The network's inputs by name, and how each is read from the files."""
    table: str = "y"
    """The name of the table of truths in each file, which has a row for each event."""
    weight: str | None = None
    """The column or the expression that gives each event's weight, in the loss and in the weighted scores."""
    ids: Annotated[Auto[OneOrMore[str]], Unkeyed] = None
    """The columns to copy into the table of predictions; by default `run_id` and `event_id`."""
    against: Annotated[Auto[str], Unkeyed] = None
    """The column that the report draws resolutions against; by default `energy`, or the first regression's."""
    rank_by: Annotated[str | None, Unkeyed] = None
    """The head whose score ranks the runs; by default the first."""
    calibrate: Annotated[bool, Unkeyed] = True
    """Whether to scale each uncertainty so that its intervals hold 68% of the validation events."""

    data = "events"
    version = 1

    @model_validator(mode="after")
    def _names_fit(self) -> Self:
        if self.rank_by and self.rank_by not in self.heads:
            raise config_error(f'there is no head "{self.rank_by}". {suggest(self.rank_by, self.heads)}', "rank_by")
        return self

    @classmethod
    def _way_out(cls, key: str) -> str:
        if key in ("where", "cut", "cuts"):
            return "Each dataset has its own cut: write `where` beside its `files`."
        return super()._way_out(key)

    def keyed(self) -> dict[str, Any]:
        """Return the settings for cache keys. The heads are a list, since keys sort a dict and their order matters."""
        return super().keyed() | {"heads": [[name, head.keyed()] for name, head in self.heads.items()]}

    def placed(self) -> Iterator[Placed]:
        """Yield each head with its slices of the network's output and of the truths."""
        output_start = target_start = 0
        for name, head in self.heads.items():
            output_end = output_start + len(head.outputs)
            target_end = target_start + head.truth_width
            yield Placed(name, head, slice(output_start, output_end), slice(target_start, target_end))
            output_start = output_end
            target_start = target_end

    @property
    def channel_names(self) -> list[str]:
        """The names of the channels of the network's output."""
        return [f"{name}: {output}" for name, head in self.heads.items() for output in head.outputs]

    @property
    def learned_columns(self) -> list[str]:
        """The columns that training reads: those of the heads, and that of the weights."""
        columns = itertools.chain(*(head.sources for head in self.heads.values()), filter(None, [self.weight]))
        return list(dict.fromkeys(columns))

    @property
    def matching_columns(self) -> list[str]:
        """The columns that tell whether two files are of the same events."""
        return [*USUAL_IDS, *(self.ids or ()), *(column for head in self.heads.values() for column in head.sources)]

    @property
    def ranking(self) -> str:
        """The name of the score that ranks the runs."""
        name = self.rank_by or next(iter(self.heads))
        return f"{self.heads[name].ranking}/{name}"

    # Training

    def target_settings(self) -> list[Any]:
        """Return the settings that the stored truths depend on."""
        unstored = ("factor", "uncertainty", "mean", "std", "class_weights")
        heads = [
            {name: value for name, value in head.keyed().items() if name not in unstored}
            for head in self.heads.values()
        ]
        return [heads, self.table, self.weight, self.version, *(self.ids or ())]

    def truths(self, columns: Columns, rows: Rows) -> dict[str, np.ndarray]:
        """Return the truths and the weights to store for these rows."""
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
        """Return the settings that the heads derive from the training truths, by dotted key."""
        derived: dict[str, Derived] = {}
        for name, head, _, targets in self.placed():
            with error_prefix(key=f"task.heads.{name}"):
                derived |= {f"heads.{name}.{key}": value for key, value in head.derive(truth[:, targets]).items()}
        return derived

    def targets(self, truth: np.ndarray) -> np.ndarray:
        """Return the truths of all heads as the loss takes them."""
        return np.concatenate(
            [placed.head.target(truth[:, placed.targets]) for placed in self.placed()], 1, dtype=np.float32
        )

    def loss(self) -> "nn.Module":
        """Return the loss, which has a term for each head."""
        from voxmill.losses.heads import HeadsLoss, Term

        return HeadsLoss(
            {
                placed.name: Term(placed.head.error(), placed.outputs, placed.targets, placed.head.factor)
                for placed in self.placed()
            }
        )

    # Results

    def activate(self, output: "Tensor") -> "Tensor":
        """Turn the network's output into a prediction, head by head."""
        import torch

        return torch.cat([placed.head.activate(output[:, placed.outputs]) for placed in self.placed()], dim=1)

    def outcomes(self, prediction: np.ndarray, truth: np.ndarray, spreads: Spreads) -> dict[str, HeadResult]:
        """Return each head's predictions paired with its truths, for scoring."""
        return {
            name: head.outcome(prediction[:, outputs], truth[:, targets], spreads.get(name, 1))
            for name, head, outputs, targets in self.placed()
        }

    def spreads(self, prediction: np.ndarray, truth: np.ndarray) -> Spreads:
        """Return the factors that calibrate the uncertainties, from the predictions for validation events."""
        if not self.calibrate:
            return {}
        outcomes = self.outcomes(prediction, truth, {})
        pulls = {
            name: outcome.pulls for name, outcome in outcomes.items() if not isinstance(outcome, ClassificationResult)
        }
        return {
            name: float(np.quantile(values, ONE_SIGMA)) or 1 for name, values in pulls.items() if values is not None
        }

    def copied_columns(self, present: list[str]) -> list[str]:
        """Return those of the present columns that are copied into the table of predictions."""
        return [column for column in (*(self.ids or USUAL_IDS), self.weight) if column and column in present]

    def energy_column(self, present: list[str]) -> str | None:
        """Return the column to draw resolutions against, if a suitable one is present."""
        regressed = [head.column for head in self.heads.values() if head.kind == "regression"]
        return next((column for column in [self.against or USUAL_ENERGY, *regressed] if column in present), None)

    def tabulated(self, prediction: np.ndarray, columns: Columns, spreads: Spreads) -> dict[str, np.ndarray]:
        """Return the columns of each head's predictions, after its truths where `columns` has those."""
        table: dict[str, np.ndarray] = {}
        for name, head, outputs, _ in self.placed():
            truths = head.shown(columns) if set(head.sources) <= columns.keys() else {}
            head_columns = {**truths, **head.predicted(prediction[:, outputs], spreads.get(name, 1))}
            table |= {f"{name}_{ending}": values for ending, values in head_columns.items()}
        return table

    def in_words(self, target: np.ndarray, prediction: np.ndarray | None, spreads: Spreads) -> list[str]:
        """Return a line of text for each head, on one event's target and any prediction."""
        lines = []
        for name, head, outputs, targets in self.placed():
            line = f"{name}: {head.in_words(target[targets], is_target=True)}"
            if prediction is not None:
                line += f", predicted {head.in_words(prediction[outputs], False, spreads.get(name, 1))}"
            lines.append(line)
        return lines


TASK = Events
