"""The heads of the events task, each of which predicts one thing of an event: a class, a value or a direction."""

import logging
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator, field_validator, model_validator

from voxmill.errors import UserError, format_value, suggest
from voxmill.metrics.events import ClassificationResult, DirectionResult, HeadResult, RegressionResult
from voxmill.settings import Auto, BaseConfig, Derived, Name, OneOrMore, PositiveFloat, SchemaAlternative, config_error

if TYPE_CHECKING:
    from torch import Tensor

Columns = Mapping[str, np.ndarray]
"""The values of some events, by the name of their column or by the text of their expression."""
Rows = range | np.ndarray
"""The rows of some events in their file, in rising order."""
OTHERWISE = "otherwise"
log = logging.getLogger(__name__)


class Head(BaseConfig):
    """One thing that the network predicts of an event.

    A *truth* is what is stored of the table's columns. A *target* is the truth as the loss takes it, and a *prediction*
    is the network's answer to the target. Each is an array with a row for each event.
    """

    kind: str
    factor: PositiveFloat = 1
    """The factor on this head's term of the loss."""

    ranking: ClassVar[str]

    @property
    @abstractmethod
    def sources(self) -> list[str]:
        """The columns of the table, or the expressions of columns, that the head learns."""

    @property
    def truth_width(self) -> int:
        """The number of values in an event's truth, and in its target."""
        return 1

    @property
    @abstractmethod
    def outputs(self) -> list[str]:
        """The names of the head's channels in the network's output."""

    @abstractmethod
    def truth(self, columns: Columns, rows: Rows) -> np.ndarray:
        """Return the truths of these rows, or raise a `UserError` for a value that the head cannot learn."""

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        """Derive settings from the training truths, or raise a `UserError` if those would teach nothing."""
        return {}

    def target(self, truth: np.ndarray) -> np.ndarray:
        """Return the truths as the loss takes them."""
        return truth

    @abstractmethod
    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        """Return the function that gives each event's loss from the output and the target."""

    @abstractmethod
    def activate(self, output: "Tensor") -> "Tensor":
        """Turn the head's channels of the network's output into a prediction."""

    @abstractmethod
    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        """Return the predicted columns for the table of predictions. `spread` is the factor on the uncertainty."""

    def shown(self, columns: Columns) -> Columns:
        """Return the true columns for the table of predictions, whatever values they hold."""
        return {"true": columns[self.sources[0]]}

    @abstractmethod
    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        """Return the predictions paired with the truths, for scoring."""

    @abstractmethod
    def in_words(self, values: np.ndarray, is_target: bool, spread: float = 1) -> str:
        """Return one event's target or prediction as text."""


def finite(columns: Columns, column: str, rows: Rows) -> np.ndarray:
    """Return a column as 64-bit floats, or raise a `UserError` if it holds anything but finite numbers."""
    if columns[column].dtype.kind not in "buif":
        raise UserError(f"{column} holds no numbers. Name another column.")
    values = columns[column].astype(np.float64)
    wrong = ~np.isfinite(values)
    if wrong.any():
        value = str(values[wrong][0]).replace("nan", "NaN")
        more = f" and {wrong.sum() - 1:,} more" if wrong.sum() > 1 else ""
        raise UserError(
            f"{column} is {value} in row {rows[wrong.argmax()]}{more}. Mend it, or cut such events with `where`."
        )
    return values


def _number(value: str) -> Any:
    """Return the number that a text spells, or the text if it spells none.

    It is one of Python's own numbers, since those are compared in the precision of the column.
    """
    digits = {"true": "1", "false": "0"}.get(value.lower(), value[:40])
    for kind in (int, float):
        with suppress(ValueError):
            number = kind(digits)
            if math.isfinite(number):
                return number
    return value


def _one_error(given: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate class weights with one message, where pydantic would have one for each form."""
    try:
        return validate(given)
    except ValidationError:
        raise config_error("give `balanced`, or a number above 0 for some classes, as in {muon: 10}.") from None


class Classes(Head):
    """A head that predicts which of several classes an event is of."""

    kind: Literal["classes"]
    """The kind of head that predicts one of several classes."""
    column: str | None = None
    """The column or the expression that gives each event's class. Without it, each class is a condition."""
    classes: Annotated[
        dict[Name, OneOrMore[str]], Field(min_length=2, max_length=64), SchemaAlternative('{"type": "array"}')
    ]
    """Each class's values in `column`, or else its condition; or `otherwise`. A list makes a class of each value."""
    class_weights: Annotated[dict[Name, PositiveFloat] | Literal["balanced"] | None, WrapValidator(_one_error)] = None
    """A factor on the weight of each class's events, or `balanced` for equal shares of the loss."""

    ranking = "roc_auc"

    @field_validator("classes", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, list):
            if len({str(value) for value in given}) < len(given):
                raise config_error("a value occurs twice. Remove one.")
            return {re.sub("^-", "minus ", str(value)): value for value in given}
        return given

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        for name in self.class_weights if isinstance(self.class_weights, dict) else ():
            if name not in self.classes:
                raise config_error(f'there is no class "{name}". {suggest(name, self.classes)}', "class_weights")
        owners: dict[float | str, str] = {}
        are_values = any(not isinstance(_number(value), str) for values in self.classes.values() for value in values)
        if not self.column and are_values:
            raise config_error("this is missing. Name the column that holds the values of `classes`.", "column")
        for name, values in self.classes.items():
            for value in values:
                owner = owners.setdefault(_number(value), name)
                if owner != name:
                    raise config_error(f"the value {value} is in {owner} and in {name}. Remove it from one.", "classes")
        return self

    def keyed(self) -> dict[str, Any]:
        """Return the settings for cache keys. The classes are a list, since keys sort a dict and order matters."""
        classes = [[name, list(map(_number, values))] for name, values in self.classes.items()]
        return super().keyed() | {"classes": classes}

    @property
    def sources(self) -> list[str]:
        """The one column that holds the class, or else the conditions of the classes."""
        if self.column:
            return [self.column]
        return [condition for conditions in self.classes.values() for condition in conditions if condition != OTHERWISE]

    @property
    def outputs(self) -> list[str]:
        """The names of the classes."""
        return list(self.classes)

    def truth(self, columns: Columns, rows: Rows) -> np.ndarray:
        """Return each event's class number, or raise a `UserError` for an event that is not of exactly one."""
        if not self.column:
            return self._by_conditions(columns, rows)[:, None]
        values = columns[self.column]
        if values.dtype.kind == "f":
            finite(columns, self.column, rows)
        numbers = self._numbers(columns)
        unknown = numbers < 0
        if unknown.any():
            raise UserError(
                f"{self.column} is {format_value(values[unknown][0].item())} in row {rows[unknown.argmax()]}, which no "
                f"class has. Add to `classes` each of {format_value(np.unique(values[unknown]).tolist())}, "
                "or cut such events with `where`."
            )
        return numbers[:, None]

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        """Derive nothing, but refuse training events that are all of one class, and warn of absent classes."""
        if truth.min() == truth.max():
            raise UserError(
                f"all training events are {self.outputs[int(truth[0, 0])]}. Add files of the other classes."
            )
        for number in sorted(set(range(len(self.classes))) - set(np.unique(truth).tolist())):
            log.warning("no training event is of the class %s, so it cannot be learnt", self.outputs[number])
        return {}

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        """Return the cross-entropy."""
        from voxmill.losses.heads import class_error

        return class_error

    def activate(self, output: "Tensor") -> "Tensor":
        """Apply a softmax over the classes."""
        return output.softmax(dim=1)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        """Return the name of the likeliest class, and the probability of each class."""
        chances = {f"p_{name}": chance for name, chance in zip(self.classes, prediction.T)}
        return {"predicted": np.array(self.outputs)[prediction.argmax(axis=1)], **chances}

    def shown(self, columns: Columns) -> Columns:
        """Return the name of the true class, which is empty for a value that no class has."""
        return {"true": np.array([*self.classes, ""])[self._numbers(columns)]}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        """Return the probabilities paired with the true classes."""
        return ClassificationResult(prediction, truth[:, 0].astype(int), self.outputs)

    def in_words(self, values: np.ndarray, is_target: bool, spread: float = 1) -> str:
        """Return the name of one event's class, with its probability if it is predicted."""
        return self.outputs[int(values[0])] if is_target else f"{self.outputs[values.argmax()]} ({values.max():.0%})"

    def _by_conditions(self, columns: Columns, rows: Rows) -> np.ndarray:
        """Return the number of the one class whose condition each event meets."""
        for condition in self.sources:
            if not np.isin(columns[condition], (0, 1)).all():
                raise UserError(f'"{condition}" is no condition. Compare it with something, as in {condition} > 0.')
        members = self._members(columns)
        wrong = members.sum(axis=1) != 1
        if not wrong.any():
            return members.argmax(axis=1)
        row = rows[wrong.argmax()]
        if names := [name for name, is_member in zip(self.classes, members[wrong.argmax()]) if is_member]:
            raise UserError(f"row {row} meets the conditions of {' and '.join(names)}. Make them exclude each other.")
        raise UserError(
            f"row {row} meets the condition of no class. Write `{OTHERWISE}` for one, or cut such events with `where`."
        )

    def _members(self, columns: Columns) -> np.ndarray:
        """Return whether each event is of each class, in the shape (events, classes)."""
        values = columns[self.sources[0]]
        members = np.zeros((len(values), len(self.classes)), bool)
        for is_member, entries in zip(members.T, self.classes.values()):
            for entry in entries:
                if self.column:
                    is_member |= values == (entry if values.dtype.kind == "U" else _number(entry))
                elif entry != OTHERWISE:
                    is_member |= columns[entry] == 1
        takes_the_rest = np.array([OTHERWISE in entries for entries in self.classes.values()])
        return members | (takes_the_rest & ~members.any(axis=1, keepdims=True))

    def _numbers(self, columns: Columns) -> np.ndarray:
        """Return each event's class number, or −1 where it is not of exactly one class."""
        members = self._members(columns)
        return np.where(members.sum(axis=1) == 1, members.argmax(axis=1), -1)


class Direction(Head):
    """A head that predicts an event's direction."""

    kind: Literal["direction"]
    """The kind of head that predicts a unit vector."""
    columns: Annotated[list[str], Field(min_length=2, max_length=3)]
    """The columns or the expressions that give the components of a vector, which may have any length."""
    uncertainty: bool = False
    """Whether to also predict the angle around each direction that holds the truth with a chance of 68%."""

    ranking = "angular_error"

    @property
    def sources(self) -> list[str]:
        """The columns of the vector's components."""
        return self.columns

    @property
    def truth_width(self) -> int:
        """The number of the vector's components."""
        return len(self.columns)

    @property
    def outputs(self) -> list[str]:
        """The names of the vector's axes, and that of the radius of its 68% region if one is predicted."""
        return [*self._axes, "radius"] if self.uncertainty else self._axes

    def truth(self, columns: Columns, rows: Rows) -> np.ndarray:
        """Return the vectors at unit length, or raise a `UserError` if one is 0."""
        vectors = np.stack([finite(columns, column, rows) for column in self.columns], axis=1)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not lengths.all():
            raise UserError(
                f"{', '.join(self.columns)} are all 0 in row {rows[lengths.argmin()]}. Cut such events with `where`."
            )
        return vectors / lengths

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        """Return the loss between two directions."""
        from voxmill.losses.heads import direction_error

        return direction_error

    def activate(self, output: "Tensor") -> "Tensor":
        """Scale the vector to unit length, and turn any further channel into a radius in radians."""
        import torch

        from voxmill.losses.heads import sigma_of

        vector = output[:, : self.truth_width]
        unit = vector / vector.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return torch.cat([unit, sigma_of(output[:, self.truth_width :])], dim=1)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        """Return a column for each predicted component, and for any radius in degrees."""
        columns = {f"predicted_{axis}": values for axis, values in zip(self._axes, prediction.T)}
        radius = self._radius(prediction, spread)
        return columns if radius is None else columns | {"radius": radius}

    def shown(self, columns: Columns) -> Columns:
        """Return a column for each true component, as the table holds it."""
        return {f"true_{axis}": columns[column] for axis, column in zip(self._axes, self.columns)}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        """Return the predicted directions and radii paired with the true directions."""
        directions = prediction[:, : self.truth_width].astype(np.float64)
        return DirectionResult(directions, truth, self._radius(prediction, spread))

    def in_words(self, values: np.ndarray, is_target: bool, spread: float = 1) -> str:
        """Return one event's vector as text, with its radius if it has one."""
        vector = ", ".join(f"{value:.2f}" for value in values[: self.truth_width])
        radius = None if is_target else self._radius(values[None], spread)
        return f"({vector})" if radius is None else f"({vector}) ± {radius[0]:.3g}°"

    @property
    def _axes(self) -> list[str]:
        return list("xyz"[: len(self.columns)])

    def _radius(self, prediction: np.ndarray, spread: float) -> np.ndarray | None:
        """Return the predicted radii in degrees, times `spread`."""
        if not self.uncertainty:
            return None
        return np.minimum(spread * np.degrees(prediction[:, -1].astype(np.float64)), 180)


class Regression(Head):
    """A head that predicts a value of an event, and optionally how uncertain it is."""

    kind: Literal["regression"]
    """The kind of head that predicts a number."""
    column: str
    """The column or the expression that gives the value."""
    log: bool = False
    """Whether to learn the value's logarithm to base 10."""
    uncertainty: bool = False
    """Whether to also predict the standard deviation of each event's error."""
    mean: Auto[float] = None
    """The mean that is subtracted from the value, after any logarithm; by default that of the training events."""
    std: Auto[PositiveFloat] = None
    """The standard deviation in the target (value - mean) / std; by default that of the training events."""

    ranking = "median_absolute_error"

    @property
    def sources(self) -> list[str]:
        """The one column that holds the value."""
        return [self.column]

    @property
    def outputs(self) -> list[str]:
        """The value's channel, and that of its standard deviation if one is predicted."""
        return ["value", "sigma"] if self.uncertainty else ["value"]

    def truth(self, columns: Columns, rows: Rows) -> np.ndarray:
        """Return the values or their logarithms, or raise a `UserError` for a value that has none."""
        values = finite(columns, self.column, rows)
        wrong = values <= 0
        if self.log and wrong.any():
            raise UserError(
                f"{self.column} is {values[wrong][0]:g} in row {rows[wrong.argmax()]}, which has no logarithm. "
                "Remove `log`, or cut such events with `where`."
            )
        return (np.log10(values) if self.log else values)[:, None]

    def derive(self, truth: np.ndarray) -> dict[str, Derived]:
        """Derive the mean and the standard deviation from the training truths."""
        if truth.min() == truth.max():
            raise UserError(f"{self.column} is the same in all training events. Name another column.")
        reason = f"that of {self._label} in the training events"
        return {"mean": Derived(float(truth.mean()), reason), "std": Derived(float(truth.std()), reason)}

    def target(self, truth: np.ndarray) -> np.ndarray:
        """Return the standardised truths."""
        assert self.mean is not None and self.std
        return (truth - self.mean) / self.std

    def error(self) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        """Return the loss of a value, with or without an uncertainty."""
        from voxmill.losses.heads import value_error

        return value_error

    def activate(self, output: "Tensor") -> "Tensor":
        """Leave the value as it is, and turn any second channel into a standard deviation."""
        import torch

        from voxmill.losses.heads import sigma_of

        return torch.cat([output[:, :1], sigma_of(output[:, 1:])], dim=1)

    def predicted(self, prediction: np.ndarray, spread: float) -> Columns:
        """Return the value in the column's own units, with the ends of its one-sigma interval if it has one."""
        values, sigma = self._restored(prediction, spread)
        ends = {"predicted": values} | ({} if sigma is None else {"low": values - sigma, "high": values + sigma})
        with np.errstate(over="ignore"):
            return {name: 10**end if self.log else end for name, end in ends.items()}

    def outcome(self, prediction: np.ndarray, truth: np.ndarray, spread: float) -> HeadResult:
        """Return the predicted values and uncertainties paired with the truths."""
        values, sigma = self._restored(prediction, spread)
        return RegressionResult(values, truth[:, 0], sigma, self._label)

    def in_words(self, values: np.ndarray, is_target: bool, spread: float = 1) -> str:
        """Return one event's value as text, with its interval if it has one."""
        value, *ends = (f"{column[0]:.3g}" for column in self.predicted(values[None], spread).values())
        return f"{value} ({' to '.join(ends)})" if ends else value

    @property
    def _label(self) -> str:
        return f"log10({self.column})" if self.log else self.column

    def _restored(self, prediction: np.ndarray, spread: float) -> tuple[np.ndarray, np.ndarray | None]:
        """Undo the standardisation, and return the values and any standard deviations times `spread`."""
        assert self.mean is not None and self.std
        value, *sigma = self.std * prediction.T.astype(np.float64)
        return self.mean + value, spread * sigma[0] if sigma else None


def _of_its_kind(given: Any) -> Any:
    """Validate a head as the class that its `kind` names, so that errors speak of that class alone."""
    kinds: dict[str, type[Head]] = {"classes": Classes, "regression": Regression, "direction": Direction}
    if isinstance(given, Head):
        return given
    if not isinstance(given, dict) or not given.get("kind"):
        raise config_error(f"this is missing. Give one of {', '.join(kinds)}.", "kind")
    kind = str(given["kind"])
    if kind not in kinds:
        raise config_error(f'there is no head "{kind}". {suggest(kind, kinds)}', "kind")
    return kinds[kind].model_validate(given)


AnyHead = Annotated[Classes | Regression | Direction, BeforeValidator(_of_its_kind)]
