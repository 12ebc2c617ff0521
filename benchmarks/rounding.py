"""What rounding predictions to 8 bits saves on the disk, and what it does to the test score of the same weights.

VOXMILL_DATA=… .venv/bin/python benchmarks/rounding.py fibsem [--iterations N] [--folder DIR]
"""

import argparse
import contextlib
import math
import tempfile
from pathlib import Path

import zarr
from jobs import example, run_workflow

from voxmill.files import read_json
from voxmill.pipeline.cleanup import size_of


def main(name, iterations):
    config = example(name)
    config["training"] = (
        config.get("training", {}) | {"device": "cpu"} | ({"iterations": iterations} if iterations else {})
    )
    for rounded in (False, True):
        config["prediction"] = config.get("prediction", {}) | {"rounded": rounded}
        _, (row,) = run_workflow(config)
        run = Path("results", config["name"], "runs", row["run"])
        ranking = read_json(run / "decoder.json")["ranking"]
        images = list(run.glob("predictions/unseen.zarr/**/prediction"))
        shapes = [zarr.open_array(image / "0").shape for image in images]
        size = sum(map(size_of, images)) / sum(math.prod(shape[1:]) for shape in shapes)
        score = read_json(run / "metrics.json")["unseen"][ranking]
        print(
            f"{name}, rounded: {rounded}: {ranking} {score:.4f}; {size:.2f} bytes a voxel for {shapes[0][0]} channels"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example")
    parser.add_argument("--iterations", type=int)
    parser.add_argument("--folder", help="where to keep the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(arguments.folder or folder):
        main(arguments.example, arguments.iterations)
