"""`history.csv`: one row an iteration."""

import os
from pathlib import Path

from voxmill.files import write_text
from voxmill.training.loop import Step


class History:
    """Starts after `iteration`, and drops any later rows: the steps since the checkpoint are taken again."""

    def __init__(self, path: Path, iteration: int, sync_every: int) -> None:
        self.path, self.sync_every = path, sync_every
        lines = path.read_text().splitlines(keepends=True) if iteration and path.exists() else []
        rows = [line for line in lines[1:] if line.endswith("\n") and int(line.split(",")[0]) <= iteration]
        write_text(path, "".join(lines[:1] + rows))
        self.columns = lines[0].strip().split(",") if lines else []

    def __call__(self, step: Step) -> None:
        cells = {"iteration": str(step.iteration)} | {name: f"{value:.7g}" for name, value in step.scalars.items()}
        with self.path.open("a") as file:
            if not self.columns:
                self.columns = list(dict.fromkeys([*cells, "validation_loss"]))
                print(*self.columns, sep=",", file=file)
            print(*(cells.get(column, "") for column in self.columns), sep=",", file=file, flush=True)
            if step.due(self.sync_every):
                # No checkpoint may reach the disk ahead of its rows.
                os.fsync(file.fileno())
