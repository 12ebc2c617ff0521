import shutil

import h5py
import mlflow
import numpy as np
import pytest
import zarr
from detectors import read_events, read_table

from voxmill.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own


def test_mlflow_applies_the_best_run_as_the_workflow_did(project, tmp_path):
    project.with_own_code("Plain").change(prediction={"rounded": False})
    project.change(sweep={"grid": {"training.optimizer.lr": [1e-9, 0.02]}}).run_stages()
    stored = zarr.open_group(project.results / f"tiny/runs/{project.leaderboard[0]['run']}/predictions/unseen.zarr")
    folder = str(shutil.move(project.results / "tiny/model", tmp_path / "elsewhere"))
    with pytest.raises(UserError, match=r"would run code: 'nets:Plain'.*trust_code"):
        mlflow.pyfunc.load_model(folder)
    model = mlflow.pyfunc.load_model(folder, model_config={"trust_code": True})
    with h5py.File("test.h5") as file:
        raw = file["raw"][...]
    np.testing.assert_array_equal(model.predict(raw), stored["segmentation/0"][...])
    np.testing.assert_allclose(model.predict(raw, {"output": "prediction"}), stored["prediction/0"][...], atol=1e-6)
    finer = model.predict(raw.repeat(2, 0).repeat(2, 1), {"voxel_size": [2.0, 2.0]})
    assert finer.shape == (90, 160)
    assert (finer[::2, ::2] == finer[1::2, 1::2]).all()
    in_floats = model.predict(raw / 255, {"output": "prediction"})
    np.testing.assert_allclose(in_floats, stored["prediction/0"][...], atol=1e-4)
    with pytest.raises(UserError, match="takes raw"):
        model.predict({"image": raw})


@pytest.mark.slow
def test_mlflow_applies_a_model_to_events(events):
    events.run_stages()
    model, table = (
        mlflow.pyfunc.load_model(str(events.results / "tiny/model")),
        read_table(events.run / "predictions/unseen.csv"),
    )
    front, cube = (read_events(events.folder / f"{name}/test.h5")[0] for name in ("front", "cube"))
    found = model.predict({"front": front[:, None], "cube": np.moveaxis(cube, -1, 1)})
    assert len(found) > 5
    for name, values in found.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, table[name].astype(float), rtol=1e-4)
    with pytest.raises(UserError, match="Give events×2×5×6×5"):
        model.predict({"front": front, "cube": cube})
