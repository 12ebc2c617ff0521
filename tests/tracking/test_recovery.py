"""MLflow's store recovers."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from projects import wait_for

from voxmill.cli import main
from voxmill.tracking.store import TRAININGS

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own


def synced_runs(project, *arguments):
    main(["sync", str(project.config), *arguments])
    client = MlflowClient(f"sqlite:///{project.results}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("tiny").experiment_id], TRAININGS)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 120_000, 300_000])
def test_a_sync_that_is_killed_while_it_creates_the_store_harms_no_later_one(finished, size):
    syncing = subprocess.Popen([Path(sys.executable).with_name("voxmill"), "sync", finished.config])
    wait_for(lambda: any(file.stat().st_size >= size for file in finished.results.glob("**/mlflow.db")))
    os.kill(syncing.pid, signal.SIGKILL)
    syncing.wait()
    assert len(synced_runs(finished.change(results=str(finished.results)))[1]) == 1


def test_a_half_created_store_is_created_again(finished):
    with closing(sqlite3.connect(finished.results / "mlflow.db")) as database:
        # One of MLflow's migrations has made its table, and was killed before it was noted as done.
        database.execute("create table experiment_tags (key text)")
    assert len(synced_runs(finished.change(results=str(finished.results)))[1]) == 1


def test_artifacts_that_fail_keep_no_run_out_and_follow_later(project, capsys):
    store, blocked = (project.folder / "mlruns").as_uri(), project.folder / "blocked"
    project.change(tracking={"uri": store}, sweep={"grid": {"training.seed": [0]}}).run_stages()
    blocked.touch()
    client = MlflowClient(store)
    experiment = client.create_experiment("tiny", (blocked / "artifacts").as_uri())
    with pytest.raises(SystemExit):
        main(["sync", str(project.config)])
    assert "Not copied to MLflow" in capsys.readouterr().err
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"] * 2
    (run,) = client.search_runs([experiment], TRAININGS)
    assert "unseen/voi" in run.data.metrics

    blocked.unlink()
    main(["sync", str(project.config)])
    assert "model.pt" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]


def test_the_advice_after_a_deleted_experiment_works(finished, capsys):
    client, (run,) = synced_runs(finished.change(results=str(finished.results)))
    client.delete_experiment(run.info.experiment_id)
    with pytest.raises(SystemExit):
        synced_runs(finished)
    assert "`voxmill sync --restore` brings it back" in capsys.readouterr().err
    assert [own.info.run_id for own in synced_runs(finished, "--restore")[1]] == [run.info.run_id]
