"""What `voxmill sync` and `voxmill status` cost for a long run, as a multiple of their cost for a short one.

    .venv/bin/python benchmarks/long_history.py

Both runs have been synced, and then gain the same number of iterations. The time is that of the CPU, without imports.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from statistics import median

from fixed_cost import images
from jobs import run_workflow

from voxmill.cli import main
from voxmill.pipeline.folders import RunFolder

SHORT, LONG = 5_000, 500_000
NEW_ITERATIONS = 100
REPEATS = 7


def lengthen(folder, first, last):
    """Repeat the run's last two rows, of which the second has a validation, as if it had trained on."""
    *_, plain, validated = (row.partition(",")[2] for row in folder.history_file.read_text().splitlines()[:7])
    with folder.history_file.open("a") as file:
        file.writelines(f"{number},{plain if number % 100 else validated}\n" for number in range(first, last + 1))


def cpu_seconds(*arguments):
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        main([*arguments, "config.yaml"])
    return time.process_time() - began


def costs(length):
    with tempfile.TemporaryDirectory() as place, contextlib.chdir(place):
        run_workflow(images(1) | {"results": f"{place}/results"})
        folder = RunFolder(next(Path("results/tiny/runs").iterdir()))
        lengthen(folder, 7, length)
        cpu_seconds("sync")
        rounds = []
        for first in range(length + 1, length + REPEATS * NEW_ITERATIONS, NEW_ITERATIONS):
            lengthen(folder, first, first + NEW_ITERATIONS - 1)
            rounds.append({command: cpu_seconds(command) for command in ("sync", "status")})
    return {command: median(seconds[command] for seconds in rounds) for command in rounds[0]}


if __name__ == "__main__":
    short, long = costs(SHORT), costs(LONG)
    for command in short:
        ratio = long[command] / short[command]
        print(f"{command}: {ratio:.2f} times as much at {LONG:,} iterations as at {SHORT:,} ({long[command]:.3f} s)")
