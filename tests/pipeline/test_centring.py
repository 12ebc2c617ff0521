import detectors
import h5py
import numpy as np
import pytest
import torch
import zarr
from projects import write_h5

from voxmill.cli import main
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.volume import Volume


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("u1", 250, 256), (">i2", -(2**15), 9), ("f2", 900, 999), ("f4", 1e4, 2e4)]
)
def test_the_mean_is_numpys_over_files_of_unequal_size(events, dtype, low, high):
    rng, sizes = np.random.default_rng(0), {"a": 1, "b": 700, "c": 4099}
    images = {stem: rng.uniform(low, high, (rows, 9, 30, 2)).astype(dtype) for stem, rows in sizes.items()}
    for seed, (stem, own) in enumerate((images | {"held": images["b"][:9] // 2}).items()):
        detectors.write_events(events.folder / f"own/{stem}.h5", own, detectors.truths(len(own), seed))
    datasets = {"known": {"files": "own/?.h5"}, "held": {"split": "validation", "files": "own/held.h5"}}
    events.change(datasets=None).change(datasets=datasets, training={"centring_mib": 1}).run_stages(until="centre")
    (file,) = events.results.glob("data/mean-*.npz")
    expected = np.concatenate(list(images.values())).mean(axis=0, dtype=np.float64)
    np.testing.assert_allclose(np.load(file)["x"], np.moveaxis(expected, -1, 0), rtol=0, atol=1e-9)


def test_runs_share_the_sums_and_one_more_file_is_all_that_is_summed(events):
    events.change(sweep={"grid": {"model.width": [2, 3]}})
    assert events.run_stages(until="centre").items() >= {"sums": 4, "centre": 1}.items()
    detectors.add_events(events.folder, "0", 11, seed=9)
    assert events.run_stages(until="centre").items() >= {"sums": 2, "centre": 1}.items()


@pytest.mark.parametrize("centred", [True, False])
def test_the_network_sees_events_less_the_mean_of_the_training_rows(events, centred):
    events.change(training={"zero_centre": centred, "shuffle": False}).train()
    trained_on = [detectors.read_events(f"front/{stem}.h5")[0][:rows] for stem, rows in (("a", 30), ("b", 72))]
    mean = np.concatenate(trained_on).mean(axis=0) * centred
    seen = zarr.open_array(events.run / "snapshots.zarr/6/volumes/front")[...]
    np.testing.assert_allclose(seen.squeeze(), trained_on[1][5 * 8 - 30] - mean, atol=1e-6)


@pytest.fixture
def shaded(project):
    """Images of one size, all with the same strong shading."""
    for seed, name in enumerate(["train/0", "train/1", "train/2", "validation/0", "test/0"]):
        raw, labels = tissue((16, 32), seed)
        for role, array in (("raw", raw + 1000.0 * np.arange(32)), ("labels", labels)):
            (project.folder / role / name).parent.mkdir(parents=True, exist_ok=True)
            write_h5(project.folder / role / f"{name}.h5", image=array.astype("f4" if role == "raw" else "u2"))
    own = {
        s: {"split": s, "raw": f"raw/{s}", "labels": f"labels/{s}", "axes": "yx"}
        for s in ("train", "validation", "test")
    }
    still = {"mirror": False, "swap": False, "intensity_scale": 0, "intensity_shift": 0}
    return project.change(datasets=None).change(datasets=own, training={"zero_centre": True, "augment": still})


def test_images_are_centred_in_training_and_wherever_they_are_predicted(shaded):
    shaded.change(training={"augment": {"blur": 0}}, prediction={"rounded": False}).run_stages(until="segment")
    mean = np.mean([h5py.File(f"raw/train/{n}.h5")["image"] for n in range(3)], axis=0, dtype=np.float64)
    np.testing.assert_allclose(torch.load(shaded.run / "model.pt")["means"]["raw"].squeeze(), mean)
    saved, residues = (
        torch.load(shaded.run / "model.pt"),
        [h5py.File(f"raw/train/{n}.h5")["image"] - mean for n in range(3)],
    )
    assert saved["normalisation"]["std"] == pytest.approx([np.std(residues)], rel=1e-6)
    assert 0.5 < zarr.open_array(shaded.run / "snapshots.zarr/1/volumes/raw")[...].std() < 2
    predictor, seen = ImagePredictor(SavedModel.load(shaded.run / "model.pt"), torch.device("cpu")), []
    predictor.model.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    raw = Volume.of(mean + 3 * np.std(residues), predictor.geometry)
    predictor.predict(predictor.inputs({"raw": raw}), raw.box, None, mirrors=False)
    np.testing.assert_allclose(seen[0], 3, rtol=1e-4)
    main(["predict", str(shaded.run), "raw/test/0.h5", "out.zarr"])
    (within,) = shaded.run.glob("predictions/test.zarr/**/prediction/0")
    np.testing.assert_allclose(zarr.open_array("out.zarr/prediction/0")[...], zarr.open_array(within)[...], atol=1e-6)
    with pytest.raises(SystemExit, match="16×32"):
        main(["predict", str(shaded.run), "train.h5", "other.zarr"])


def test_images_of_different_sizes_have_no_mean(shaded):
    shaded.change(datasets={"test": {"raw": "test.h5", "labels": "test-labels.h5"}})
    assert "datasets.test: training.zero_centre needs images of one size" in shaded.refusal()
