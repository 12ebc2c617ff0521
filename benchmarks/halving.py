"""Halving against the whole grid, on 16 short runs of `fibsem`. It takes half an hour, and writes to ./results.

VOXMILL_DATA=… .venv/bin/python benchmarks/halving.py
"""

from jobs import example, run_workflow

GRID = {"training.optimizer.lr": [3e-4, 1e-3, 3e-3, 1e-2], "model.width": [4, 8], "task.lsds": [False, True]}
SCORE = "medulla_validation/voi"


def sweep(halving):
    config = example("fibsem", "basic") | {"name": "halving", "sweep": {"grid": GRID, "halving": halving}}
    config["training"] |= {"iterations": 800, "patch": [24] * 3, "threads": 1, "log_level": "warning"}
    del config["datasets"]["unseen"]
    _, rows = run_workflow(config, cores=2)
    return rows, sum(int(row["iterations"]) for row in rows)


if __name__ == "__main__":
    (winner, *_), spent = sweep(halving=True)
    # The grid continues those runs, which gives the weights that it would have had.
    grid, whole = sweep(halving=False)
    print(f"Halving took {spent:,} of {whole:,} iterations: {spent / whole:.0%}.")
    for place, row in enumerate(grid, start=1):
        print(f"{place:2} {float(row[SCORE]):.3f} {row['run']}", "is its winner" * (row["run"] == winner["run"]))
