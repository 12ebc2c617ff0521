"""A value of an event, and how uncertain it is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np

from voxmill.errors import UserError
from voxmill.metrics.events import HeadResult, RegressionResult
from voxmill.settings import Auto, Derived, PositiveFloat
from voxmill.tasks._heads.head import Columns, Head, finite

if TYPE_CHECKING:
    from torch import Tensor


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
