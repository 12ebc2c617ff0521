import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from voxmill.errors import UserError


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.delenv("VOXMILL_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project.folder)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def download(project, url, sha256=None):
    sha256 = sha256 or hashlib.sha256((project.folder / "train.h5").read_bytes()).hexdigest()
    return project.change(datasets={"cells": {"raw": {"url": url, "sha256": sha256}}})


def test_a_download_is_fetched_once_and_is_the_same_input_as_the_file(project, server):
    from_file = project.plan().runs.keys()
    assert download(project, f"{server}/train.h5").plan().runs.keys() == from_file
    (project.folder / "train.h5").unlink()
    assert project.plan().runs.keys() == from_file


def test_a_file_in_voxmill_data_needs_no_download(project, server, monkeypatch):
    download(project, f"{server}/absent/train.h5")
    with pytest.raises(UserError, match=r"could not be downloaded .* VOXMILL_DATA"):
        project.plan()
    monkeypatch.setenv("VOXMILL_DATA", str(project.copy(project.folder / "data" / "example").folder.parent))
    assert project.plan().runs


def test_a_wrong_checksum_is_refused_and_nothing_kept(project, server):
    with pytest.raises(UserError, match="does not match"):
        download(project, f"{server}/train.h5", "a" * 64).plan()
    assert not list(project.results.rglob("*.h5"))
