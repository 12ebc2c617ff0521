"""Whole experiments through the real Snakemake, started from another folder."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter

import h5py
import pytest
from mlflow import MlflowClient
from projects import Project, call, history_rows, rules_run, wait_for

from voxmill.project import ROOT
from voxmill.session import lock_experiment
from voxmill.tracking.store import TRAININGS

DATA = Counter(prepare_array=4, measure_dataset=3, derive_settings=1, compute_targets=2)
RUN = Counter(train_run=1, export_snapshots=1, predict_dataset=2, tune_decoder=1, segment_dataset=2, score_run=1)
REPORT = Counter(write_report=1)
NOTHING = "Nothing to be done"

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own


def sweep(*rates):
    return {"grid": {"training.optimizer.lr": list(rates)}}


def mlflow_runs(project):
    client = MlflowClient(f"sqlite:///{project.results}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("tiny").experiment_id], TRAININGS)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("workflow") / "my projéct")
    project.change(sweep=sweep(1e-9, 1e-2), task={"lsds": {"sigma": 12}}, training={"iterations": 150})
    project.change(training={"validate_every": 50, "checkpoint_every": 100, "patch": [32, 32]})
    spaced = project.folder.with_name("my environment")
    spaced.symlink_to(sys.prefix)
    return project, project.snakemake(python=spaced / os.path.relpath(sys.executable, sys.prefix))


@pytest.fixture
def finished(original, tmp_path):
    return original[0].copy(tmp_path / "a copy")


def test_a_sweep_leaves_what_users_rely_on(original):
    project, done = original
    assert rules_run(done) == DATA + RUN + RUN + REPORT
    for run in project.runs:
        for name in [
            *("config.yaml", "history.csv", "model.pt", "metrics.json", "checkpoints/100.pt", "checkpoints/150.pt"),
            *("snapshots.zarr/1/volumes/gradients", "snapshots/1.png", "snapshots/150.png"),
            *("predictions/unseen.zarr/prediction/0", "predictions/unseen.zarr/segmentation/0"),
        ]:
            assert (run / name).exists()
        metrics = json.loads((run / "metrics.json").read_text())
        assert set(metrics["unseen"]) == {"voi_split", "voi_merge", "voi", "adapted_rand_error"}
    assert all(log.stat().st_size for log in project.results.glob("tiny/logs/train/**/*.log"))


def test_the_terminal_has_a_line_for_each_stage_and_ends_with_the_outcome(original):
    project, done = original
    lines = done.stdout.splitlines()
    stages = [line.partition(":")[0] for line in lines if ": done in " in line]
    assert len(stages) == len(set(stages)) == len(DATA + RUN + REPORT)
    assert not re.search(r"jobid|localrule|Job stats|steps \(|Building DAG|\x1b|\r", done.stdout)
    assert "training.preset is cpu" in done.stdout
    assert "is held back as cells_validation" in done.stdout
    for run in project.runs:
        assert f"  {run.name}: iteration 150 of 150, loss " in done.stdout

    headline = next(number for number, line in enumerate(lines) if line.startswith("On the test data (unseen), "))
    page = (project.results / "tiny/report.html").read_text()
    assert lines[headline] in page
    assert lines[headline + 1].strip() in page
    places = dict(line.split(":") for line in lines[-5:])
    assert list(places) == ["Report", "Segmentations", "Model", "Best run", "MLflow"]
    assert all((project.folder / place.strip()).exists() for place in list(places.values())[:-1])


def test_training_beats_an_untrained_network(original):
    trained, untrained = original[0].leaderboard
    assert (trained["training.optimizer.lr"], untrained["training.optimizer.lr"]) == ("0.01", "1e-09")
    assert float(trained["unseen/voi"]) < float(untrained["unseen/voi"]) / 3


def test_mlflow_has_each_run_once(original):
    project = original[0]
    client, runs = mlflow_runs(project)
    assert {run.info.run_name: run.data.metrics["unseen/voi"] for run in runs} == {
        row["run"]: float(row["unseen/voi"]) for row in project.leaderboard
    }
    assert [len(client.get_metric_history(run.info.run_id, "loss")) for run in runs] == [150, 150]


def test_a_second_call_does_nothing(original):
    said = original[0].snakemake().stdout
    assert NOTHING in said
    assert "On the test data (unseen)" in said


def test_a_copy_with_changed_scripts_does_nothing(finished, tmp_path):
    checkout = tmp_path / "check out"
    for name in ("workflow", "profiles"):
        shutil.copytree(ROOT / name, checkout / name)
    for script in checkout.glob("workflow/scripts/*.py"):
        script.write_text(script.read_text() + "print()\n")
    assert NOTHING in finished.snakemake(snakefile=shutil.copy(ROOT / "Snakefile", checkout)).stdout


def test_one_more_value_is_one_more_run(finished):
    assert rules_run(finished.change(sweep=sweep(1e-9, 1e-2, 3e-3)).snakemake()) == RUN + REPORT
    assert len(finished.leaderboard) == len(mlflow_runs(finished)[1]) == 3


@pytest.mark.slow
def test_changed_test_labels_are_only_scored_again(finished):
    with h5py.File(finished.folder / "test-labels.h5", "a") as file:
        file["labels"][:20] = 999
    before = finished.leaderboard
    assert rules_run(finished.snakemake()) == Counter(prepare_array=1, measure_dataset=1, score_run=2) + REPORT
    assert float(finished.leaderboard[0]["unseen/voi"]) > float(before[0]["unseen/voi"])


@pytest.mark.slow
def test_deleted_targets_retrain_nothing(finished):
    shutil.rmtree(finished.results / "targets")
    assert NOTHING in finished.snakemake().stdout
    assert rules_run(finished.snakemake("targets", "report")) == Counter(compute_targets=2)


@pytest.mark.slow
def test_a_user_can_stop_after_a_stage(project):
    assert rules_run(project.snakemake("configure")) == Counter(prepare_array=2, measure_dataset=2, derive_settings=1)
    assert rules_run(project.snakemake("preview")) == Counter(compute_targets=2, draw_samples=1)


@pytest.mark.slow
def test_a_diverged_run_is_reported_and_the_others_finish(finished):
    finished.change(sweep=sweep(1e-2, 1e30))
    for _ in range(2):
        done = finished.snakemake(check=False)
        assert done.returncode != 0
        assert "diverged. All other runs are done" in done.stdout
        assert [row["state"] for row in finished.leaderboard] == ["scored", "diverged"]
    assert "train_run" not in rules_run(done)
    assert re.search(
        r"failed. It diverged: the [\w ]+ at iteration", (finished.results / "tiny/report.html").read_text()
    )
    assert sorted(run.info.status for run in mlflow_runs(finished)[1]) == ["FAILED", "FAILED", "FINISHED"]


@pytest.mark.slow
def test_a_failed_job_still_leaves_a_report(finished):
    with h5py.File(finished.folder / "test-labels.h5", "a") as file:
        file["labels"][:] = 0
        file["labels"][:, ::8] = 255
    done = finished.snakemake(check=False)
    assert done.returncode != 0
    assert re.search("datasets.unseen.labels.*separate pieces.*\nNothing is lost. Once that is mended", done.stdout)
    assert not re.search("Traceback|CalledProcessError|Error in rule|WorkflowError", done.stdout)
    assert "Error in rule measure_dataset" in done.account
    assert [row["state"] for row in finished.leaderboard] == ["unfinished"] * 2


def test_bad_input_is_one_message_before_any_job(project):
    done = project.change(training={"patch": [15, 16]}).snakemake(check=False)
    assert done.returncode != 0
    assert done.stdout.splitlines()[-1].startswith("experiment.yaml: training.patch: [15, 16] does not fit")
    assert "Traceback" not in done.stdout
    assert not project.results.exists()


@pytest.mark.slow
def test_a_second_call_is_refused_and_a_killed_one_carries_on(project):
    project.change(training={"iterations": 10**6, "checkpoint_every": 20, "validate_every": 20})
    project.run_stages(until="targets")
    first = subprocess.Popen(project.command("train"), stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        wait_for(lambda: list(project.results.glob("tiny/runs/*/checkpoints/40.pt")))
        second = project.snakemake("train", check=False)
        wait_for(lambda: list(project.results.glob("mlartifacts/runs/*/artifacts/checkpoints/40.pt")))
        client, (live,) = mlflow_runs(project)
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
    assert f"in use by another call of snakemake (process {first.pid} " in second.stdout
    assert (live.info.status, "loss" in live.data.metrics) == ("RUNNING", True)

    until = len(history_rows(project.run)) + 10
    done = project.change(training={"iterations": until}).snakemake("train")
    assert int(re.search(r"from iteration (\d+)", done.stdout)[1]) >= 40
    assert [row["iteration"] for row in history_rows(project.run)] == list(range(1, until + 1))
    steps = sorted(point.step for point in client.get_metric_history(live.info.run_id, "loss"))
    assert steps == list(range(1, until + 1))


@pytest.mark.slow
def test_sigterm_to_snakemake_reaches_the_trainer_while_the_tracking_server_is_down(project):
    project.change(training={"iterations": 10**6, "checkpoint_every": 10**6}).run_stages(until="targets")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        project.change(tracking={"uri": f"http://127.0.0.1:{reserved.getsockname()[1]}"})
        with subprocess.Popen(project.command("train"), stderr=subprocess.PIPE, text=True) as running:
            try:
                wait_for(lambda: len(project.history) > 20)
            finally:
                running.terminate()
            said = running.communicate(timeout=120)[1]
    assert running.returncode != 0
    assert project.checkpoints == [len(project.history)]
    assert "MLflow is behind" in said
    assert "stopped by SIGTERM" in (project.results / "tiny/report.html").read_text()


@pytest.mark.slow
def test_sigterm_ends_snakemake_though_nobody_reads_its_output_any_more(project):
    project.change(training={"iterations": 10**6, "checkpoint_every": 10**6})
    project.run_stages(until="targets")
    running = subprocess.Popen(project.command("train"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        wait_for(lambda: len(project.history) > 5)
        running.stdout.close()
        running.terminate()
        assert running.wait(timeout=60) != 0
    finally:
        running.kill()
    assert project.checkpoints == [len(project.history)]
    assert "stopped by SIGTERM" in (project.results / "tiny/report.html").read_text()
    with lock_experiment(project.plan().paths):
        pass


def test_on_slurm_only_training_and_prediction_ask_for_a_gpu(project):
    project.change(training={"device": "auto"})
    done = project.snakemake("--profile", str(ROOT / "profiles/slurm"), "--dry-run")
    resources = dict(re.findall(r"^rule (\w+_\w+):\n(?:    .*\n)*?    resources: (.*)", done.stdout, re.MULTILINE))
    assert resources.keys() == (DATA + RUN + REPORT).keys()
    assert {rule for rule, asked in resources.items() if "gpu=1" in asked} == {"train_run", "predict_dataset"}
    assert all("mem_mb=" in asked and "runtime=" in asked for asked in resources.values())


@pytest.mark.slow
def test_configure_says_what_it_derived_each_time(project):
    for _ in range(2):
        assert "training.batch_size is 2: " in project.snakemake("configure").stdout


def test_planning_imports_nothing_heavy(project):
    script = "import sys; from voxmill.session import Session; Session.begin([], {}); print(*sys.modules)"
    loaded = call([sys.executable, "-c", script], project.folder).stdout.split()
    assert not {"torch", "mlflow", "matplotlib", "scipy", "numba", "pandas", "zarr"} & set(loaded)


def test_a_cluster_job_without_a_network_imports_no_torch(project):
    modules = ["images.prepare", "images.statistics", "images.configure", "images.dataset", "images.segment"]
    modules += ["images.score", "images.plots", "events.prepare", "events.table", "events.score", "report.html", "job"]
    script = f"import sys, {', '.join(f'voxmill.{name}' for name in modules)}; print(*sys.modules)"
    assert "torch" not in call([sys.executable, "-c", script], project.folder).stdout.split()
