"""Logged models and registered versions, with no server running."""

import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
import zipfile
from contextlib import suppress
from pathlib import Path

import h5py
import mlflow
import numpy as np
import pytest
import zarr
from detectors import read_events
from mlflow.exceptions import MlflowException
from projects import Project, free_port, wait_for
from stores import (
    parent_run,
    plain_environment,
    plain_python,
    runs_by_name,
    synced,
    tracking,
    uri_of,
    weights_at,
    weights_in,
)

from voxmill.cli import main
from voxmill.files import files_in
from voxmill.pipeline.folders import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own
RELEASED_STORES = sorted((Path(__file__).parents[1] / "stored/mlflow").glob("*.zip"))
"""Sweeps that each release trained and synced, with the parent's `model` registered as version 1 of "cells"."""


def image_of(project):
    with h5py.File(project.folder / "test.h5") as file:
        return file["raw"][...]


def segmentation_of(run):
    return zarr.open_group(run / "predictions/unseen.zarr")["segmentation/0"][...]


def best_folder(project):
    return project.results / "tiny/runs" / project.leaderboard[0]["run"]


def contents(folder):
    return {file: file.read_bytes() for file in files_in(folder)}


def test_a_scored_run_has_one_logged_model_that_predicts_as_the_workflow_did(finished):
    synced(finished)
    os.utime(finished.run / "model.pt")
    client = synced(finished)
    (run,) = runs_by_name(client).values()
    (logged,) = client.search_logged_models(["1"])
    assert (logged.source_run_id, logged.tags["voxmill.best"]) == (run.info.run_id, "true")
    assert {point.key: point.value for point in logged.metrics}.items() >= RunFolder(finished.run).scores().items()
    assert len(client.get_metric_history(run.info.run_id, "unseen/voi")) == 1

    with tracking(uri_of(finished)):
        assert "report.html" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]
        model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
        folder = Path(mlflow.artifacts.download_artifacts(logged.model_uri))
    assert model.metadata.get_input_schema().input_names() == ["raw"]
    for image in (image_of(finished), image_of(finished).astype(np.uint16)):
        np.testing.assert_array_equal(model.predict(image), segmentation_of(finished.run))
    required = [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().splitlines()]
    assert "torch" in required
    assert "voxmill" not in required

    client.delete_logged_model(logged.model_id)
    os.utime(finished.run / "model.pt")
    assert not synced(finished).search_logged_models(["1"])


@pytest.mark.slow
def test_registered_versions_keep_their_weights(project):
    project.change(sweep={"grid": {"training.optimizer.lr": [0.01]}}).run_stages()
    client = synced(project)
    first = project.run
    (run,) = runs_by_name(client).values()
    run_id = run.info.run_id
    parent_id = parent_run(client).info.run_id
    weights = weights_in(first / "model.pt")
    with tracking(uri_of(project)):
        for uri in (run.data.tags["voxmill.model"], f"runs:/{run_id}/model", f"runs:/{parent_id}/model"):
            mlflow.register_model(uri, "cells")
        # These sources are stored as they are given, and resolved at each load.
        for id_ in (run_id, parent_id):
            client.create_model_version("cells", f"runs:/{id_}/model", id_)
        client.create_model_version("cells", f"{run.info.artifact_uri}/model.pt", run_id)

        project.change(training={"iterations": 16}).run_stages()
        synced(project)
        project.change(sweep={"grid": {"training.optimizer.lr": [0.03]}}).run_stages()
        synced(project)
        assert best_folder(project) != first
        assert weights_in(first / "model.pt") != weights
        newest = {name: run.data.tags["voxmill.model"] for name, run in runs_by_name(client).items()}
        assert weights_at(newest[first.name]) == weights_in(first / "model.pt")
        (best,) = client.search_logged_models(["1"], "tags.`voxmill.best` = 'true'")
        assert best.model_uri == newest[best_folder(project).name]
        assert weights_at(parent_run(client).data.tags["voxmill.model"]) == weights_at(best.model_uri)

        for file in project.results.glob("tiny/**/model.pt"):
            file.write_bytes(b"edited in place")
        main(["set-aside", str(project.config), "--all"])
        main(["clean", str(project.config), "--remove"])
        synced(project)
        for version in range(1, 6):
            assert weights_at(f"models:/cells/{version}") == weights
        assert weights_in(mlflow.artifacts.download_artifacts(f"runs:/{run_id}/model.pt")) == weights


@pytest.mark.slow
def test_another_decoder_is_another_model_and_is_logged_only_with_its_own_scores(finished):
    client = synced(finished)
    finished.change(task={"decoder": {"short_bias": 0.99, "long_bias": 0.99, "min_size": 0}}).run_stages(until="tune")
    (earlier,) = synced(finished).search_logged_models(["1"])
    finished.run_stages()
    later, unchanged = synced(finished).search_logged_models(["1"])
    scores = [
        {point.key: point.value for point in model.metrics}["unseen/voi"] for model in (earlier, unchanged, later)
    ]
    (run,) = runs_by_name(client).values()
    assert scores[0] == scores[1] != scores[2]
    assert scores[2] == run.data.metrics["unseen/voi"] == RunFolder(finished.run).scores()["unseen/voi"]
    with tracking(uri_of(finished)):
        model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    np.testing.assert_array_equal(model.predict(image_of(finished)), segmentation_of(finished.run))


@pytest.mark.slow
def test_a_model_for_events_names_its_inputs(events):
    events.run_stages()
    (logged,) = synced(events).search_logged_models(["1"])
    with tracking(uri_of(events)):
        model = mlflow.pyfunc.load_model(logged.model_uri)
    assert sorted(model.metadata.get_input_schema().input_names()) == ["cube", "front"]
    front, cube = (read_events(events.folder / f"{name}/test.h5")[0] for name in ("front", "cube"))
    table = model.predict({"front": front[:, None], "cube": np.moveaxis(cube, -1, 1)})
    assert len(table["particle_p_muon"]) == len(front)


@pytest.mark.parametrize("is_registered", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("store", RELEASED_STORES, ids=lambda path: path.stem)
def test_the_store_of_a_release_opens_whole(tmp_path, monkeypatch, store, is_registered):
    with zipfile.ZipFile(store) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    weights = weights_in(project.results / "tiny/model/data/model.pt")
    with tracking(uri_of(project)):
        client = mlflow.MlflowClient()
        before = runs_by_name(client)
        assert mlflow.pyfunc.load_model("models:/cells/1").predict(image_of(project)).shape == (45, 80)
        if not is_registered:
            client.delete_registered_model("cells")

        after = runs_by_name(synced(project))
        assert after.keys() == before.keys()
        for name, run in after.items():
            assert run.data.metrics.items() >= before[name].data.metrics.items()
            assert len(client.get_metric_history(run.info.run_id, "loss")) == 6
            assert run.info.start_time <= run.info.end_time
            assert weights_at(f"runs:/{run.info.run_id}/model") == weights_in(f"results/tiny/runs/{name}/model.pt")

        project.change(sweep={"grid": {"training.optimizer.lr": [0.03]}}).run_stages()
        parent = parent_run(synced(project))
        assert best_folder(project).name in parent.data.tags["mlflow.note.content"]
        if is_registered:
            assert weights_at("models:/cells/1") == weights
        else:
            mlflow.register_model(f"runs:/{parent.info.run_id}/model", "cells")
            assert weights_at("models:/cells/1") == weights_in(best_folder(project) / "model.pt")


@pytest.mark.slow
def test_plain_python_loads_from_a_copy_and_collects_there_alone(finished, tmp_path):
    client = synced(finished)
    (run,) = runs_by_name(client).values()
    with tracking(uri_of(finished)):
        mlflow.register_model(f"runs:/{run.info.run_id}/model", "cells")
    original = contents(finished.results)
    copy = Project(shutil.copytree(finished.folder, tmp_path / "a copy, día 2"))

    load = "import mlflow, sys; print([mlflow.pyfunc.load_model(uri).loader_module for uri in sys.argv[1:]])"
    assert plain_python(copy, "-c", load, f"runs:/{run.info.run_id}/model", "models:/cells/1").count("voxmill") == 2
    mlflow.MlflowClient(uri_of(copy)).delete_run(run.info.run_id)
    assert list(copy.results.glob(f"mlartifacts/runs/{run.info.run_id}/artifacts/*"))
    plain_python(copy, "-m", "mlflow", "gc", "--backend-store-uri", uri_of(copy))
    assert not list(copy.results.glob(f"mlartifacts/runs/{run.info.run_id}/artifacts/*"))
    assert (copy.run / "model.pt").exists()
    assert not runs_by_name(synced(copy))
    assert len(runs_by_name(synced(copy, "--restore"))) == 1
    assert contents(finished.results) == original

    shutil.rmtree(finished.folder)
    moved = Project(copy.folder.rename(tmp_path / "moved"))
    assert "voxmill" in plain_python(moved, "-c", load, "models:/cells/1")


@pytest.mark.slow
def test_mlflow_serves_a_registered_model(finished):
    (logged,) = synced(finished).search_logged_models(["1"])
    with tracking(uri_of(finished)):
        mlflow.register_model(logged.model_uri, "cells")
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/cells/1", "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, env=plain_environment(finished), start_new_session=True)

    def answers():
        assert server.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/ping"):
            return True

    try:
        wait_for(answers)
        image = image_of(finished).tolist()
        for inputs in (image, {"raw": image}):
            body = json.dumps({"inputs": inputs}).encode()
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
            with urllib.request.urlopen(request) as response:
                np.testing.assert_array_equal(json.load(response)["predictions"], segmentation_of(finished.run))
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.mark.slow
def test_the_plugin_leaves_a_server_to_mlflow_and_stays_within_its_folder(tmp_path):
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    (tmp_path / "mlartifacts").mkdir()
    on_a_server = get_artifact_repository("mlflow-artifacts:/runs/a", "http://127.0.0.1:5000")
    assert on_a_server.artifact_uri == "http://127.0.0.1:5000/api/2.0/mlflow-artifacts/artifacts/runs/a"
    store = f"sqlite:///{tmp_path}/mlflow.db"
    assert get_artifact_repository("mlflow-artifacts:/runs/a", store).artifact_dir == f"{tmp_path}/mlartifacts/runs/a"
    with pytest.raises(MlflowException, match="Invalid path"):
        get_artifact_repository("mlflow-artifacts:/../tiny", store)
