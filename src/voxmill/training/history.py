"""`history.csv`: one row an iteration."""

import os
from pathlib import Path
from typing import Any

from voxmill.files import write_text
from voxmill.training.step import Step


class HistoryLogger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []
        self.iteration = 0

    def rewind(self, iteration: int) -> None:
        """Drop any later rows: the steps since the checkpoint are taken again."""
        header, *rows = (self.path.read_text(encoding="utf-8") if self.path.exists() else "").split("\n")
        rows = [row for row in rows[:-1] if row.partition(",")[0].isdecimal() and _number(row) <= iteration]
        self.columns, self.iteration = (header.split(","), _number(rows[-1])) if rows else ([], 0)
        write_text(self.path, "".join(f"{line}\n" for line in [header, *rows] if rows))

    def __call__(self, step: Step) -> None:
        cells = {"iteration": str(step.iteration)} | {name: f"{value:.7g}" for name, value in step.scalars.items()}
        self._widen(
            [name for name in cells | {"validation_loss": "", "validation_time": ""} if name not in self.columns]
        )
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(",".join(cells.get(column, "") for column in self.columns) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        self.iteration = step.iteration

    def state_dict(self) -> dict[str, Any]:
        # No checkpoint may reach the disk ahead of its rows.
        with self.path.open("a") as file:
            os.fsync(file.fileno())
        return {"history_until": self.iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rewind(state["history_until"])

    def _widen(self, new: list[str]) -> None:
        """A loss may return some of its terms only now and then."""
        if new:
            rows = [row + "," * len(new) for row in self.path.read_text(encoding="utf-8").splitlines()[1:]]
            write_text(self.path, "".join(f"{line}\n" for line in [",".join(self.columns + new), *rows]))
            self.columns += new


def _number(row: str) -> int:
    return int(row.partition(",")[0])
