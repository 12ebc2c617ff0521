"""MLflow's real server and UI, and the report, in a real browser."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient
from projects import Project, free_port, wait_for

from voxmill.cli import main
from voxmill.tracking.store import TRAININGS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BROWSER = os.environ.get("VOXMILL_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def ui(project):
    port = free_port()
    command = [Path(sys.executable).with_name("voxmill"), "ui", project.config, "--port", str(port)]
    server = subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True, start_new_session=True)

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listening)
        yield f"http://127.0.0.1:{port}", server.stdout.readline().split()[-1]
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@pytest.fixture
def page():
    if not BROWSER:
        pytest.skip("needs chromium on the PATH, or a browser named in VOXMILL_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(60_000)
        yield page
        browser.close()


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A sweep that was mirrored in one folder and is looked at in another."""
    folder = tmp_path_factory.mktemp("ui")
    project = Project.create(folder / "before")
    project.change(sweep={"grid": {"training.optimizer.lr": [0.003, 0.01]}}, training={"iterations": 40}).snakemake()
    return Project(project.folder.rename(folder / "after the move"))


def test_runs_can_be_compared_and_their_artifacts_open(moved, page, tmp_path):
    with ui(moved) as (address, link):
        page.goto(link)
        for run in moved.runs:
            page.get_by_text(run.name).first.wait_for()
        page.locator(".ag-header-select-all:visible input").first.check()
        page.get_by_role("button", name="Compare").click()
        page.get_by_text("Comparing 2 Runs").wait_for()
        row = page.get_by_role("row").filter(has_text="training.optimizer.lr").first
        assert {"0.003", "0.01"} <= set(row.inner_text().split())
        page.locator(".parcoords .axis-title").filter(has_text="training.optimizer.lr").first.wait_for()
        page.screenshot(path=tmp_path / "compare.png")

        run = MlflowClient(address).search_runs(["1"], TRAININGS)[0]
        artifacts = f"{address}/#/experiments/1/runs/{run.info.run_id}/artifacts"
        page.goto(f"{artifacts}/config.yaml")
        page.get_by_text("weight_decay").first.wait_for()
        page.goto(f"{artifacts}/snapshots/40.png")
        page.reload()
        page.wait_for_function("[...document.images].some(image => image.naturalHeight > 500)")
        page.screenshot(path=tmp_path / "artifact.png")


def test_a_tracking_server_gets_runs_and_artifacts(moved, project, tmp_path):
    with ui(moved) as (address, _):
        project.change(name="remote", tracking={"uri": address}).snakemake()
        main(["sync", str(project.config)])
        client = MlflowClient(address)
        (run,) = client.search_runs([client.get_experiment_by_name("remote").experiment_id])
        assert len(client.get_metric_history(run.info.run_id, "loss")) == 6
        assert "unseen/voi" in run.data.metrics
        project.change(training={"keep_last": 2, "iterations": 8}).train()
        main(["sync", str(project.config)])
        listed = client.list_artifacts(run.info.run_id, "checkpoints")
        assert sorted(file.path for file in listed) == ["checkpoints/6.pt", "checkpoints/8.pt"]
    (sent,) = moved.results.glob(f"mlartifacts/**/{run.info.run_id}/artifacts/checkpoints/6.pt")
    assert sent.read_bytes() == next(project.results.glob("remote/runs/*/checkpoints/6.pt")).read_bytes()
    assert not (project.results / "mlflow.db").exists()


def test_the_report_shows_its_pictures_offline(moved, page, tmp_path):
    page.context.set_offline(True)
    page.goto(Path(shutil.copy(moved.results / "tiny/report.html", tmp_path)).as_uri())
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 10
    assert min(widths) > 300

    snapshots = page.locator(".snapshots").first
    assert snapshots.locator("img:visible").get_attribute("alt") == "iteration 40"
    snapshots.locator("input").press("ArrowLeft")
    assert (
        snapshots.locator("img:visible").get_attribute("alt")
        == snapshots.locator("output").inner_text()
        == "iteration 1"
    )


def test_the_ui_starts_after_its_experiment_was_deleted(finished):
    main(["sync", str(finished.change(results=str(finished.results)).config)])
    client = MlflowClient(f"sqlite:///{finished.results}/mlflow.db")
    client.delete_experiment(client.get_experiment_by_name("tiny").experiment_id)
    with ui(finished) as (address, _):
        assert MlflowClient(address).get_experiment_by_name("tiny").lifecycle_stage == "deleted"
