"""An event's class."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from voxmill.errors import UserError, format_value
from voxmill.metrics.events import ClassificationResult, HeadResult
from voxmill.settings import Derived, Name, OneOrMore, SchemaAlternative, config_error
from voxmill.tasks._heads.head import Columns, Head, finite

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)


class Classes(Head):
    kind: Literal["classes"]
    """One of several classes."""
    column: str
    """Of the table."""
    classes: Annotated[
        dict[Name, OneOrMore[str]], Field(min_length=2, max_length=64), SchemaAlternative('{"type": "array"}')
    ]
    """The values of each class. A plain list makes a class of each value."""

    ranking = "roc_auc"

    @field_validator("classes", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, list):
            if len({str(value) for value in given}) < len(given):
                raise config_error("a value occurs twice. Remove one.")
            return {str(value).replace("-", "minus ", str(value).startswith("-")): value for value in given}
        return given

    @model_validator(mode="after")
    def _apart(self) -> Self:
        owners: dict[float | str, str] = {}
        for name, values in self.classes.items():
            for value in values:
                if (owner := owners.setdefault(_number(value), name)) != name:
                    raise config_error(f"the value {value} is in {owner} and in {name}. Remove it from one.", "classes")
        return self

    def keyed(self) -> dict[str, Any]:
        """Keys sort what is a dict, but the order of the classes is that of the channels."""
        return super().keyed() | {"classes": [[name, list(map(_number, own))] for name, own in self.classes.items()]}

    @property
    def sources(self) -> list[str]:
        return [self.column]

    @property
    def outputs(self) -> list[str]:
        return list(self.classes)

    def truth(self, columns: Columns, rows: range) -> np.ndarray:
        values = columns[self.column]
        if values.dtype.kind == "f":
            finite(columns, self.column, rows)
        if (unknown := (numbers := self._numbers(values)) < 0).any():
            raise UserError(
                f"{self.column} is {format_value(values[unknown][0].item())} in row {rows[unknown.argmax()]}, which no "
                f"class has. Add to `classes` each of {format_value(np.unique(values[unknown]).tolist())}."
            )
        return numbers[:, None]

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        if truth.min() == truth.max():
            raise UserError(
                f"all training events are {self.outputs[int(truth[0, 0])]}. Add files of the other classes."
            )
        for number in sorted(set(range(len(self.classes))) - set(np.unique(truth).tolist())):
            log.warning("no training event is of the class %s, so it cannot be learnt", self.outputs[number])
        return {}

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        from voxmill.losses.heads import class_error

        return class_error

    def activate(self, output: "Tensor") -> "Tensor":
        return output.softmax(dim=1)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        chances = {f"p_{name}": chance for name, chance in zip(self.classes, prediction.T)}
        return {"predicted": np.array(self.outputs)[prediction.argmax(axis=1)], **chances}

    def shown(self, columns: Columns) -> Columns:
        return {"true": np.array([*self.classes, ""])[self._numbers(columns[self.column])]}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        return ClassificationResult(prediction, truth[:, 0].astype(int), self.outputs)

    def in_words(self, values: np.ndarray, is_target: bool) -> str:
        return self.outputs[int(values[0])] if is_target else f"{self.outputs[values.argmax()]} ({values.max():.0%})"

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        """Of the classes, or −1."""
        numbers = np.full(len(values), -1)
        for number, own in enumerate(self.classes.values()):
            for value in own:
                numbers[values == (value if values.dtype.kind == "U" else _number(value))] = number
        return numbers


def _number(value: str) -> Any:
    """Or the text, if it is none. Python's own numbers are compared in the precision of the column."""
    for kind in (int, float):
        with suppress(ValueError):
            if math.isfinite(number := kind({"true": "1", "false": "0"}.get(value.lower(), value[:40]))):
                return number
    return value
