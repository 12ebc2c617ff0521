"""How the defaults fare on data as labs have them: other brightness, and labels for only a part.

VOXMILL_DATA=… .venv/bin/python benchmarks/own_data.py brightness [RUN]
VOXMILL_DATA=… .venv/bin/python benchmarks/own_data.py objects | sections
.venv/bin/python benchmarks/own_data.py batch-norm CONFIG…

Each experiment has only its datasets and its task's kind. All is written to the working directory.
"""

import argparse
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import tifffile
import torch
from jobs import example, run_workflow
from PIL import Image

import voxmill
from voxmill.metrics.instances import OBJECTS
from voxmill.metrics.scorer import Scorer
from voxmill.pipeline.context import JobContext
from voxmill.pipeline.folders import by_iteration
from voxmill.planner import make_plan
from voxmill.training import checkpoints
from voxmill.training.build import build_components
from voxmill.training.distributed import ProcessGroup
from voxmill.training.objective import MicroBatch

DATA = Path(os.environ.get("VOXMILL_DATA", ""))
RNG = np.random.default_rng(0)
CHANGES = {
    "as published, in 8 bits": lambda image: image,
    "in 12 bits": lambda image: image.astype(np.uint16) * 16,
    "as floats from 0 to 1": lambda image: image / np.float32(255),
    "a third as bright, with an offset of 40": lambda image: (image / 3 + 40).round().astype(np.uint8),
    "with one pixel in 1,000 at 65,535": lambda image: np.where(
        RNG.random(image.shape) < 1e-3, 65535, image.astype("u2")
    ),
    "with one pixel in 1,000 at 255": lambda image: np.where(RNG.random(image.shape) < 1e-3, 255, image),
}
EMPTY_FIELDS = {
    "Gaussian noise of 100 ± 5": lambda shape: RNG.normal(100, 5, shape).round().astype(np.uint16),
    "Poisson noise with a mean of 3": lambda shape: RNG.poisson(3, shape).astype(np.uint8),
    "Poisson noise with a mean of 0.1": lambda shape: RNG.poisson(0.1, shape).astype(np.uint8),
    "Gaussian noise with hot pixels": lambda shape: np.where(RNG.random(shape) < 1e-3, 4095, RNG.normal(100, 5, shape)),
    "Gaussian noise with darker corners": lambda shape: RNG.normal(100 - 20 * _corners(shape), 5),
}


def _corners(shape):
    """Return 0 in the middle, rising to 1 in the corners."""
    return sum(np.square(places / side - 0.5) for places, side in zip(np.indices(shape), shape)) * 2


def _image_of(mask):
    return mask.parents[1] / "images" / f"{mask.stem}.png"


def _train(name, datasets, kind):
    _, (row,) = run_workflow({"name": name, "datasets": datasets, "task": {"kind": kind}})
    print({column: value for column, value in row.items() if column.endswith(("ap50", "dice", "voi"))})
    return Path("results", name, "runs", row["run"])


def brightness(run, split):
    """Score one model for nuclei on the same images with other intensities, and on empty fields."""
    run = run or _train("nuclei", example("nuclei")["datasets"], "hot_distance")
    model = voxmill.load(run, device="cpu")
    masks = sorted((DATA / "nuclei" / split / "masks").iterdir())
    pairs = [(np.array(Image.open(_image_of(mask)))[..., 0], tifffile.imread(mask)) for mask in masks]
    for name, change in CHANGES.items():
        scorer = Scorer([OBJECTS], [""], (1, 1))
        for image, truth in pairs:
            scorer.add({"": truth}, {"": model.predict(change(image))}, np.ones(truth.shape, bool))
        print(f"{name}: ap50 {scorer.scores()['ap50']:.3f}", flush=True)
    for name, field in EMPTY_FIELDS.items():
        print(f"{name}: {model.predict(field((512, 512))).max()} objects", flush=True)


def objects():
    """Train on 15 random nuclei of one crowded image, and test on six more images of its size and density."""
    masks = {file: tifffile.imread(file) for file in sorted((DATA / "nuclei/train/masks").iterdir())}
    first, *others = (file for file, ids in masks.items() if ids.shape == (520, 696) and 90 < len(np.unique(ids)) < 160)
    chosen = RNG.choice(np.unique(masks[first])[1:], 15, replace=False)
    tifffile.imwrite("fifteen.tif", masks[first] * np.isin(masks[first], chosen))
    for folder, files in {"images": map(_image_of, others[:6]), "masks": others[:6]}.items():
        Path(folder).mkdir(exist_ok=True)
        for file in files:
            shutil.copyfile(file, Path(folder, file.name))
    datasets = {
        "some": {"raw": str(_image_of(first)), "labels": {"path": "fifteen.tif", "annotated": "objects"}},
        "unseen": {"split": "test", "raw": "images", "labels": "masks", "axes": "yx"},
    }
    _train("objects", datasets, "hot_distance")


def sections():
    """Train on every tenth section of fibsem, and test on all of its test volume."""
    with h5py.File(DATA / "fibsem/train-gt.lzf.h5") as file:
        labels = file["stack"][...]
    np.save("tenth.npy", labels * (np.arange(len(labels)) % 10 == 5)[:, None, None])
    datasets = example("fibsem")["datasets"]
    datasets["medulla"]["labels"] = {"path": "tenth.npy", "annotated": "sections"}
    _train("sections", datasets, "affinities")


def batch_norm(configs):
    """Compare a run's averaged statistics of batch norm with those that its averaged weights really have."""
    plan = make_plan(configs)
    work = JobContext.of(plan, next(job.id for job in plan.jobs.values() if job.stage == "train"), 1)
    run = build_components(work, torch.device("cpu"), ProcessGroup(), resumed=True)
    trainer, model = run.trainer, run.trainer.objective.model
    for iteration, checkpoint in by_iteration(work.folder.checkpoints, ".pt").items():
        trainer.load_state_dict(checkpoints.load(checkpoint))
        averaged = run.validation.measure()
        with trainer.ema.in_place(), torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                    layer.reset_running_stats()
                    layer.momentum = None
            for number in range(1, 25):
                trainer.objective(MicroBatch(run.source[number]))
            measured = {name: value.clone() for name, value in model.state_dict().items()}
        trainer.ema.values = measured
        print(
            f"iteration {iteration}: validation loss {averaged:.4f}, and {run.validation.measure():.4f} measured anew"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=["brightness", "objects", "sections", "batch-norm"])
    parser.add_argument("paths", type=Path, nargs="*", help="a trained run for brightness; the configs for batch-norm")
    parser.add_argument("--split", default="test", choices=["validation", "test"], help="the images for brightness")
    options = parser.parse_args()
    if options.trial == "brightness":
        brightness(next(iter(options.paths), None), options.split)
    elif options.trial == "batch-norm":
        batch_norm(options.paths)
    else:
        {"objects": objects, "sections": sections}[options.trial]()
