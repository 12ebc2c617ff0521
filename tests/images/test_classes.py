"""The tasks with classes, from a config to scores."""

import csv
import json
from collections import Counter

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from mlflow import MlflowClient
from projects import assert_same_training, write_h5
from scipy import ndimage
from sklearn.metrics import f1_score

from voxmill.cli import main
from voxmill.images.dataset import open_patches, open_targets
from voxmill.io import store
from voxmill.pipeline.context import JobContext
from voxmill.sampling.random_location import count_cells
from voxmill.session import Session

CLASSES = {"bright": [10, 11], "dark": [20]}
SIZES = {2: [4, 5], 3: [40, 4, 5]}


def spots(shape, seed):
    """Raw, and labels in which 10 and 11 are bright, 20 is dark and 3 is neither."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.standard_normal(shape), [0.5, 2.5, 2.5][-len(shape) :])
    field /= field.std()
    labels = np.select([field > 1.5, field > 0.8, field < -0.8], [11, 10, 20], 3).astype(np.uint8)
    return (100 + 60 * np.isin(labels, (10, 11)) - 60 * (labels == 20) + rng.normal(0, 5, shape)), labels


def with_spots(project, ndim=2, **task):
    for seed, (dataset, name) in enumerate({"cells": "train", "unseen": "test"}.items()):
        raw, labels = spots((4, 45, 80)[-ndim:], seed)
        write_h5(f"{name}.h5", raw=raw)
        write_h5(f"{name}-labels.h5", labels=labels)
        project.change(datasets={dataset: {"voxel_size": SIZES[ndim], "axes": "zyx"[-ndim:]}})
    return project.change(task=None).change(task=task, training={"patch": [2, 16, 16][-ndim:]})


def learning(project):
    return project.change(training={"iterations": 120, "validate_every": 40, "warmup": 5, "optimizer": {"lr": 0.02}})


def class_files(**values):
    labels = spots((45, 80), seed=0)[1]
    write_h5("classes.h5", **{name: 255 * np.isin(labels, own) for name, own in values.items()})
    return {"labels": None, "classes": {name: f"classes.h5/{name}" for name in values}}


def scores(project):
    return json.loads((project.run / "metrics.json").read_text())["unseen"]


def segmentation(project):
    return zarr.open_array(project.run / "predictions/unseen.zarr/segmentation/0", mode="r")[:]


@pytest.mark.parametrize(
    ("kind", "ndim"),
    [
        *[("distance", 3), ("hot_distance", 2), ("one_hot", 3)],
        *(pytest.param(*p, marks=pytest.mark.slow) for p in [("distance", 2), ("hot_distance", 3), ("one_hot", 2)]),
    ],
)
def test_classes_are_learnt_and_scored_inside_the_mask(project, kind, ndim):
    truth = spots((4, 45, 80)[-ndim:], seed=1)[1]
    write_h5("mask.h5", mask=(mask := np.indices(truth.shape)[-2] < 30))
    learning(with_spots(project, ndim, kind=kind, classes=CLASSES))
    project.change(datasets={name: {"mask": "mask.h5"} for name in ("cells", "unseen")}, prediction={"export": "tiff"})
    project.change(training={"augment": {"rotate": 20}}, model={"per_section": kind == "distance" and ndim == 3})
    project.run_stages()
    found = segmentation(project)
    for number, (name, values) in enumerate(CLASSES.items()):
        own = found == number + 1 if kind == "one_hot" else found[number] == 1
        expected = f1_score(np.isin(truth, values)[mask], own[mask])
        assert 0.7 < scores(project)[f"dice/{name}"] == pytest.approx(expected)
    np.testing.assert_array_equal(tifffile.imread(project.run / "predictions/unseen.tif"), found)
    with tifffile.TiffFile(project.run / "predictions/unseen.tif") as file:
        assert "1: bright, 2: dark" in file.ome_metadata
    page = (project.results / "tiny/report.html").read_text()
    assert "Its Dice score (dice) is 0." in page
    labelled = np.isin(truth, CLASSES["dark"]) & mask
    assert f"dark: Of the labelled {'voxels' if ndim == 3 else 'pixels'}, " in page
    counts = json.loads((project.run / "findings.json").read_text())["datasets"]["unseen"]["findings"][1]["counts"]
    assert Counter(counts) == Counter(
        found=(own & labelled).sum(), missed=(~own & labelled).sum(), false=(own & mask & ~labelled).sum()
    )


def test_objects_come_with_a_table_also_from_the_command(project):
    task = {"kind": "hot_distance", "classes": CLASSES, "decoder": {"kind": "components", "threshold": 0.5}}
    learning(with_spots(project, **task)).change(datasets={"unseen": {"offset": [100, 0]}}).run_stages()
    assert scores(project)["ap50"] > 0.4
    rows = list(csv.DictReader((project.run / "predictions/unseen.objects.csv").read_text().splitlines()))
    layers = dict(zip(CLASSES, segmentation(project)))
    assert len(rows) == sum(len(np.unique(layer)) - 1 for layer in layers.values())
    for row in rows:
        y, x = np.nonzero(layers[row.pop("class")] == int(row.pop("id")))
        y, x = 100 + 4 * y, 5 * x
        expected = [len(y), 20 * len(y), y.mean(), x.mean(), y.min() - 2, x.min() - 2.5, y.max() + 2, x.max() + 2.5]
        assert [float(value) for value in list(row.values())[: len(expected)]] == pytest.approx(expected)

    main(["predict", str(project.run), "test.h5", "out.tif"])
    np.testing.assert_array_equal(tifffile.imread("out.tif"), segmentation(project))
    assert len((project.folder / "out.objects.csv").read_text().splitlines()) == len(rows) + 1

    main(["predict", str(project.run), "test.h5", "out.h5", "--overwrite"])
    with h5py.File("out.h5") as file:
        assert list(file["segmentation"].attrs["classes"]) == [*CLASSES]
        assert list(file["prediction"].attrs["channels"]) == [*CLASSES, "distance bright", "distance dark"]

    project.change(task={"decoder": {"kind": "threshold"}})
    assert "train" not in project.run_stages()
    assert not (project.run / "predictions/unseen.objects.csv").exists()


def test_affinities_find_a_real_background_and_rank_beside_distances(project):
    for seed, name in enumerate(["train", "test"]):
        raw, labels = spots((64, 128), seed)
        write_h5(f"{name}.h5", raw=raw)
        write_h5(f"{name}-labels.h5", labels=ndimage.label(np.isin(labels, (10, 11)))[0])
    decoders = {"affinities": {"short_bias": 0.5, "long_bias": 0.5}, "distance": {"prominence": 0.3}}
    tasks = [{"kind": kind, "decoder": decoder} for kind, decoder in decoders.items()]
    learning(project).change(sweep={"grid": {"task": tasks}}).run_stages()
    rows = list(csv.DictReader((project.results / "tiny/leaderboard.csv").read_text().splitlines()))
    assert min(float(row["unseen/ap50"]) for row in rows) > 0.6
    assert float(rows[0]["cells_validation/ap50"]) >= float(rows[1]["cells_validation/ap50"])


def test_zeros_are_learnt(project):
    learning(with_spots(project, kind="zeros", channels=2)).run_stages()
    assert scores(project)["zero_share"] > 0.9


@pytest.mark.filterwarnings("ignore")
def test_a_class_that_validation_lacks_is_shown_as_absent(project):
    with_spots(project, kind="one_hot", classes=CLASSES)
    labels = spots((45, 80), seed=0)[1]
    labels[:, 60:][labels[:, 60:] == 20] = 3
    write_h5("train-labels.h5", labels=labels)
    project.run_stages()
    found = json.loads((project.run / "metrics.json").read_text())["cells_validation"]
    assert (found["dice/dark"], found["dice"]) == (None, found["dice/bright"])
    assert "<td>absent</td>" in (project.results / "tiny/report.html").read_text()
    assert "nan" not in (project.results / "tiny/leaderboard.csv").read_text().lower()
    main(["sync", str(project.config)])
    client = MlflowClient(f"sqlite:///{project.results}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    assert {"cells_validation/dice/bright", "cells_validation/dice/dark"} & set(run.data.metrics) == {
        "cells_validation/dice/bright"
    }


def test_a_file_for_each_class_trains_as_values_do(project, tmp_path_factory):
    with_spots(project, kind="one_hot", classes=CLASSES)
    files = class_files(**CLASSES)
    other = project.copy(tmp_path_factory.mktemp("other") / "files").change(datasets={"cells": files})
    assert_same_training(project.train(), other.train())


@pytest.mark.slow
def test_a_cache_trains_as_memory_does(project, tmp_path_factory):
    with_spots(project, kind="distance", classes=CLASSES).change(training={"augment": {"elastic": True}})
    raw, labels = spots((600, 700), seed=0)
    write_h5("train.h5", raw=raw)
    write_h5("train-labels.h5", labels=labels)
    other = project.copy(tmp_path_factory.mktemp("other") / "cache").change(training={"memory_mib": 3})
    assert_same_training(project.train(), other.train())


def test_datasets_are_drawn_by_weight_and_can_be_previewed(project):
    small = {"raw": "test.h5/raw", "labels": "test-labels.h5", "voxel_size": [4, 4], "region": {"y": [0, 16]}}
    project.change(datasets={"unseen": None, "small": small | {"weight": 3}})
    assert "train" not in project.run_stages(until="preview")
    assert len(list(project.results.glob("tiny/previews/*.png"))) == 1
    plan = Session.begin([project.config], {}).plan
    work = JobContext.of(plan, next(job.id for job in plan.jobs.values() if job.stage == "train"), threads=1)
    places = open_patches(work, range(400))[1].places
    assert np.mean([place.dataset == "small" for place in places]) == pytest.approx(0.75, abs=0.06)


def test_what_changes_the_training_changes_the_run(project):
    with_spots(project, kind="one_hot", classes=["bright", "dark"])
    project.change(datasets={"cells": class_files(**CLASSES), "unseen": None})
    names = set(project.plan().runs)
    names |= set(project.change(task={"classes": ["dark", "bright"]}).plan().runs)
    names |= set(project.change(datasets={"cells": {"weight": 2}}).plan().runs)
    assert len(names) == 3
    assert set(project.change(task={"tolerance": 9, "decoder": "components"}).plan().runs) < names


@pytest.mark.parametrize(
    ("task", "dataset", "message"),
    [
        ({"classes": {"a": [1, 2], "b": 2}}, {}, "task.classes: the value 2 is in a and in b."),
        ({"classes": [10, 20]}, {}, "task.classes: give each class a name"),
        ({"classes": {"a": "0-128"}}, {}, "task.classes.a: this is a range."),
        ({"classes": {"a": 0, "32": None}}, {}, "32 stands alone."),
        ({"tolerance": 2}, {}, "task.tolerance: 2 is less than a voxel"),
        ({"classes": ["a"]}, {}, "task.classes.a: it has no label values"),
        ({"classes": CLASSES}, {"annotates": "drak"}, 'annotates: task.classes has no "drak". Did you mean "dark"?'),
        ({}, {"labels": None, "classes": {"a": "train-labels.h5"}}, "Add `classes: [a]` to it."),
        ({"kind": "affinities"}, {"annotates": "a"}, "annotates: this task has no classes."),
        ({"classes": CLASSES}, {"classes": {"dark": "test.h5"}}, "these files stand for `labels`"),
        ({"classes": CLASSES}, {"labels": {"path": "train-labels.h5", "connected": True}}, "would change the classes"),
        ({"decoder": "watershed"}, {}, "task.decoder.kind: one_hot has no such decoder."),
        ({"decoder": {"threshold": 0.5}}, {}, "takes no `threshold`"),
        (
            {"kind": "distance", "decoder": {"by_class": {"a": {}}}},
            {},
            "a: there is no such class",
        ),
        ({"kind": "distance", "scale": 0.06}, {}, "task.scale: 0.06 is 0.015 voxels."),
        ({}, {"raw": "$NO_SUCH_VARIABLE/a.tif"}, "the variable NO_SUCH_VARIABLE is not set"),
    ],
)
def test_refusals(project, task, dataset, message):
    assert message in with_spots(project, **{"kind": "one_hot"} | task).change(datasets={"cells": dataset}).refusal()


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ({"missing_sections": 0.1}, "missing_sections: these data are 2D"),
        ({"elastic": {"spacing": 8}}, "elastic.spacing: 8 is 2 voxels. It is in world units"),
        ({"elastic": {"jitter": 100}}, "would fold the image"),
        ({"blur": 0.01}, "blur: 0.01 is 0.0025 voxels"),
    ],
)
def test_augmentation_that_does_not_fit_is_refused(project, augment, message):
    assert message in project.change(training={"augment": augment}).refusal()


def test_a_warp_that_would_not_fit_in_memory_is_refused(project):
    with_spots(project, 3, kind="distance", scale=256).change(voxel_size=[4, 4, 4], training={"augment": {"scale": 1}})
    assert "each patch would warp 514×528×528 voxels" in project.refusal()


@pytest.mark.parametrize(
    ("classes", "files", "message"),
    [
        (
            {"a": [10, 12]},
            {},
            "12 occurs nowhere in the training and validation labels. They hold: 3, 10, 11, 20.",
        ),
        (["a", "b"], {"a": [10, 11], "b": [11]}, "a and b share voxels"),
        (["a", "b"], {"a": [10], "b": [99]}, "task.classes.b: no training dataset has a voxel of it"),
    ],
)
def test_labels_that_do_not_fit_the_classes_stop_before_targets(project, capsys, classes, files, message):
    with_spots(project, kind="one_hot", classes=classes)
    project.change(datasets={"unseen": None, "cells": class_files(**files) if files else {}})
    assert message in project.failure(capsys)
    assert not (project.results / "targets").exists()


def test_a_distance_mask_that_leaves_nothing_is_an_error(project, capsys):
    write_h5("mask.h5", mask=np.indices((45, 80)).sum(axis=0) % 2)
    with_spots(project, kind="distance", classes=CLASSES, mask_distances=True)
    project.change(datasets={"cells": {"mask": "mask.h5"}})
    assert "task.mask_distances: it leaves no voxel" in project.failure(capsys)


def test_a_class_file_of_several_values_must_be_meant(project, capsys):
    with_spots(project, kind="distance", classes=["all"])
    project.change(datasets={"unseen": None, "cells": {"labels": None, "classes": {"all": "train-labels.h5"}}})
    assert "classes.all: train-labels.h5/labels: it is not binary: it holds 3 and 20." in project.failure(capsys)
    project.change(datasets={"cells": {"classes": {"all": {"path": "train-labels.h5", "nonzero": True}}}})
    project.run_stages(until="targets")
    assert "cells is 100% all." in capsys.readouterr().err


def test_the_kind_of_task_and_augmentation_as_a_whole_can_be_swept(project):
    grid = {"task.kind": ["distance", "one_hot"], "training.augment": [True, False]}
    runs = with_spots(project, kind="distance", classes=CLASSES).change(sweep={"grid": grid}).plan().runs.values()
    found = {(type(run.settings.task).__name__, run.settings.training.augment.mirror) for run in runs}
    assert found == {(task, mirror) for task in ("Distance", "OneHot") for mirror in (None, False)}


def test_targets_and_anchors_are_put_together_from_blocks(project):
    raw, labels = spots((3, 270, 300), seed=0)
    write_h5("train.h5", raw=raw)
    write_h5("train-labels.h5", labels=labels)
    validation = {"split": "validation", "raw": "train.h5", "labels": "train-labels.h5", "region": {"x": [0, 20]}}
    place = {"voxel_size": SIZES[3], "axes": "zyx"}
    project.change(task=None, datasets={"unseen": None, "cells": place, "other": validation | place})
    project.change(task={"kind": "distance", "classes": CLASSES}, training={"patch": [2, 16, 16]})
    project.run_stages(until="targets")
    plan = project.plan()
    work = JobContext.of(plan, next(job.id for job in plan.jobs.values() if job.stage == "train"), threads=1)
    dataset, task = work.run.datasets["cells"], work.settings.task
    item, _, cells = open_targets(
        work.prepared.open_labels(dataset.items[0]), plan.paths.targets(work.run.targets_key(dataset))
    )
    assert len(list(store.blocks(item.labels))) == 4
    np.testing.assert_array_equal(cells, count_cells(item, item.labels.box, task.members))
    for name, whole in task.targets(item, item.labels.box).items():
        np.testing.assert_array_equal(item.targets[name].read(), whole)
