"""`voxmill.load`, and the settings that it shares with the command."""

import os
import sys

import numpy as np
import pytest
import tifffile
import zarr
from projects import call

import voxmill
from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.images.phantom import tissue
from voxmill.metrics.instances import dense_scores
from voxmill.volumes import tiling
from voxmill.volumes.ids import Overlaps

RAW, _ = tissue((45, 80), seed=1)


@pytest.fixture(scope="module")
def model(trained):
    return voxmill.load(trained.results / "tiny/model")


def test_an_array_or_a_list_gives_what_the_workflow_gave(trained, model):
    stored = zarr.open_group(trained.run / "predictions/unseen.zarr", mode="r")
    whole, part = model.predict([RAW, RAW[:20]])
    np.testing.assert_array_equal(whole, stored["segmentation/0"][...], strict=True)
    assert part.shape == (20, 80)
    np.testing.assert_allclose(model.predict(RAW, output="prediction"), stored["prediction/0"][...], atol=1 / 511)
    np.testing.assert_array_equal(model.predict(np.stack([RAW] * 3, axis=-1)), whole)
    np.testing.assert_array_equal(model.predict(np.stack([0 * RAW, RAW]), channels=1), whole)
    assert model.predict([]) == []


def test_it_needs_no_mlflow_and_writes_no_file(trained, tmp_path):
    program = f"""
import sys, numpy, voxmill
model = voxmill.load({str(trained.run)!r})
image = numpy.random.default_rng(0).random((2, 40, 40))
model.predict(image, axes="zyx")
def refuse(event, arguments):
    assert event != "os.mkdir" and not (event == "open" and arguments[2] & {os.O_WRONLY | os.O_RDWR}), arguments
sys.addaudithook(refuse)
assert model.predict(image, axes="zyx").shape == image.shape
assert "mlflow" not in sys.modules
"""
    call([sys.executable, "-c", program], tmp_path)


def test_an_array_of_many_blocks_is_joined_in_memory(model, monkeypatch):
    whole = model.predict(RAW)
    monkeypatch.setitem(tiling.BLOCK, "yx", (32, 32))
    monkeypatch.setattr("voxmill.tasks.affinities.EDGES_AT_ONCE", 4 * 2048)
    assert dense_scores(Overlaps.of(whole, model.predict(RAW)))[2] < 0.2


def test_decoder_settings_are_overridden_alike_in_python_and_by_the_command(trained, model, tmp_path):
    tifffile.imwrite(tmp_path / "new.tif", RAW)
    main(
        ["predict", str(trained.run), str(tmp_path / "new.tif"), str(tmp_path / "out.tif"), "--decoder", "min_size=500"]
    )
    ids = model.predict(RAW, min_size=np.int64(500))
    np.testing.assert_array_equal(ids, tifffile.imread(tmp_path / "out.tif"))
    assert (
        np.unique(ids, return_counts=True)[1].min() >= 500 > np.unique(model.predict(RAW), return_counts=True)[1].min()
    )
    assert model.decoder["min_size"] == 10
    np.testing.assert_array_equal(model.predict(RAW, **model.decoder), model.predict(RAW))
    assert model.predict(RAW[:5, :5], scale=16).shape == (5, 5)


def test_a_scale_says_the_same_as_a_voxel_size(model):
    large = RAW.repeat(2, 0).repeat(3, 1)
    np.testing.assert_array_equal(model.predict(large, scale=(2, 3)), model.predict(large, voxel_size=(2, 4 / 3)))


def test_a_scale_serves_a_model_without_a_voxel_size(project, capsys):
    project.change(datasets={name: {"voxel_size": None} for name in ("cells", "unseen")})
    project.change(training={"iterations": 60, "validate_every": 60, "optimizer": {"lr": 0.01}}).train()
    model = voxmill.load(project.run)
    large = RAW.repeat(2, 0).repeat(2, 1)
    expected = model.predict(RAW, output="prediction").repeat(2, 1).repeat(2, 2)
    scaled, unscaled = (np.abs(model.predict(large, output="prediction", scale=f) - expected).mean() for f in (2, None))
    assert scaled < 0.75 * unscaled
    tifffile.imwrite("large.tif", large)
    main(["predict", str(project.run), "large.tif", "out.zarr", "--scale", "2"])
    assert "not yet tuned, so its decoder guesses short_bias" in capsys.readouterr().err
    output = zarr.open_group("out.zarr", mode="r")
    np.testing.assert_array_equal(output["segmentation/0"][...], model.predict(large, scale=2))
    assert output["segmentation"].attrs["voxmill"]["geometry"]["voxel_size"] == [1, 1]
    capsys.readouterr()
    main(["predict", str(project.run), "large.tif", "other.tif", "--decoder", "short_bias=0.5"])
    assert "not yet tuned" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (RAW, {"output": "mask"}, 'output: there is no "mask"'),
        (RAW, {"minsize": 3}, 'minsize: unknown key. Did you mean "min_size"'),
        (RAW, {"min_size": [3, 4]}, "min_size: nothing is tuned here, so give a single value."),
        (RAW, {"threshold": 0.5}, "threshold: it is for objects on a background"),
        (RAW, {"scale": 0}, "scale: .* greater than 0"),
        (RAW, {"join_sections": True}, "join_sections: it is for a 2D model of objects on a stack"),
        (np.stack([RAW, RAW // 2]), {}, r"Choose 1, as with channels=\[0\]"),
        (RAW * np.nan, {}, "^raw: it holds NaN or infinite values. Replace them.$"),
        (RAW[0], {}, "is no image"),
        ("cells.tif", {}, "Give one array"),
    ],
)
def test_a_mistake_names_the_argument(model, data, arguments, message):
    with pytest.raises(UserError, match=message):
        model.predict(data, **arguments)
