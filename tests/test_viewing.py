"""Results over their raw data: as layers, in napari's own model of a viewer, and in neuroglancer in a real browser."""

import io
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
import zarr
from PIL import Image
from projects import wait_for

from voxmill.cli import main
from voxmill.files import files_in
from voxmill.images.phantom import tissue
from voxmill.pipeline.runner import log_to
from voxmill.viewing.layers import VolumeArray, choose_image, find_results, result_layers, run_at, snapshot_layers

RAW, LABELS = tissue((45, 80), seed=1)
BROWSER = os.environ.get("VOXMILL_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")


def layers_at(path, image=None):
    results = next(iter(find_results(Path(path)).values()))
    return {layer.name: layer for layer in result_layers(choose_image(results, image)[0])}


@pytest.fixture
def sections(trained, tmp_path, monkeypatch):
    """`work/out.zarr`, for a folder of sections at twice the magnification. Returns those."""
    (tmp_path / "work/sections").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    stack = np.stack([tissue((45, 80), seed)[0].repeat(2, 0).repeat(2, 1) for seed in range(3)])
    for number, section in enumerate(stack):
        tifffile.imwrite(f"sections/{number}.tif", section)
    main(
        [
            "predict",
            str(trained.run),
            "sections",
            "out.zarr",
            "--axes",
            "zyx",
            "--voxel-size",
            "9",
            "2",
            "2",
            "--unit",
            "nm",
        ]
    )
    monkeypatch.chdir(tmp_path)
    return stack


@pytest.mark.parametrize("path", ["tiny", "tiny/model", "RUN", "RUN/predictions", "RUN/predictions/unseen.zarr"])
def test_every_printed_path_of_a_moved_project_leads_to_the_test_data(trained, tmp_path, path):
    moved = trained.copy(tmp_path / "moved")
    layers = layers_at(moved.results / path.replace("RUN", f"tiny/runs/{moved.run.name}"))
    assert list(layers) == ["raw", "prediction", "truth", "segmentation"]
    np.testing.assert_array_equal(VolumeArray(layers["raw"].scales[0])[...], RAW)
    np.testing.assert_array_equal(VolumeArray(layers["truth"].scales[0])[3:], LABELS[3:])


def test_a_held_back_part_lies_on_its_raw(trained):
    layers = layers_at(trained.run / "predictions/cells_validation.zarr")
    offsets = {name: layer.scales[0].geometry.offset for name, layer in layers.items()}
    assert offsets == {"raw": (0, 0), "truth": (0, 0), "prediction": (0, 64 * 4), "segmentation": (0, 64 * 4)}


def test_an_output_finds_its_input_or_says_that_it_is_gone(sections, capsys):
    Path("work").rename("moved")
    layers = layers_at("moved/out.zarr")
    np.testing.assert_array_equal(layers["raw"].scales[0].read(), sections)
    assert layers["raw"].scales[0].geometry == layers["segmentation"].scales[0].geometry
    shutil.rmtree("moved/sections")
    log_to([], "voxmill")
    assert list(layers_at("moved/out.zarr")) == ["prediction", "segmentation"]
    assert "is no longer as it was" in capsys.readouterr().err


def test_snapshots_are_stacked_by_iteration(trained):
    iterations, layers = snapshot_layers(run_at(trained.run))
    stored = zarr.open_group(trained.run / "snapshots.zarr", mode="r")
    prediction = next(layer for layer in layers if layer.name == "prediction").scales[0].read()
    assert len(iterations) > 1
    np.testing.assert_array_equal(prediction[:, -1], stored[f"{iterations[-1]}/volumes/prediction"][...])


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(("path", "message"), [("nowhere", "nowhere does not exist"), (".", "has no results to show")])
def test_a_path_without_results_is_refused(path, message):
    with pytest.raises(SystemExit, match=message):
        main(["view", path])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_napari_opens_the_printed_paths_and_writes_nothing(trained, sections, monkeypatch):
    monkeypatch.setenv("NAPARI_CONFIG", "")
    components = pytest.importorskip("napari.components")
    pytest.importorskip("npe2").PluginManager.instance().discover()
    before = list(files_in(Path()))
    viewer = components.ViewerModel()
    raw, *predictions, segmentation = viewer.open("work/out.zarr", plugin="voxmill")
    assert [layer.name for layer in (raw, predictions[0], segmentation)] == [
        "raw",
        "prediction: affinity (1, 0)",
        "segmentation",
    ]
    assert type(segmentation).__name__ == "Labels"
    assert raw.scale.tolist() == segmentation.scale.tolist() == [9, 2, 2]
    np.testing.assert_array_equal(raw.data[1], sections[1])
    np.testing.assert_array_equal(segmentation.data[0][2], zarr.open_array("work/out.zarr/segmentation/0")[2])
    assert list(files_in(Path())) == before
    assert "truth" in [
        layer.name for layer in components.ViewerModel().open(str(trained.run / "predictions"), plugin="voxmill")
    ]


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs chromium on the PATH, or a browser named in VOXMILL_BROWSER")
@pytest.mark.parametrize("shown", ["a run", "an output"])
def test_neuroglancer_draws_every_view_from_loopback(trained, sections, shown):
    pytest.importorskip("neuroglancer")
    from playwright.sync_api import sync_playwright

    path = trained.run if shown == "a run" else "work/out.zarr"
    command = [sys.executable, "-c", "from voxmill.cli import main; main()", "view", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            said = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, server.stdout))
            addresses = re.findall(r"http://\S+", said)
            assert len(addresses) == (3 if shown == "a run" else 1)
            assert {connection.laddr.ip for connection in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
            browser = playwright.chromium.launch(executable_path=BROWSER, args=["--enable-unsafe-swiftshader"])
            for number, address in enumerate(addresses):
                page = browser.new_page(viewport={"width": 900, "height": 600})
                page.goto(address)

                def is_drawn(page=page):
                    page.wait_for_timeout(300)
                    pixels = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)[100:]
                    return (np.ptp(pixels, axis=-1) > 30).mean() > 0.03 and len(np.unique(pixels)) > 150

                wait_for(is_drawn, 40)
                page.screenshot(path=f"{number}.png")
                assert {"raw", "prediction"} <= set(page.locator(".neuroglancer-layer-item-label").all_inner_texts())
                assert not page.locator("#statusContainer li:visible").all_inner_texts()
        finally:
            server.terminate()
