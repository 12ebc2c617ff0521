"""NIfTI in and out, checked by the world coordinates that nibabel gives."""

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from nibabel.processing import resample_from_to
from scenes import balls, experiment
from scipy.spatial.transform import Rotation

from voxmill.cli import main
from voxmill.io.store import open_image

RAW, LABELS = balls((32, 48, 16))
UPRIGHT = np.array([[1.0, 0, 0, -20.3], [0, 1, 0, 11.7], [0, 0, 1.5, 130], [0, 0, 0, 1]])
CODES = ["RAS", "LPS", "PIL", "SRA"]
TASK = {"kind": "one_hot", "classes": {"ball": [1]}}


def save(path, values, code="RAS", affine=UPRIGHT):
    image = nibabel.Nifti1Image(values, affine, dtype=values.dtype)
    path.parent.mkdir(exist_ok=True)
    nibabel.save(image.as_reoriented(ornt_transform(io_orientation(affine), axcodes2ornt(code))), path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nifti")
    for number, code in enumerate(CODES):
        save(folder / f"images/case.{code}.nii.gz", RAW + np.float32(number), code)
        save(folder / f"labels/case.{code}.nii.gz", (LABELS != 0).astype(np.uint8), CODES[number - 1])
    save(folder / "coarse.nii", RAW[::2, ::2], "LPS", UPRIGHT @ np.diag([2, 2, 1, 1]))
    datasets = {
        "cases": {"raw": "images", "labels": "labels/*.nii.gz"},
        "coarse": {"split": "predict", "raw": "coarse.nii", "region": {"y": [0, 16]}},
    }
    training = {"iterations": 100, "warmup": 2, "patch": [8, 16, 16], "optimizer": {"lr": 0.03}, "augment": False}
    project = experiment(folder, datasets, TASK, training=training)
    project.run_stages()
    return project


def assert_lies_on(result, source, truth):
    """`truth` is an image of any orientation and voxel size."""
    assert result.shape == source.shape
    np.testing.assert_allclose(result.affine, source.affine)
    expected = resample_from_to(truth, result, order=0).get_fdata()
    assert np.mean(result.get_fdata() == expected) > 0.97 > np.mean(expected == 0)


def test_cases_of_any_orientation_are_prepared_alike(trained):
    for role, values in (("raw", RAW), ("labels", LABELS != 0)):
        stores = [path.parent for path in trained.results.glob(f"data/{role}-*.zarr/case.*/zarr.json")]
        assert len(stores) == 4
        for store in stores:
            volume = open_image(store)
            np.testing.assert_allclose(
                volume.read() - volume.read().min(), values.T - values.min().astype("f4"), atol=1e-5
            )
            assert (volume.geometry.voxel_size, volume.geometry.offset) == ((1.5, 1, 1), (130, 11.7, -20.3))


def test_the_workflow_writes_nifti_on_its_input(trained):
    (file,) = trained.run.glob("predictions/cases_validation.nii.gz/case.*.nii.gz")
    inputs = (nibabel.load(trained.folder / own / file.name) for own in ("images", "labels"))
    assert_lies_on(nibabel.load(file), *inputs)


def test_a_resampled_region_comes_back_to_the_whole_input(trained):
    within = (LABELS[::2, ::2] != 0) & (np.arange(24) < 16)[:, None]
    truth = nibabel.Nifti1Image(within.astype(np.uint8), UPRIGHT @ np.diag([2, 2, 1, 1]))
    result = nibabel.load(trained.run / "predictions/coarse.nii.gz")
    assert_lies_on(result, nibabel.load(trained.folder / "coarse.nii"), truth)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
@pytest.mark.parametrize("code", CODES)
def test_a_prediction_lies_on_an_oblique_scaled_input(trained, tmp_path, code, ending):
    oblique = UPRIGHT.copy()
    oblique[:3, :3] = Rotation.from_euler("xz", [12, -20], degrees=True).as_matrix() @ UPRIGHT[:3, :3]
    save(tmp_path / "scan.nii.gz", RAW, code, oblique)
    nibabel.save(nibabel.load(tmp_path / "scan.nii.gz"), tmp_path / "scan.nii.gz", dtype=np.int16)
    main(["predict", str(trained.run), str(tmp_path / "scan.nii.gz"), str(tmp_path / f"out{ending}")])
    truth = nibabel.Nifti1Image((LABELS != 0).astype(np.uint8), oblique)
    assert_lies_on(nibabel.load(tmp_path / f"out{ending}"), nibabel.load(tmp_path / "scan.nii.gz"), truth)


def test_other_inputs_get_an_affine_from_their_voxel_size(trained, tmp_path):
    np.save(tmp_path / "scan.npy", RAW.T)
    size = ["--voxel-size", "1.5", "1", "1", "--unit", "mm"]
    main(["predict", str(trained.run), str(tmp_path / "scan.npy"), str(tmp_path / "out.nii.gz"), *size])
    truth = nibabel.Nifti1Image((LABELS != 0).astype(np.uint8), np.diag([1, 1, 1.5, 1]))
    assert_lies_on(nibabel.load(tmp_path / "out.nii.gz"), truth, truth)


def test_a_fourth_axis_is_channels(tmp_path):
    save(tmp_path / "scan.nii.gz", np.stack([RAW, -RAW], axis=-1), "LPS")
    save(tmp_path / "labels.nii.gz", LABELS.astype(np.int16), "LPS")
    project = experiment(tmp_path, {"scan": {"raw": "scan.nii.gz", "labels": "labels.nii.gz"}})
    project.run_stages(until="prepare")
    np.testing.assert_array_equal(open_image(next(project.results.glob("data/raw-*"))).read(), [RAW.T, -RAW.T])


def test_colours_are_channels_and_coarser_labels_lie_on_their_centres(tmp_path):
    colours = (np.stack([RAW, RAW / 2, 1 - RAW], axis=-1) * 255).astype(np.uint8)
    save(tmp_path / "scan.nii.gz", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    halved = UPRIGHT @ np.array([[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 1]])
    save(tmp_path / "labels.nii.gz", LABELS[::2, ::2].astype(np.int16), affine=halved)
    project = experiment(tmp_path, {"scan": {"raw": "scan.nii.gz", "labels": "labels.nii.gz"}})
    project.run_stages(until="prepare")
    raw, labels = (open_image(next(project.results.glob(f"data/{role}-*"))).read() for role in ("raw", "labels"))
    np.testing.assert_array_equal(raw, colours.T)
    np.testing.assert_array_equal(labels, LABELS[::2, ::2].repeat(2, 0).repeat(2, 1).T)


def test_a_cine_scan_comes_back_with_its_frames(tmp_path):
    for name, values in {"scan": RAW, "labels": np.minimum(LABELS, 1).astype(np.uint8)}.items():
        save(tmp_path / f"{name}.nii.gz", np.repeat(values[:, :, 8:9, None], 6, axis=3), "LPS")
    project = experiment(tmp_path, {"scan": {"raw": "scan.nii.gz", "labels": "labels.nii.gz", "axes": "xyzt"}}, TASK)
    project.run_stages(until="export")
    assert nibabel.load(project.run / "predictions/scan_validation.nii.gz").shape == (32, 48, 1, 6)


@pytest.mark.parametrize(
    ("labels", "said"), [("lost.nii.gz", "save it with that file's affine"), ("ids.npy", "Save both")]
)
def test_labels_whose_orientation_is_lost_are_refused(tmp_path, labels, said):
    save(tmp_path / "scan.nii.gz", RAW, "LPS")
    save(tmp_path / "lost.nii.gz", LABELS[::-1, ::-1].astype(np.uint8), affine=np.eye(4))
    np.save(tmp_path / "ids.npy", LABELS[::-1, ::-1])
    refusal = experiment(tmp_path, {"scan": {"raw": "scan.nii.gz", "labels": labels, "offset": [0, 0, 0]}}).refusal()
    assert f"datasets.scan.labels: {labels}" in refusal
    assert said in refusal


def test_a_file_that_is_cut_short_is_named(trained, tmp_path):
    whole = (trained.folder / "images/case.RAS.nii.gz").read_bytes()
    (tmp_path / "cut.nii.gz").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SystemExit, match=r"cut\.nii\.gz cannot be read"):
        main(["predict", str(trained.run), str(tmp_path / "cut.nii.gz"), str(tmp_path / "out.nii.gz")])
