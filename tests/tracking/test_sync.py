import json
import socket

import pytest
from mlflow import MlflowClient
from projects import call, history_rows

from voxmill.cli import main
from voxmill.pipeline.folders import RunFolder
from voxmill.tracking.store import TRAININGS


def sync(project):
    main(["sync", str(project.config)])
    client = MlflowClient(f"sqlite:///{project.results}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("tiny").experiment_id], TRAININGS)


@pytest.mark.filterwarnings("ignore")
def test_mlflow_mirrors_a_run_through_its_life(project):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["commit", "--allow-empty", "--message=Begin"]):
        call(git + arguments, project.folder)
    project.change(results=str(project.results), sweep={"grid": {"training.optimizer.lr": ["1e-3"]}}).run_stages()
    sync(project)
    project.change(training={"iterations": 250, "keep_last": 2}, task={"decoder": {"min_size": 3}}).run_stages()
    sync(project)
    client, (run,) = sync(project)

    assert (run.info.run_name, run.info.status) == (project.run.name, "FINISHED")
    assert run.data.params.items() >= {"training.optimizer.lr": "0.001", "model.pooling": "[[2, 2]]"}.items()
    assert run.data.tags.items() >= {"training.iterations": "250", "task.decoder.min_size": "[3]"}.items()
    assert run.data.tags["version.torch"].startswith("2.")
    history = history_rows(project.run)
    for name in ("loss", "learning_rate", "fetch_time", "step_time", "validation_loss"):
        points = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))
        assert points == [(row["iteration"], row[name]) for row in history if name in row]
    assert run.data.metrics["unseen/voi"] == json.loads((project.run / "metrics.json").read_text())["unseen"]["voi"]
    assert [point.step for point in client.get_metric_history(run.info.run_id, "unseen/voi")] == [6, 250]

    artifacts = project.results / "mlartifacts" / run.info.artifact_uri.removeprefix("mlflow-artifacts:/")
    for name in ("config.yaml", "model.pt", "checkpoints/248.pt", "snapshots/250.png"):
        assert (artifacts / name).samefile(project.run / name)
    assert sorted(file.name for file in artifacts.glob("checkpoints/*")) == ["248.pt", "250.pt"]
    assert run.data.metrics["timing/training/seconds"] == RunFolder(project.run).timing()["training"]["seconds"]

    assert run.data.tags["mlflow.source.git.commit"] == call([*git, "rev-parse", "HEAD"], project.folder).stdout.strip()
    inputs = {own.dataset.name: (own.tags[0].value, own.dataset.source) for own in run.inputs.dataset_inputs}
    assert [inputs[name][0] for name in ("cells", "cells_validation", "unseen")] == ["train", "validation", "test"]
    assert "test-labels.h5" in inputs["unseen"][1]
    sweep = client.get_parent_run(run.info.run_id).info
    assert (sweep.run_name, sweep.status) == ("tiny (sweep)", "FINISHED")
    assert (artifacts.parents[1] / sweep.run_id / "artifacts/report.html").exists()
    assert sweep.end_time == run.info.end_time == round(1000 * project.record["ended_at"])

    client.delete_run(run.info.run_id)
    assert not sync(project)[1]


def test_a_server_that_is_down_is_a_message(project):
    project.run_stages(until="train")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        project.change(tracking={"uri": f"http://127.0.0.1:{reserved.getsockname()[1]}"})
        with pytest.raises(SystemExit, match=r"tracking\.uri: .* The runs are safe in"):
            main(["sync", str(project.config)])


@pytest.mark.filterwarnings("ignore")
def test_a_folder_as_store_and_a_broken_run_that_holds_up_no_other(project, capsys):
    uri = (project.folder / "mlruns").as_uri()
    project.change(tracking={"uri": uri}, sweep={"grid": {"training.warmup": [0, 1]}}).run_stages()
    main(["sync", str(project.config)])
    project.change(datasets={"unseen": None}).run_stages()
    (project.runs[0] / "config.yaml").unlink()
    with pytest.raises(SystemExit):
        main(["sync", str(project.config)])
    assert f"Not copied to MLflow: {project.runs[0].name}" in capsys.readouterr().err

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id], TRAININGS, order_by=["run_name"])
    assert ["datasets.unseen.split" in run.data.tags for run in runs] == [True, False]
