"""An event's direction."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from voxmill.errors import UserError
from voxmill.metrics.events import DirectionResult, HeadResult
from voxmill.tasks._heads.head import Columns, Head, finite

if TYPE_CHECKING:
    from torch import Tensor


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
