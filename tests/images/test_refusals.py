"""Bad input is one message that names the key or file, the cause and the way out."""

import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image
from projects import write_h5


def cells(**settings):
    return {"datasets": {"cells": settings}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainig": {}}, 'trainig: unknown key. Did you mean "training"?'),
        (cells(lables="x"), 'datasets.cells.lables: unknown key. Did you mean "labels"?'),
        ({"task": {"lsds": {"sigmaa": 3}}}, 'task.lsds.sigmaa: unknown key. Did you mean "sigma"?'),
        ({"task": {"kind": "afinities"}}, 'task.kind: there is no task "afinities". Did you mean "affinities"?'),
        ({"task": "affinities"}, "task.kind: this is missing. Write `task: {kind: affinities}`"),
        ({"name": None}, "name: this is missing."),
        ({"name": "../up"}, 'name: "../up" cannot name a folder.'),
        ({"name": "targets"}, 'name: the results keep "targets"'),
        ({"datasets": {"a/b": {"phantom": {"shape": [9, 9]}}}}, 'datasets.a/b: "a/b" cannot name a folder.'),
        ({"results": "train.h5/here"}, "results: train.h5 is a file."),
        ({"training": {"iterations": "many"}}, 'training.iterations: "many" has the wrong type. Give a whole number.'),
        ({"training": {"iterations": True}}, 'training.iterations: "true" has the wrong type.'),
        ({"training": {"iterations": "1e99999"}}, "training.iterations: 1e99999 is too large."),
        ({"training": {"iterations": 0}}, 'training.iterations: "0" is not allowed. It must be greater than 0.'),
        ({"training": {"optimizer": {"lr": "nan"}}}, 'training.optimizer.lr: "nan" has the wrong type.'),
        ({"training": {"patch": 32}}, 'training.patch: "32" has the wrong type. Give a list in [brackets].'),
        ({"training": {"patch": [16, 2.5]}}, 'training.patch[1]: "2.5" has the wrong type.'),
        (
            {"training": {"patch": [8, 8, 8]}},
            "training.patch: [8, 8, 8] does not fit the data. Give one number each for y, x.",
        ),
        (
            {"training": {"patch": [15, 16]}},
            "training.patch: [15, 16] does not fit the network, which pools by 2×2 in all. "
            "Give multiples of that, such as [16, 16]",
        ),
        ({"training": {"patch": [2, 2], "batch_size": 1}}, "leaves one voxel at the lowest level"),
        ({"model": {"kind": "resnet"}}, 'model.kind: there is no model "resnet". Give unet, resnet18, resnet34'),
        (
            {"model": {"kind": "nets.py:Net"}},
            "this is for the built-in models. Give your model's arguments under `args`",
        ),
        ({"model": {"args": {"size": 2}}}, "model.args: this is for a model of your own."),
        ({"loss": "nets.py"}, 'loss.kind: "nets.py" names no class or function.'),
        ({"loss": "nets.py:Loss"}, "loss.kind: nets.py does not exist."),
        ({"loss": "lab.losses.Dice"}, "there is no lab/losses.py in"),
        ({"loss": {"inputs": [["raw"]]}}, "loss.inputs.0: a list here becomes a tensor"),
        ({"training": {"devices": 3}}, "training.batch_size: 2 samples cannot be shared out evenly"),
        ({"training": {"device": "gpu"}}, 'training.device: "gpu" is no device.'),
        ({"training": {"schedule": "step"}}, "training.schedule: say when the rate falls"),
        ({"training": {"schedule": {"every": 5}}}, "training.schedule.every: the constant schedule does not take"),
        ({"training": {"optimizer": {"args": {"lr": 1}}}}, "training.optimizer.args.lr: this is a setting of its own"),
        ({"training": {"init_from": "earlier"}}, "training.init_from: earlier does not exist, neither here nor in"),
        (cells(arrays={"target": "train.h5"}), "datasets.cells.arrays.target: voxmill uses this name itself."),
        (cells(arrays={"prior": "prior.h5"}), "datasets.cells.arrays.prior: prior.h5 does not exist."),
        ({"model": {"pooling": [[2, 2], [2, 2]]}}, "model.depth: 2 poolings make 3 levels."),
        ({"task": {"offsets": [[1, 0, 0]]}}, "task.offsets: [1, 0, 0] does not fit the data."),
        ({"task": {"offsets": [[0, 1], [0, 1]]}}, "task.offsets: [0, 1] occurs twice."),
        ({"task": {"lsds": {"sigma": 0.08}}}, "task.lsds.sigma: 0.08 is 0.02 voxels. It is in world units"),
        (cells(raw="trian.h5/raw"), 'datasets.cells.raw: trian.h5 does not exist. Did you mean "train.h5"?'),
        (
            cells(raw="train.h5/image"),
            'train.h5 has no array "image". It holds: raw (45×80, uint8). Write train.h5/raw.',
        ),
        (cells(raw="experiment.yaml"), "experiment.yaml is in no format that voxmill reads."),
        (cells(raw="https://example.org/a.h5"), "Any other file is a download, which needs its checksum."),
        (cells(raw="*.png"), "*.png matches no file that voxmill reads."),
        (cells(raw="data\\raw.tif"), "Write paths with /."),
        (cells(raw="train.h5:raw"), "Write train.h5/raw."),
        ({"training.seed": 1}, 'training.seed: unknown key. Nest it under "training".'),
        ({"training": {"lr": 1}}, 'training.lr: unknown key. It belongs under "optimizer".'),
        ({"task": {"lsds": 80}}, 'task.lsds: "80" has the wrong type. Give `key: value` pairs, of sigma, '),
        (cells(labels=None), "datasets.cells.labels: this is missing."),
        (cells(split="training"), "datasets.cells.split: \"training\" is not allowed. It must be 'train', "),
        (cells(split="test"), "datasets: none is for training."),
        (
            cells(region={"x": [0, 81]}),
            "datasets.cells.region: x: [0, 81] is no part of the data. Stay within [0, 80].",
        ),
        (cells(region={"z": [0, 1]}), "datasets.cells.region: the data have no axis z."),
        (cells(voxel_size=[4, 4, 4]), "datasets.cells.voxel_size: 4×4×4 does not fit the data."),
        (
            cells(voxel_size=None),
            "unseen: test.h5: its voxel size is 4×4 (no unit), and that of cells is unknown. Give both",
        ),
        (cells(unit="nm"), "unseen: test.h5: its voxel size is 4×4 (no unit), and that of cells is 4×4 nm. Give both"),
        (cells(voxel_size=[4000, 4000]), "Resampling is limited to a factor of 32. Check `voxel_size` and `unit`."),
        (cells(labels={"path": "train-labels.h5", "offset": [0, 4]}), "it reaches from voxel 0×1 to 45×81 of raw"),
        (
            cells(raw="test.h5", region={"x": [70, 80]}),
            "it shares voxels with cells (split: train), so its scores would flatter: 45×10 of test.h5/raw.",
        ),
        (cells(unit="nanometr"), 'datasets.cells.unit: "nanometr" is no unit'),
        (cells(raw="test.h5", labels="test-labels.h5"), "datasets.unseen: it shares voxels with cells"),
        (
            {"sweep": {"grid": {"training.optimiser.lr": [1]}}},
            'sweep.grid: training.optimiser: unknown key. Did you mean "optimizer"?',
        ),
        ({"sweep": {"grid": {"training.optimizer.lr": ["1e-3", 0.001]}}}, "are the same run."),
        ({"sweep": {"grid": {"name": ["a"]}}}, "sweep.grid: name belongs to the experiment"),
        ({"sweep": {"grid": {f"key{n}": [0] * 10 for n in range(9)}}}, "it has 1,000,000,000 combinations"),
    ],
)
def test_a_wrong_setting(project, change, message):
    said = project.change(**change).refusal()
    assert said.startswith("experiment.yaml: ")
    assert message in said
    assert "\n" not in said


@pytest.mark.parametrize(
    ("role", "shape", "message"),
    [
        ("labels", (45, 79), "datasets.cells.labels: odd.h5: its 45×79 is read as yx, but raw's 45×80 is read as yx."),
        ("labels", (45, 80, 3), "datasets.cells.labels: odd.h5: its shape 45×80×3 has 3 channels"),
        ("labels", (2, 45, 80), "has 2 channels"),
        ("mask", (80, 45), "datasets.cells.mask: odd.h5: its 80×45 is read as yx"),
        ("raw", (9, 45, 80), "test.h5: it has 1 channel, but the network takes 9 channels."),
        ("raw", (7,), "odd.h5/values (7, uint8) is no image."),
    ],
)
def test_a_wrong_shape(project, role, shape, message):
    write_h5("odd.h5", values=np.indices(shape).sum(0).astype(np.uint8))
    assert message in project.change(**cells(**{role: "odd.h5"})).refusal()


def test_three_sections_or_three_colours(project):
    write_h5("odd.h5", raw=np.ones((3, 45, 80)), labels=np.ones((3, 45, 80)))
    project.change(**cells(raw="odd.h5/raw", labels="odd.h5/labels", voxel_size=None))
    assert "Give `axes: zyx` or `axes: cyx`." in project.refusal()


def test_files_that_disagree_on_their_place(project):
    write_h5("odd.h5", {"offset": [8, 0]}, labels=np.ones((45, 80)))
    said = project.change(**cells(labels="odd.h5")).refusal()
    assert "datasets.cells.offset: the files say 0×0 for raw and 8×0 for labels." in said


@pytest.mark.parametrize(
    "name", ["cut.h5", "cut.tif", "pages.tif", "imagej.tif", "one page.tif", "cut.mrc", "cut.npy", "cut.png"]
)
def test_a_truncated_file(project, name):
    stack, file = np.ones((9, 45, 80), np.uint8), project.folder / name
    if name == "cut.h5":
        write_h5(file, raw=stack)
    elif name in (others := {"cut.mrc": mrcfile.write, "cut.npy": np.save}):
        others[name](file, stack)
    elif name == "cut.png":
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)).save(file)
    elif name == "pages.tif":
        for section in stack:
            tifffile.imwrite(file, section, append=True, metadata=None)
    else:
        tifffile.imwrite(
            file, stack, imagej=name != "cut.tif", truncate=name == "one page.tif", metadata={"axes": "ZYX"}
        )
    file.write_bytes(file.read_bytes()[:20000])
    assert f"datasets.cells.raw: {name} cannot be read" in project.change(**cells(raw=name)).refusal()


def test_a_crop_off_the_voxel_grid(project):
    write_h5("odd.h5", {"offset": [8, 6]}, labels=np.ones((20, 30)))
    said = project.change(**cells(labels="odd.h5")).refusal()
    assert "datasets.cells.labels: odd.h5: its offset is 2×1.5 voxels from raw's, off the voxel grid." in said
    assert "`labels: {path: ..., offset: [...]}`" in said


def test_a_crop_whose_file_leaves_its_place_or_its_scale_open(project):
    with mrcfile.new("crop.mrc", np.ones((20, 30), np.int8)) as file:
        file.voxel_size = 4
    assert "If it is a crop, write" in project.change(**cells(labels="crop.mrc")).refusal()
    write_h5("crop.h5", {"resolution": [2, 2], "offset": [8, 8]}, labels=np.ones((20, 30)))
    assert "and raw's is unknown." in project.change(**cells(labels="crop.h5", voxel_size=None)).refusal()
    write_h5("raw.h5", {"resolution": [1, 1]}, raw=np.ones((45, 80)))
    assert "which the dataset overrules" in project.change(**cells(raw="raw.h5", voxel_size=[2, 2])).refusal()


def test_a_cube_whose_labels_could_be_in_either_order(project):
    write_h5("raw.h5", {"axes": "xyz"}, raw=np.ones((9, 9, 9)))
    tifffile.imwrite("labels.tif", np.ones((9, 9, 9), np.uint8))
    said = project.change(**cells(raw="raw.h5", labels="labels.tif", voxel_size=None)).refusal()
    assert "could be zyx, as its format suggests, or xyz, like raw." in said


def test_test_sections_that_are_also_trained_on(project):
    for number in range(12):
        tifffile.imwrite(f"{number:02}.tif", np.full((20, 20), number, np.uint8))
        np.save(f"{number:02}.npy", np.full((20, 20), number, np.uint8))
    train, test = ({"raw": f"{names}.tif", "labels": f"{names}.npy", "axes": "zyx"} for names in ("*", "1*"))
    project.change(datasets=None, training=None).change(datasets={"a": train, "b": test | {"split": "test"}})
    assert "datasets.b: it shares voxels with a" in project.refusal()
    assert project.change(datasets={"a": {"region": {"z": [0, 10]}}}).plan()


def test_sections_with_the_labels_of_one(project):
    tifffile.imwrite("odd.tif", np.ones((5, 45, 80), np.uint8), imagej=True, metadata={"axes": "ZYX"})
    assert "If raw's first axis is channels, give `axes: cyx`" in project.change(**cells(raw="odd.tif")).refusal()


def test_jpegs_that_would_mislead(project):
    image, turned = Image.fromarray(np.zeros((45, 80), np.uint8)), Image.Exif()
    turned[274] = 6
    image.save("labels.jpg")
    image.save("raw.jpg", exif=turned)
    assert "labels.jpg is a JPEG, whose compression invents" in project.change(**cells(labels="labels.jpg")).refusal()
    project.change(**cells(raw="raw.jpg", labels="train-labels.h5"))
    assert "raw.jpg asks viewers to turn or mirror it" in project.refusal()


@pytest.mark.parametrize(
    ("raw", "labels", "axes", "message"),
    [
        (
            "1 2 3",
            "1 2 3",
            None,
            "raw: raw holds 3 images of one size. Give `axes: zyx` if they are sections, `axes: tyx`",
        ),
        ("1 2 4 5", "1 2 3 4", "zyx", "raw: in raw, a section is missing between 2.tif and 4.tif."),
        ("1 2 3", "0 10 30", "tyx", "labels: in labels, a frame is missing between 10.tif and 30.tif."),
        ("1 2 3", "1 2", "zyx", "labels: labels/1.tif to 2.tif: its 2×45×80 is read as zyx, but raw's 3×45×80"),
        ("1 01 2", "1 2 3", "zyx", "01.tif and 1.tif are the same section."),
        ("1 2 overview", "1 2 3", "zyx", "2.tif and overview.tif are not numbered alike."),
        ("z1c1 z1c2 z2c1 z2c2", "1 2 3 4", "zyx", "more than one number changes"),
        ("1 2 3+", "1 2 3", "zyx", "raw/3.tif has 45×81 of uint8, but 1.tif has 45×80 of uint8."),
        ("a b c", "a_mask c_mask", "yx", "labels: it has no file for raw/b.tif; its own are named like a_mask.tif."),
        ("d1w1 d1w2", "d1w1_mask d2w1_mask", "yx", "it has no file for raw/d1w2.tif"),
        ("p1_0 p1_1", "p2_0_mask p2_1_mask", "yx", "it has no file for raw/p1_0.tif and 1 more"),
        ("0 1 2", "0 2 4", "tyx", "labels/0.tif to 4.tif are numbered in other steps than raw/0.tif to 2.tif."),
        ("a b+", "a b", None, "labels: labels/b.tif: its 45×80 is read as yx, but raw's 45×81"),
    ],
)
def test_a_folder_that_is_ambiguous_or_wrong(project, raw, labels, axes, message):
    for folder, names in {"raw": raw, "labels": labels}.items():
        (project.folder / folder).mkdir()
        for name in names.split():
            tifffile.imwrite(f"{folder}/{name.strip('+')}.tif", np.ones((45, 80 + ("+" in name)), np.uint8))
    said = project.change(**cells(raw="raw", labels="labels", axes=axes, voxel_size=None)).refusal()
    assert said.startswith("experiment.yaml: datasets.cells.")
    assert message in said


@pytest.mark.parametrize(("block", "message"), [([8, 8, 8], "one number each for y, x"), ([2, 2], "Give 64 to")])
def test_blocks_that_cannot_be_segmented(project, block, message):
    assert message in project.change(prediction={"segment_block": block}).refusal()


def test_a_mask_on_one_side_does_not_part_test_from_training_data(project):
    project.change(**cells(raw="test.h5", labels="test-labels.h5", mask="train-labels.h5"))
    assert "it shares voxels with cells" in project.refusal()


def test_a_voxel_size_for_three_axes_is_not_spread_over_a_colour_image(project):
    tifffile.imwrite("rgb.tif", np.ones((45, 80, 3), np.uint8))
    assert "40×4×4 does not fit the data" in project.change(**cells(raw="rgb.tif", voxel_size=[40, 4, 4])).refusal()


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        (
            "a.ome.tif",
            {"PhysicalSizeX": 2, "PhysicalSizeY": 2},
            "voxel_size: a.ome.tif says ?×2×2 (zyx). Give the true size.",
        ),
        ("a.tif", {"unit": "inch"}, 'it measures in "inch", which voxmill cannot use. Give `voxel_size` and `unit`.'),
    ],
)
def test_a_stated_geometry_that_cannot_be_used(project, name, metadata, message):
    stack = np.ones((9, 45, 80), np.uint8)
    tifffile.imwrite(name, stack, imagej="ome" not in name, metadata={"axes": "ZYX"} | metadata)
    write_h5("odd.h5", labels=stack)
    assert message in project.change(**cells(raw=name, labels="odd.h5", voxel_size=None)).refusal()
