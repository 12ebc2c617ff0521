"""How an input of events is stored, or binned from hits."""

import itertools
import math
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from voxmill.settings import Auto, BaseConfig, PositiveInt, SchemaAlternative, config_error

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
