"""MLflow's real server and UI, and the report, in a real browser."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient
from projects import Project, wait_for
from stores import runs_by_name, synced, tracking, weights_at, weights_in

from voxmill.cli import main
from voxmill.pipeline.folders import RunFolder
from voxmill.tracking.store import TRAININGS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BROWSER = os.environ.get("VOXMILL_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def ui(project):
    """Yields the server's address and the printed link, as soon as the command says that it is ready."""
    command = [Path(sys.executable).with_name("voxmill"), "ui", project.config, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=project.folder, **pipes) as server:
        try:
            link = next(line for line in server.stdout if line.startswith("MLflow is ready at")).split()[-1]
            yield link.partition("/#")[0], link
        finally:
            server.terminate()
            said = server.communicate(timeout=60)[0]
    assert "Traceback" not in said


def table(page):
    """The rows of the table of runs from the top, each as its cells by their headers."""
    page.locator(".ag-cell[col-id*='outcome']").first.wait_for()
    return page.evaluate("""() => {
        const header = id => document.querySelector(`.ag-header-cell[col-id="${CSS.escape(id)}"]`).innerText.trim();
        const rows = [];
        for (const cell of document.querySelectorAll(".ag-cell")) {
            const index = Number(cell.closest(".ag-row").getAttribute("row-index"));
            // A run's name comes after its colour, which is spelt out for screen readers.
            const text = cell.innerText.trim().split("\\n").pop();
            rows[index] = {...rows[index], [header(cell.getAttribute("col-id"))]: text};
        }
        return rows;
    }""")


def first_curves(page):
    """Opens the charts, and returns the steps of each curve in the first by its colour."""
    page.locator("label:has(input[value=CHART])").click()
    # Until the histories have arrived, the UI may draw bars of the last values.
    lines = page.wait_for_function("""() => {
        const lines = document.querySelector('.js-plotly-plot')?.data;
        return lines?.some(line => line.type != "bar" && line.x.length) && lines;
    }""").json_value()
    # Each curve has a faint twin, which the UI leaves unsmoothed.
    return {line["marker"]["color"][:7]: line["x"] for line in lines if line["x"]}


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


def test_the_address_and_the_link_show_the_ranked_runs_their_curves_and_the_report(moved, page, tmp_path):
    with ui(moved) as (address, link):
        for target in (address, link):
            fresh = page.context.browser.new_page(viewport={"width": 1280, "height": 720})
            fresh.goto(target)
            table(fresh)
            fresh.reload()
            for rank, (shown, row) in enumerate(zip(table(fresh), moved.leaderboard, strict=True), 1):
                assert (shown["rank"], shown["Run Name"]) == (str(rank), row["run"])
                assert shown["training.optimizer.lr"] == row["training.optimizer.lr"]
                assert float(shown["Test voi on unseen"]) == pytest.approx(float(row["unseen/voi"]), rel=1e-3)
                assert float(shown["Validation voi"]) == pytest.approx(float(row["cells_validation/voi"]), rel=1e-3)
            fresh.screenshot(path=tmp_path / "runs.png")
            fresh.close()

        page.goto(address)
        colours = set(first_curves(page))
        titles = page.locator("[data-testid=experiment-view-compare-runs-card] h4").all_inner_texts()
        assert titles[:2] == ["loss", "validation_loss"]
        assert colours == {run.data.tags["mlflow.runColor"] for run in runs_by_name(MlflowClient(address)).values()}
        assert len(colours) == 2

        with page.expect_popup() as parent:
            page.get_by_role("link", name="tiny (sweep)").click()
        parent.value.get_by_text(f"The best run is {moved.leaderboard[0]['run']}").wait_for()
        with page.expect_popup() as report:
            page.get_by_role("link", name="Open the report").click()
        report.value.frame_locator("iframe").locator("img:visible").first.wait_for()
        report.value.screenshot(path=tmp_path / "report.png")


def test_failed_resumed_and_halved_runs_say_what_they_are(project, page, tmp_path):
    sweep = {"grid": {"training.optimizer.lr": [0.003, 0.01, 1e30]}, "halving": {"finalists": 1, "least": 2}}
    project.change(sweep=sweep, training={"checkpoint_every": 2})
    for iterations in (8, 10):
        with pytest.raises(SystemExit):
            project.change(training={"iterations": iterations}).run_halving()
        synced(project)
    with ui(project) as (address, _):
        page.goto(address)
        rows = table(page)
        page.screenshot(path=tmp_path / "runs.png")
        assert [row["Run Name"] for row in rows] == [row["run"] for row in project.leaderboard]
        assert [row["outcome"] for row in rows] == ["best", "dropped by halving", "diverged"]
        assert rows[0]["iteration"] == "10"
        steps = sorted(first_curves(page).values(), key=len)
        assert steps[-1] == list(range(1, 11))
        assert len(steps[-2]) == int(rows[1]["iteration"]) < 10
        page.get_by_role("link", name=rows[2]["Run Name"]).first.click()
        page.get_by_text("Failed", exact=True).wait_for()
        page.get_by_text("not finite").first.wait_for()


def test_a_model_is_registered_in_the_ui_and_each_versions_page_opens(moved, page, tmp_path):
    failures = []
    page.on("response", lambda response: response.status == 500 and failures.append(response.url))
    with ui(moved) as (address, _):
        client = MlflowClient(address)
        (best,) = client.search_logged_models(["1"], "tags.`voxmill.best` = 'true'")
        client.create_registered_model("cells")
        page.goto(f"{address}/#/experiments/1/models/{best.model_id}")
        page.get_by_role("button", name="Register model").click()
        page.get_by_role("dialog").get_by_role("combobox").click()
        page.get_by_text("cells", exact=True).last.click()
        page.get_by_role("dialog").get_by_role("button", name="Register", exact=True).click()
        wait_for(lambda: client.search_model_versions("name = 'cells'"), 30)
        assert client.get_model_version_download_uri("cells", "1") == best.artifact_location
        client.create_model_version("cells", f"runs:/{best.source_run_id}/model", best.source_run_id)
        for version in (1, 2):
            page.goto("about:blank")
            page.goto(f"{address}/#/models/cells/versions/{version}")
            page.get_by_text("Inputs (1)").wait_for()
        page.screenshot(path=tmp_path / "version.png")
    assert not failures


def test_the_users_text_stays_text(project, page):
    text = "</script>*[a](b)* `x` <b>"
    project.change(sweep={"seeds": 2}).run_stages()
    for run in project.runs:
        RunFolder(run).update_record(swept={"note": text, text: 1})
    with ui(project) as (address, _):
        page.goto(address)
        assert table(page)[0]["note"] == text
        with page.expect_popup() as parent:
            page.get_by_role("link", name="tiny (sweep)").click()
        parent.value.get_by_text(f"note: {text}").wait_for()


def test_runs_can_be_compared_and_their_artifacts_open(moved, page, tmp_path):
    with ui(moved) as (address, link):
        page.goto(link)
        table(page)
        page.locator(".ag-header-select-all:visible input").first.check()
        page.get_by_role("button", name="Compare").click()
        page.get_by_text("Comparing 2 Runs").wait_for()
        row = page.get_by_role("row").filter(has_text="training.optimizer.lr").first
        assert {"0.003", "0.01"} <= set(row.inner_text().split())
        page.locator(".parcoords .axis-title").filter(has_text="training.optimizer.lr").first.wait_for()
        page.get_by_role("link", name="Test voi on unseen").wait_for()
        metrics = page.locator("a[href*='metric']").all_inner_texts()
        assert metrics[:2] == ["Test voi on unseen", "Validation voi"]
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
        with tracking(address):
            uploaded = weights_at(f"runs:/{run.info.run_id}/model")
        assert uploaded == weights_in(next(project.results.glob("remote/runs/*/model.pt")))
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
    assert len(widths) > 10
    assert min(widths) > 100


def test_the_ui_starts_after_its_experiment_was_deleted(finished):
    main(["sync", str(finished.change(results=str(finished.results)).config)])
    client = MlflowClient(f"sqlite:///{finished.results}/mlflow.db")
    client.delete_experiment(client.get_experiment_by_name("tiny").experiment_id)
    with ui(finished) as (address, _):
        assert MlflowClient(address).get_experiment_by_name("tiny").lifecycle_stage == "deleted"
