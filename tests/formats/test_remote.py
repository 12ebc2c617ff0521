"""Zarr and N5 that are read in place from real servers on this machine."""

import shutil
import socket
import subprocess
import threading

import numpy as np
import pytest
import tensorstore
import tifffile
import uvicorn
import zarr
from projects import free_port, wait_for
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.staticfiles import StaticFiles

import voxmill
from voxmill.cli import main
from voxmill.errors import UserError
from voxmill.images.phantom import tissue
from voxmill.io import remote, store
from voxmill.volumes.geometry import Geometry

RAW, LABELS = tissue((45, 80), seed=1)
STORES = ["ome.zarr", "plain 2.zarr/volumes/raw", "scales.n5/raw", "bare"]


def write_stores(folder):
    image = store.create_image(folder / "ome.zarr", RAW.shape, RAW.dtype, Geometry("yx", (4, 4), (8, 0), "nm"))
    image.write(image.box, RAW)
    zarr.open_group(folder / "plain 2.zarr", mode="w", zarr_format=2).create_array(
        "volumes/raw", data=RAW, chunks=(16, 16)
    )
    zarr.create_array(folder / "bare", data=RAW, chunks=(16, 16), shards=(32, 32))
    place = {"driver": "n5", "kvstore": f"file://{folder}/scales.n5/raw/s0/"}
    tensorstore.open(place, create=True, dtype="uint8", shape=RAW.shape[::-1]).result().write(RAW.T).result()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder of stores, and the address of its web server."""
    folder = tmp_path_factory.mktemp("served")
    write_stores(folder)
    application = ExceptionMiddleware(StaticFiles(directory=folder))
    server = uvicorn.Server(uvicorn.Config(application, log_level="error", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        yield folder, f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("name", STORES)
def test_the_command_reads_from_a_web_server(trained, served, tmp_path, name):
    main(["predict", str(trained.run), f"{served[1]}/{name}", str(tmp_path / "out.tif")])
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), voxmill.load(trained.run).predict(RAW))


def test_the_workflow_copies_no_new_data_and_sees_when_they_change(finished, served):
    folder, address = served
    zarr.create_array(folder / "changing.zarr", data=RAW, chunks=(16, 16))
    finished.change(datasets={"new": {"split": "predict", "raw": f"{address}/changing.zarr", "voxel_size": [4, 4]}})
    assert not finished.run_stages()["prepare"]
    ours, theirs = (
        zarr.open_array(finished.run / f"predictions/{name}.zarr/segmentation/0") for name in ("new", "unseen")
    )
    np.testing.assert_array_equal(ours[...], theirs[...])
    assert not finished.run_stages()
    zarr.open_array(folder / "changing.zarr")[...] = RAW[::-1]
    assert finished.run_stages()["predict"] == 1


def test_training_data_may_be_remote_too(project, served):
    project.change(datasets={"unseen": {"raw": f"{served[1]}/bare"}}).run_stages(until="prepare")
    assert any(np.array_equal(store.open_image(path).read(), RAW) for path in project.results.glob("data/raw-*"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{}/plain 2.zarr", "there is no array or image at .* give the whole address"),
        ("{}/absent.zarr/raw", "there is no array or image at"),
        ("{}/ome.zarr/../bare", "leads out of its store"),
        ("{}/cells.tif", "only a Zarr or an N5 is read in place"),
        ("{}/ome.zarr?token=secret", "can have no login or query"),
    ],
)
def test_a_wrong_address_is_refused(project, served, url, message):
    with pytest.raises(UserError, match=message) as caught:
        project.change(datasets={"unseen": {"raw": url.format(served[1])}}).plan()
    assert "secret" not in str(caught.value)


def test_a_server_that_does_not_answer_is_named(project, monkeypatch):
    monkeypatch.setattr(remote, "RETRIES_FOR_METADATA", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"cannot be read \(.*Check the address, the network"):
            project.change(datasets={"unseen": {"raw": f"http://127.0.0.1:{deaf.getsockname()[1]}/a.zarr"}}).plan()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed` on the PATH, as a real S3 server")
def test_the_command_reads_from_s3_with_its_keys(trained, tmp_path, monkeypatch):
    port = free_port()
    variables = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "password", "AWS_REGION": "us-east-1"}
    variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "objects").mkdir()
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    command = [
        "weed",
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=objects",
        "-master.telemetry=false",
        *ports,
    ]
    command += [
        "-s3",
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=16",
    ]
    signed = ["curl", "-sf", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "reader:password"]
    signed += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-X", "PUT", f"http://127.0.0.1:{port}/bucket"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: subprocess.run(signed).returncode == 0)
            write_stores(tmp_path / "stores")
            bucket = tensorstore.KvStore.open(
                {"driver": "s3", "bucket": "bucket", "endpoint": variables["AWS_ENDPOINT_URL"]}
            ).result()
            for file in (file for file in (tmp_path / "stores").rglob("*") if file.is_file()):
                bucket[file.relative_to(tmp_path).as_posix()] = file.read_bytes()
            for number, name in enumerate(STORES):
                main(["predict", str(trained.run), f"s3://bucket/stores/{name}", str(tmp_path / f"{number}.tif")])
                np.testing.assert_array_equal(
                    tifffile.imread(tmp_path / f"{number}.tif"), voxmill.load(trained.run).predict(RAW)
                )
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
            with pytest.raises(SystemExit, match=r"cannot be read .* your access"):
                main(["predict", str(trained.run), "s3://bucket/stores/ome.zarr", str(tmp_path / "denied.tif")])
        finally:
            server.kill()
