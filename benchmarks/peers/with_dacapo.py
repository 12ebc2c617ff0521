"""The same job in DaCapo, with the plain script's network, rate and iterations. It runs in the peers' environment.

DaCapo knows no test data, so those are a second validation set, and the first chooses among its decoder's biases.

with_dacapo.py FIBSEM_FOLDER SEED SEGMENTATION.npy
"""

import os
import random
import sys
from pathlib import Path

import h5py
import numpy as np
import torch
import zarr
from skimage.metrics import variation_of_information

ITERATIONS, PEAK_RATE = 1500, 5e-3
PARTS = {"fit": ("train", np.s_[:160]), "held": ("train", np.s_[160:]), "unseen": ("test", np.s_[:])}


def convert(folder):
    """Each part starts at 0, since DaCapo cannot validate on others."""
    placement = {"offset": [0] * 3, "voxel_size": [10] * 3, "axis_names": list("zyx"), "units": ["nm"] * 3}
    for part, (volume, columns) in PARTS.items():
        for name, kind in (("image", np.uint8), ("gt.lzf", np.uint64)):
            values = h5py.File(folder / f"{volume}-{name}.h5")["stack"][..., columns].astype(kind)
            zarr.open_group("data.zarr").array(f"{part}/{name}", values, chunks=(50,) * 3).attrs.update(placement)


def configure():
    from dacapo.experiments import RunConfig, architectures, datasplits, tasks, trainers
    from dacapo.experiments.datasplits.datasets import RawGTDatasetConfig, arrays
    from funlib.geometry import Coordinate

    def dataset(part):
        raw, labels = (
            arrays.ZarrArrayConfig(f"{part}_{n}", Path("data.zarr").resolve(), f"{part}/{name}")
            for n, name in enumerate(["image", "gt.lzf"])
        )
        scaled = arrays.IntensitiesArrayConfig(f"{part}_raw", raw, 0, 255)
        return RawGTDatasetConfig(name=part, weight=1, raw_config=scaled, gt_config=labels)

    fit, *others = map(dataset, PARTS)
    augments = trainers.gp_augments
    return RunConfig(
        name="fibsem",
        repetition=0,
        num_iterations=ITERATIONS,
        validation_interval=ITERATIONS,
        datasplit_config=datasplits.TrainValidateDataSplitConfig("split", [fit], others),
        task_config=tasks.AffinitiesTaskConfig("task", [Coordinate(n * row) for n in (1, 4) for row in np.eye(3)]),
        architecture_config=architectures.CNNectomeUNetConfig(
            name="network",
            input_shape=Coordinate([32] * 3),
            eval_shape_increase=Coordinate(20, 68, 168),
            fmaps_in=1,
            fmaps_out=8,
            num_fmaps=8,
            fmap_inc_factor=2,
            downsample_factors=[Coordinate([2] * 3)] * 2,
            padding="same",
            batch_norm=True,
        ),
        trainer_config=trainers.GunpowderTrainerConfig(
            name="trainer",
            batch_size=2,
            learning_rate=PEAK_RATE,
            num_data_fetchers=1,
            augments=[augments.SimpleAugmentConfig(), augments.IntensityAugmentConfig((0.9, 1.1), (-0.1, 0.1))],
        ),
    )


def train_and_segment():
    from dacapo.experiments.run import Run
    from dacapo.store import create_store
    from dacapo.train import train_run
    from dacapo.validate import validate_run

    create_store.create_config_store().store_run_config(config := configure())
    train_run(run := Run(config), do_validate=False)
    validate_run(run, ITERATIONS)

    def segments(dataset, parameters):
        at = create_store.create_array_store().validation_output_array(run.name, ITERATIONS, parameters, dataset)
        return zarr.open(str(at.container / at.dataset), "r")[:].astype(np.int64)

    (held, unseen), truth = run.datasplit.validate, zarr.open("data.zarr/held/gt.lzf", "r")[:].astype(np.int64)
    best = min(
        run.task.post_processor.enumerate_parameters(),
        key=lambda own: variation_of_information(truth, segments(held, own), ignore_labels=[0]).sum(),
    )
    return segments(unseen, best)


if __name__ == "__main__":
    folder, seed, result = sys.argv[1:]
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(int(seed))
    convert(Path(folder))
    Path("dacapo.yaml").write_text(f"type: files\nruns_base_dir: {Path.cwd()}\n")
    os.environ["DACAPO_OPTIONS_FILE"] = str(Path("dacapo.yaml").resolve())
    np.save(result, train_and_segment())
