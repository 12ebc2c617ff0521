"""Passwords and tokens stay out of results, logs and command lines."""

import base64
import hashlib
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from projects import wait_for

from voxmill.cli import main
from voxmill.pipeline.folders import RunFolder

SECRET = "S3CRET"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the project's files and refuses all else. Yields its address, and each request's path and login."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            requests.append((self.path, login.decode()))

    monkeypatch.delenv("VOXMILL_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"127.0.0.1:{running.server_port}", requests
        running.shutdown()


def files_with_the_secret(project):
    files = (file for file in project.folder.rglob("*") if file.is_file() and file != project.config)
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def by_url(project, url):
    sha256 = hashlib.sha256((project.folder / "train.h5").read_bytes()).hexdigest()
    return project.change(datasets={"cells": {"raw": {"url": url, "sha256": sha256}}})


@pytest.mark.filterwarnings("ignore")
def test_a_datasets_token_reaches_its_server_and_no_file(project, server):
    address, requests = server
    by_url(project, f"http://me:{SECRET}@{address}/train.h5?download=1&token={SECRET}").run_stages()
    main(["sync", str(project.config)])
    assert requests == [(f"/train.h5?download=1&token={SECRET}", f"me:{SECRET}")]
    assert not files_with_the_secret(project)
    assert "/train.h5?download=1&amp;token=***" in (project.results / "tiny/report.html").read_text()


def test_a_failed_download_names_no_token(project, server):
    said = by_url(project, f"http://{server[0]}/absent.h5?token={SECRET}")
    with pytest.raises(SystemExit, match=r"absent\.h5\?token=\*\*\* could not be downloaded"):
        main(["check", str(said.config)])


@pytest.mark.slow
def test_the_workflow_passes_a_password_to_mlflow_and_nowhere_else(project, server):
    address, requests = server
    project.run_stages(until="score")
    project.change(tracking={"uri": f"http://me:{SECRET}@{address}/in-config"})
    override = ["--config", f"tracking={{uri: 'http://me:{SECRET}@{address}'}}"]
    command_lines = set()

    def has_ended():
        with suppress(psutil.Error):
            command_lines.update(" ".join(own.cmdline()) for own in psutil.Process(running.pid).children(True))
        return running.poll() is not None

    with (project.folder / "said.txt").open("w") as said:
        command = project.command("--skip-script-cleanup", *override)
        running = subprocess.Popen(command, stdout=said, stderr=said)
        wait_for(has_ended)
    assert running.returncode == 0, project.said
    assert "MLflow is behind" in project.said
    assert {login for _, login in requests} == {f"me:{SECRET}"}
    assert any("voxmill.tracking.follow" in line for line in command_lines)
    # A child has its parent's command line, which is the user's own, for the instant before it starts its program.
    assert not [line for line in command_lines if SECRET in line and line != " ".join(command)]
    assert not files_with_the_secret(project)


@pytest.mark.filterwarnings("ignore")
def test_a_password_that_a_run_stored_is_masked_before_it_is_shown_or_sent(finished):
    folder = RunFolder(finished.run)
    for act in (finished.run_stages, lambda: main(["sync", str(finished.config)])):
        folder.write_config(folder.config() | {"tracking": {"uri": f"postgresql://me:{SECRET}@db/runs"}})
        (finished.results / "tiny/report.html").unlink(missing_ok=True)
        act()
        assert not files_with_the_secret(finished)


@pytest.mark.filterwarnings("ignore")
def test_mlflows_variable_names_the_store_unless_the_config_does(finished, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (finished.folder / "from-variable").as_uri())
    main(["sync", str(finished.config)])
    main(["sync", str(finished.change(tracking={"uri": (finished.folder / "from-config").as_uri()}).config)])
    assert all(list(finished.folder.glob(f"from-{source}/*/*/params")) for source in ("variable", "config"))
    assert not (finished.results / "mlflow.db").exists()


@pytest.mark.parametrize(
    "url",
    [
        f"postgresql+psycopg2://me:a/{SECRET}#?@127.0.0.1:5432/runs",
        f"mysql://me:a@{SECRET}@127.0.0.1/runs",
        f"mssql://127.0.0.1/runs?driver=ODBC&pwd={SECRET}",
        f"https://{SECRET}@127.0.0.1/",
        f"https://127.0.0.1/?{SECRET}",
    ],
)
def test_no_plan_holds_a_secret_wherever_it_stands_in_a_url(project, url):
    plan = project.change(tracking={"uri": url}).plan()
    assert SECRET not in plan.to_json()
    assert "127.0.0.1" in plan.settings.tracking.uri
