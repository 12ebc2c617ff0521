"""Which data are held back, cross-validation, ensembles, and the review of labels."""

import csv
import itertools
import shutil
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from projects import Project, write_h5
from scenes import balls, experiment
from scipy import stats

import voxmill
from voxmill.cli import main
from voxmill.files import read_json
from voxmill.io import store
from voxmill.report.leaderboard import paired_p_value
from voxmill.terminal.summary import format_summary

COLLECTION = {"raw": "images", "labels": "masks", "axes": "yx", "voxel_size": None}


def write_collection(folder, names, shape=(16, 16), first_seed=0):
    for seed, name in enumerate(names, first_seed):
        for part, values in zip(("images", "masks"), balls(shape, seed)):
            (folder / part).mkdir(exist_ok=True, parents=True)
            tifffile.imwrite(folder / part / f"{name}.tif", values)


def of_split(run, split):
    return [item for dataset in run.datasets.values() if dataset.split == split for item in dataset.items]


def names_of(run, split):
    return sorted(item.name for item in of_split(run, split))


def planned(project, dataset=COLLECTION, **sweep):
    return list(project.change(datasets={"cells": dataset, "unseen": None}, sweep=sweep).plan().runs.values())


def test_the_held_back_images_are_of_every_kind_and_the_same_for_every_seed(project):
    kinds = ("control", "drug", "knockout", "rescue")
    write_collection(project.folder, [f"{kind}_{number}" for kind in kinds for number in range(5)])
    one, other = planned(project, seeds=2)
    held = names_of(one, "validation")
    assert tuple(name.partition("_")[0] for name in held) == kinds
    assert len({name.partition("_")[2] for name in held}) > 1
    assert held == names_of(other, "validation")
    assert len(set(held + names_of(one, "train"))) == 20


def test_a_run_of_the_first_release_keeps_its_last_images_and_its_loss(tmp_path):
    images = [np.arange(256, dtype=np.uint8).reshape(16, 16) + number for number in range(10)]
    dataset = {"raw": images, "labels": [image // 64 for image in images], "axes": "yx"}
    project = experiment(tmp_path, {"cells": dataset}, training={"normalise": "dataset"})
    (new,) = project.plan().runs.values()
    assert names_of(new, "validation") != ["8", "9"]
    # Version 0.1.0 gives the run of this config that name.
    (project.results / "tiny/runs/run_6a3434f1").mkdir(parents=True)
    (former,) = project.plan().runs.values()
    assert (former.name, names_of(former, "validation")) == ("run_6a3434f1", ["8", "9"])
    assert former.settings.task.inside_weight == 1


@pytest.mark.parametrize(("images", "folds"), [(5, 5), (7, 3), (23, 5)])
def test_each_image_is_in_one_fold_and_is_trained_on_by_all_others(project, images, folds):
    names = [f"{number:02}" for number in range(images)]
    write_collection(project.folder, names)
    runs = planned(project, folds=folds)
    held = [names_of(run, "validation") for run in runs]
    assert sorted(itertools.chain(*held)) == names
    assert max(map(len, held)) - min(map(len, held)) <= 1
    assert all(sorted(own + names_of(run, "train")) == names for run, own in zip(runs, held))
    prepared = [job for job in project.plan().jobs.values() if job.stage == "prepare" and job.role == "raw"]
    assert len(prepared) == folds, "all runs share one copy of each fold"


@pytest.mark.parametrize("sweep", [{}, {"folds": 3}])
def test_a_group_stays_together_also_across_datasets(project, sweep):
    write_collection(project.folder, [f"embryo{one}_t{time}" for one in range(6) for time in range(1 + one % 3)])
    write_collection(project.folder / "more", [f"day2-embryo{one}" for one in range(3, 8)], first_seed=50)
    more = {"raw": "more/images", "labels": "more/masks", "axes": "yx", "group": r"-(\w+)$"}
    runs = planned(project.change(datasets={"more": more}), COLLECTION | {"group": "^[^_]+"}, **sweep)
    for run in runs:
        trained, held = ({name.split("embryo")[1][0] for name in names_of(run, s)} for s in ("train", "validation"))
        assert held
        assert sorted([*trained, *held]) == list("01234567")


@pytest.mark.parametrize("folds", [2, 5])
def test_one_volume_is_cut_into_slabs_that_training_cannot_see(project, folds):
    runs = planned(project, {}, folds=folds)
    covered = np.zeros((45, 80), int)
    for run in runs:
        (held,) = of_split(run, "validation")
        covered[held.region.index] += 1
        assert held.region.shape == (45, 80 // folds)
        assert not any((item.context & held.region).size for item in of_split(run, "train"))
        assert sum(item.region.size for item in of_split(run, "train")) == covered.size - held.region.size
    assert (covered == 1).all()


def test_the_slices_of_one_stack_make_folds_of_neighbours(project):
    raw, labels = map(np.stack, zip(*(balls((16, 16), seed) for seed in range(9))))
    write_h5(project.folder / "stack.h5", raw=raw, labels=labels)
    dataset = {"raw": "stack.h5/raw", "labels": "stack.h5/labels", "voxel_size": [1, 1, 1]}
    runs = planned(project.change(axes="yx"), dataset, folds=3)
    held = [[item.place.index[0] for item in of_split(run, "validation")] for run in runs]
    assert held == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_a_dataset_keeps_its_weight_when_it_is_in_parts(project):
    write_collection(project.folder, "abcdefg")
    project.change(datasets={"more": {"raw": "train.h5/raw", "labels": "train-labels.h5"}})
    for run in planned(project, COLLECTION | {"weight": 3}, folds=3):
        weights = Counter()
        for dataset in run.datasets.values():
            weights[dataset.section] += dataset.weight or 0
        assert weights == pytest.approx({"cells": 3, "more": 1})


@pytest.mark.parametrize(
    ("dataset", "sweep", "words"),
    [
        ({}, {"folds": 5}, "sweep.folds: the training images or groups fill only 3 of them. Give at most 3."),
        ({"group": "x"}, {}, 'datasets.cells.group: the pattern x finds no group in the name "a_1"'),
        ({"group": "^a"}, {}, "all training images are of one group, a"),
        ({"group": "^a"}, {"folds": 2}, "Remove it, or give data of more groups"),
        ({"group": "("}, {}, "datasets.cells.group: this is no regular expression"),
        ({}, {"folds": 1}, "sweep.folds"),
    ],
)
def test_data_that_cannot_be_divided_are_refused(project, dataset, sweep, words):
    write_collection(project.folder, ["a_1", "a_2", "a_3"])
    assert words in project.change(datasets={"cells": COLLECTION | dataset, "unseen": None}, sweep=sweep).refusal()


def test_events_have_no_folds(events):
    assert "sweep.folds: these are for images" in events.change(sweep={"folds": 3}).refusal()


def test_folds_are_compared_in_pairs():
    one, other = np.random.default_rng(0).normal(size=(2, 5))
    assert paired_p_value((one - other).tolist()) == pytest.approx(stats.ttest_rel(one, other).pvalue)


@pytest.fixture(scope="module")
def cross_validated(tmp_path_factory):
    """Three folds of nine images. One image lacks a label, and one has a label on nothing."""
    project = Project.create(tmp_path_factory.mktemp("folds"))
    write_collection(project.folder, "abcdefghi", (48, 48))
    labels = tifffile.imread(project.folder / "masks/c.tif")
    tifffile.imwrite(project.folder / "masks/c.tif", labels * (labels != labels[24, 40]))
    raw = tifffile.imread(project.folder / "images/g.tif")
    labels = tifffile.imread(project.folder / "masks/g.tif")
    raw[:16, 16:32] = np.resize(raw[labels == 0], (16, 16))
    tifffile.imwrite(project.folder / "images/g.tif", raw)
    for seed, name in enumerate(("test", "new"), 100):
        write_h5(project.folder / f"{name}.h5", **dict(zip(("raw", "labels"), balls((48, 48), seed))))
    project.change(task=None, model=None).change(
        datasets={
            "cells": COLLECTION,
            "unseen": {"labels": "test.h5/labels", "voxel_size": None},
            "new": {"split": "predict", "raw": "new.h5/raw"},
        },
        task={"kind": "hot_distance", "decoder": {"threshold": [0.5, 0.7], "prominence": 0.3, "min_size": 5}},
        model={"width": 4, "depth": 2},
        training={"iterations": 80, "warmup": 10, "validate_every": 40, "checkpoint_every": 80, "batch_size": 4},
        prediction={"rounded": False},
        sweep={"folds": 3},
    )
    project.run_halving()
    return project


def folders(project):
    ensemble, *members = project.runs
    assert ensemble.name.startswith("ensemble_")
    return ensemble, members


def prediction(folder, *place):
    return store.open_image(folder.joinpath("predictions", *place, "prediction")).read()


def test_the_ensemble_predicts_the_mean_of_its_members(cross_validated):
    ensemble, members = folders(cross_validated)
    each = [prediction(member, "unseen.zarr") for member in members]
    assert np.abs(each[0] - each[1]).max() > 0.01
    np.testing.assert_allclose(prediction(ensemble, "unseen.zarr"), np.mean(each, axis=0), atol=1e-5)


def test_each_labelled_image_is_predicted_by_the_network_that_never_saw_it(cross_validated):
    ensemble, members = folders(cross_validated)
    seen = []
    for fold, member in enumerate(members, start=1):
        for image in (member / "predictions/cells_validation.zarr").glob("*/prediction"):
            name = image.parent.name
            expected = prediction(member, "cells_validation.zarr", name)
            np.testing.assert_allclose(prediction(ensemble, f"cells_fold{fold}.zarr", name), expected, atol=1e-5)
            seen.append(name)
    assert sorted(seen) == list("abcdefghi")


def test_the_ensemble_leads_the_leaderboard_and_alone_segments_new_data(cross_validated, monkeypatch):
    monkeypatch.chdir(cross_validated.folder)
    ensemble, members = folders(cross_validated)
    first, *others = cross_validated.leaderboard
    scores = [float(row["cells_validation/ap50"]) for row in others]
    assert (first["run"], first["folds"]) == (ensemble.name, "3")
    assert float(first["mean"]) == pytest.approx(np.mean(scores))
    assert float(first["interval"]) == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(scores))
    assert [(folder / "predictions/new.zarr").exists() for folder in (ensemble, *members)] == [True] + [False] * 3
    assert "which averages the predictions of 3 runs" in (ensemble.parents[1] / "report.html").read_text()
    assert "label_review.csv" in format_summary(cross_validated.plan(), ["voxmill"])
    assert not cross_validated.run_halving()


def test_the_review_names_the_wrong_labels_first(cross_validated):
    ensemble, _ = folders(cross_validated)
    rows = list(csv.DictReader((ensemble / "label_review.csv").read_text().splitlines()))
    found = {(row["image"], row["suspicion"], int(row["y"]) // 16, int(row["x"]) // 16) for row in rows[:2]}
    assert found == {("c", "found, but not labelled", 1, 2), ("g", "labelled, but not found", 0, 1)}
    assert "Labels to check" in (ensemble.parents[1] / "report.html").read_text()


@pytest.mark.slow
def test_the_ensemble_is_applied_like_any_model(cross_validated, in_empty_folder, tmp_path):
    ensemble, members = folders(cross_validated)
    model = ensemble.parents[1] / "model"
    raw, _ = balls((48, 48), 101)
    expected = prediction(ensemble, "new.zarr")
    np.testing.assert_allclose(voxmill.load(model).predict(raw, output="prediction"), expected, atol=1e-5)

    main(["export", str(model), "model.onnx"])
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"raw": np.float32(raw[None, None])})
    np.testing.assert_allclose(exported[0], expected, atol=1e-3)

    applying = Project.create(tmp_path / "applying")
    shutil.copyfile(cross_validated.folder / "new.h5", applying.folder / "new.h5")
    applying.change(**dict.fromkeys(("task", "model", "datasets", "training")))
    applying.change(model={"from": str(model)}, datasets={"new": {"raw": "new.h5/raw"}}, prediction={"rounded": False})
    applying.run_stages()
    np.testing.assert_allclose(prediction(applying.run, "new.zarr"), expected, atol=1e-5)

    tuning = Project.create(tmp_path / "tuning").change(task=None)
    tuning.change(task={"kind": "hot_distance"}, training={"init_from": str(model.parent), "freeze": "down"}).train()
    started_from = torch.load(members[0] / "model.pt")["model_state_dict"]["down.0.0.weight"]
    assert torch.equal(tuning.checkpoint(6)["model_state_dict"]["down.0.0.weight"], started_from)


@pytest.mark.slow
def test_only_the_best_point_gets_an_ensemble_and_more_training_renews_it(project):
    project.change(sweep={"folds": 3, "grid": {"training.optimizer.lr": [1e-2, 1e-3]}})
    counts = project.run_halving()
    assert (counts["train"], counts["assemble"], counts["configure"], counts["review"]) == (6, 1, 1, 1)
    first, *others = project.leaderboard
    best = min({row["training.optimizer.lr"]: float(row["mean"]) for row in others}.items(), key=lambda pair: pair[1])
    assert "ensemble" in first["run"]
    assert first["training.optimizer.lr"] == best[0]

    project.change(sweep={"grid": {"training.optimizer.lr": [float(best[0])]}}, training={"iterations": 8})
    folder = project.results / "tiny/runs" / first["run"]
    earlier = prediction(folder, "unseen.zarr")
    assert project.run_halving()["assemble"] == 1
    assert read_json(folder / "run.json")["iterations"] == 8
    assert not np.array_equal(earlier, prediction(folder, "unseen.zarr"))


def test_embeddings_are_cross_validated_but_not_averaged(project):
    project.change(task=None).change(task={"kind": "embedding"}, sweep={"folds": 2})
    plan = project.plan()
    assert "The embedding task has no ensemble, so the model is the best fold's." in plan.notes
    assert not [job for job in plan.jobs.values() if job.stage == "assemble"]
    assert len({run.configuration for run in plan.runs.values()}) == 1
