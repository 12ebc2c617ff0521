"""What every head is."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from voxmill.errors import UserError
from voxmill.metrics.events import HeadResult
from voxmill.settings import BaseConfig, Derived, PositiveFloat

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
