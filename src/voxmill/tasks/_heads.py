"""What every head is."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from voxmill.errors import UserError, format_value, suggest
from voxmill.metrics.events import ClassificationResult, DirectionResult, HeadResult, RegressionResult
from voxmill.settings import Auto, BaseConfig, Derived, Name, OneOrMore, PositiveFloat, SchemaAlternative, config_error

if TYPE_CHECKING:
    from torch import Tensor

Columns = Mapping[str, np.ndarray]


class Head(BaseConfig):
    """A *truth* is what is stored of the columns. A *target* is that for the loss, and a *prediction* answers to it."""

    kind: str
    factor: PositiveFloat = 1
    """On its term of the loss."""

    ranking: ClassVar[str]

    @property
    @abstractmethod
    def sources(self) -> list[str]:
        """Its columns. Truth and target have as many."""

    @property
    @abstractmethod
    def outputs(self) -> list[str]: ...

    @abstractmethod
    def truth(self, columns: Columns, rows: range) -> np.ndarray:
        """Raises a `UserError` for a value that it cannot learn."""

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        """From those of training. Raises a `UserError` if they would teach nothing."""
        return {}

    def target(self, truth: np.ndarray) -> np.ndarray:
        return truth

    @abstractmethod
    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]: ...

    @abstractmethod
    def activate(self, output: "Tensor") -> "Tensor": ...

    @abstractmethod
    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        """For the table. `spread` is the factor on its uncertainty."""

    def shown(self, columns: Columns) -> Columns:
        """Its truths for the table, whatever they hold."""
        return {"true": columns[self.sources[0]]}

    @abstractmethod
    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult: ...

    @abstractmethod
    def in_words(self, values: np.ndarray, is_target: bool) -> str:
        """One event's target or prediction."""


def finite(columns: Columns, column: str, rows: range) -> np.ndarray:
    if columns[column].dtype.kind not in "buif":
        raise UserError(f"{column} holds no numbers. Name another column.")
    values = columns[column].astype(np.float64)
    if (wrong := ~np.isfinite(values)).any():
        value = str(values[wrong][0]).replace("nan", "NaN")
        more = f" and {wrong.sum() - 1:,} more" if wrong.sum() > 1 else ""
        raise UserError(f"{column} is {value} in row {rows[wrong.argmax()]}{more}. Mend it, or take such events out.")
    return values


# An event's class.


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


# An event's direction.


class Direction(Head):
    kind: Literal["direction"]
    """A unit vector."""
    columns: Annotated[list[str], Field(min_length=2, max_length=3)]
    """Of a vector of any length."""

    ranking = "angular_error"

    @property
    def sources(self) -> list[str]:
        return self.columns

    @property
    def outputs(self) -> list[str]:
        return list("xyz"[: len(self.columns)])

    def truth(self, columns: Columns, rows: range) -> np.ndarray:
        vectors = np.stack([finite(columns, column, rows) for column in self.columns], axis=1)
        if not (lengths := np.linalg.norm(vectors, axis=1, keepdims=True)).all():
            raise UserError(
                f"{', '.join(self.columns)} are all 0 in row {rows[lengths.argmin()]}. Take such events out."
            )
        return vectors / lengths

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        from voxmill.losses.heads import direction_error

        return direction_error

    def activate(self, output: "Tensor") -> "Tensor":
        return output / output.norm(dim=1, keepdim=True).clamp(min=1e-12)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        return {f"predicted_{axis}": values for axis, values in zip(self.outputs, prediction.T)}

    def shown(self, columns: Columns) -> Columns:
        return {f"true_{axis}": columns[column] for axis, column in zip(self.outputs, self.columns)}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        return DirectionResult(prediction.astype(np.float64), truth)

    def in_words(self, values: np.ndarray, is_target: bool) -> str:
        return f"({', '.join(f'{value:.2f}' for value in values)})"


# A value of an event, and how uncertain it is.


class Regression(Head):
    kind: Literal["regression"]
    """A number."""
    column: str
    """Of the table."""
    log: bool = False
    """Learn its logarithm to base 10."""
    uncertainty: bool = False
    """Also predict the standard deviation of each event's error."""
    mean: Auto[float] = None
    """By default that of the training events, like `std`."""
    std: Auto[PositiveFloat] = None
    """The network learns (value - mean) / std, after any logarithm."""

    ranking = "median_absolute_error"

    @property
    def sources(self) -> list[str]:
        return [self.column]

    @property
    def outputs(self) -> list[str]:
        return ["value", "sigma"][: 1 + self.uncertainty]

    def truth(self, columns: Columns, rows: range) -> np.ndarray:
        values = finite(columns, self.column, rows)
        if self.log and (wrong := values <= 0).any():
            raise UserError(
                f"{self.column} is {values[wrong][0]:g} in row {rows[wrong.argmax()]}, which has no logarithm. "
                "Remove `log`, or take such events out."
            )
        return (np.log10(values) if self.log else values)[:, None]

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        if truth.min() == truth.max():
            raise UserError(f"{self.column} is the same in all training events. Name another column.")
        of = f"of {self._label} in the training events"
        return {"mean": Derived(float(truth.mean()), f"that {of}"), "std": Derived(float(truth.std()), f"that {of}")}

    def target(self, truth: np.ndarray) -> np.ndarray:
        assert self.mean is not None and self.std
        return (truth - self.mean) / self.std

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        from voxmill.losses.heads import value_error

        return value_error

    def activate(self, output: "Tensor") -> "Tensor":
        import torch

        from voxmill.losses.heads import sigma_of

        return torch.cat([output[:, :1], sigma_of(output[:, 1:])], dim=1)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        values, sigma = self._restored(prediction, spread)
        ends = {"predicted": values} | ({} if sigma is None else {"low": values - sigma, "high": values + sigma})
        with np.errstate(over="ignore"):
            return {name: 10**end if self.log else end for name, end in ends.items()}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        values, sigma = self._restored(prediction, spread)
        return RegressionResult(values, truth[:, 0], sigma, self._label)

    def in_words(self, values: np.ndarray, is_target: bool) -> str:
        value, *ends = (f"{column[0]:.3g}" for column in self.predicted(values[None], 1).values())
        return f"{value} ({' to '.join(ends)})" if ends else value

    @property
    def _label(self) -> str:
        return f"log10({self.column})" if self.log else self.column

    def _restored(self, prediction: np.ndarray, spread: float) -> tuple[np.ndarray, np.ndarray | None]:
        assert self.mean is not None and self.std
        value, *sigma = self.std * prediction.T.astype(np.float64)
        return self.mean + value, spread * sigma[0] if sigma else None


# What a network says of an event: its class, a value, or a direction.


def _of_its_kind(given: Any) -> Any:
    kinds: dict[str, type[Head]] = {"classes": Classes, "regression": Regression, "direction": Direction}
    if isinstance(given, Head):
        return given
    if not isinstance(given, dict) or not given.get("kind"):
        raise config_error(f"this is missing. Give one of {', '.join(kinds)}.", "kind")
    if (kind := str(given["kind"])) not in kinds:
        raise config_error(f'there is no head "{kind}". {suggest(kind, kinds)}', "kind")
    return kinds[kind].model_validate(given)


AnyHead = Annotated[Classes | Regression | Direction, BeforeValidator(_of_its_kind)]
