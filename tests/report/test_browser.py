"""The report in a real browser, on a phone and on a desktop."""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import detectors
import numpy as np
import pytest
from projects import Project
from scenes import balls, experiment

from voxmill.images.phantom import tissue

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BROWSER = os.environ.get("VOXMILL_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
QUICK = {"iterations": 60, "validate_every": 20, "warmup": 2, "patch": [32, 32], "optimizer": {"lr": 0.03}}
# Returns each word of a header, a heading or a cell that is spread over more than one line.
BROKEN_WORDS = """() => {
  const broken = [];
  for (const element of document.querySelectorAll("th, h1, h2, summary")) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      for (const word of walker.currentNode.data.matchAll(/[A-Za-z]+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
      }
    }
  }
  return broken;
}"""


def objects(folder):
    (raw, labels), (test_raw, test_labels) = balls((64, 96)), balls((64, 96), seed=1)
    wrong = np.where(np.arange(96) < 30, 0, test_labels)
    datasets = {
        "cells": {"raw": raw, "labels": labels},
        "unseen": {"split": "test", "raw": test_raw, "labels": {"path": wrong, "annotated": "all"}},
    }
    project = experiment(folder, datasets, training=QUICK)
    project.run_stages()
    return project


def failed(folder):
    raw, labels = balls((64, 96))
    noise = np.random.default_rng(0).normal(size=raw.shape)
    project = experiment(folder, {"cells": {"raw": noise, "labels": labels}}, training=QUICK | {"iterations": 40})
    assert project.snakemake(check=False).returncode != 0
    return project


def crashed(folder):
    project = Project.create(folder).change(sweep={"grid": {"training.optimizer.lr": [1e30]}})
    assert project.snakemake(check=False).returncode != 0
    return project


def resumed(folder):
    """A collection, so that there are worst cases, and a model that is warned of."""
    project = Project.create(folder).with_own_code("dubious").change(loss="torch.nn.MSELoss")
    for name in ("raw", "labels"):
        (folder / name).mkdir()
    for number in range(3):
        for name, array in zip(("raw", "labels"), tissue((48, 48), number)):
            np.save(folder / name / f"a_rather_long_name_of_an_image_from_well_B0{number}_at_day_12.npy", array)
    project.change(datasets={"unseen": {"raw": "raw", "labels": "labels", "axes": "yx"}}).run_stages()
    project.change(training={"iterations": 12}).snakemake()
    return project


def halved(folder):
    sweep = {"grid": {"training.optimizer.lr": [1e-4, 1e-3, 3e-3, 1e-2]}, "halving": {"least": 1}}
    project = Project.create(folder).change(sweep=sweep, training={"iterations": 16})
    said = project.snakemake().stdout
    assert said.count("Training: done in") == 2
    return project


def events(folder):
    project = detectors.create(folder)
    project.run_stages()
    return project


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Returns the report of a scene, as a file that lies alone. Each is made once."""
    reports = {}

    def make(scene):
        if scene not in reports:
            folder = tmp_path_factory.mktemp(scene.__name__)
            with chdir(folder):
                report = scene(folder).results / "tiny/report.html"
            reports[scene] = Path(shutil.copy(report, tmp_path_factory.mktemp(f"mailed-{scene.__name__}")))
        return reports[scene]

    return make


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs chromium on the PATH, or a browser named in VOXMILL_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        yield browser
        browser.close()


@pytest.fixture(params=[390, 1280])
def visit(request, browser, report_of):
    context = browser.new_context(viewport={"width": request.param, "height": 844}, offline=True)

    def open_report(scene):
        page = context.new_page()
        page.goto(report_of(scene).as_uri())
        return page

    yield open_report
    context.close()


def top(locator):
    return locator.first.bounding_box()["y"]


@pytest.mark.parametrize("scene", [objects, failed, crashed, resumed, halved, events])
def test_everything_fits_the_screen_and_each_picture_is_large_and_captioned(visit, scene):
    page = visit(scene)
    assert top(page.locator(".box")) < 100
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert page.evaluate(BROKEN_WORDS) == []
    pictures = page.locator("img:visible").evaluate_all(
        """images => images.map(image => ({
            loaded: image.naturalWidth > 0,
            longer: Math.max(image.width, image.height),
            height: image.height,
            isSnapshot: Boolean(image.closest(".snapshots")),
            caption: image.closest("figure")?.querySelector("figcaption").innerText ?? "",
        }))"""
    )
    assert pictures or scene is crashed
    for picture in pictures:
        assert picture["loaded"]
        assert picture["longer"] >= (170 if picture["isSnapshot"] else 280)
        assert picture["height"] >= 150
        assert len(picture["caption"]) > 30
    for rows in page.locator(".scores tbody").all():
        assert "From 0" in rows.inner_text() or "either sign" in rows.inner_text()


def test_the_outcome_comes_first_and_then_what_to_try(visit):
    page = visit(objects)
    outcome = page.locator(".outcome")
    assert outcome.locator("h2").inner_text().startswith("On the test data (unseen), the result is")
    assert "predicted objects are false" in outcome.inner_text()
    assert top(outcome) < top(page.locator(".steps")) < 844


def test_a_failed_run_says_so_in_red(visit):
    page = visit(failed)
    assert page.locator(".outcome h2").inner_text().endswith("the result is of no use.")
    red, green, _ = page.locator(".outcome").evaluate("box => getComputedStyle(box).borderLeftColor.match(/\\d+/g)")
    assert int(red) > 2 * int(green)
    assert "It learnt nothing" in page.locator(".failure").inner_text()
    assert "It diverged" in visit(crashed).locator(".failure").inner_text()


def test_a_resumed_run_keeps_its_warnings_and_opens_the_worst_test_cases(visit):
    page = visit(resumed)
    assert top(page.locator(".warnings")) < top(page.locator(".steps"))
    first = page.locator("img:visible").first
    assert first.get_attribute("alt") == "A worst case of unseen: image"

    page.get_by_text("Through training").click()
    snapshots = page.locator(".snapshots")
    assert snapshots.locator("img:visible").first.get_attribute("alt") == "iteration 12: raw"
    snapshots.locator("input").press("Home")
    assert snapshots.locator("img:visible").first.get_attribute("alt") == "iteration 1: raw"
    assert snapshots.locator("output").inner_text() == "iteration 1"


def test_a_halved_sweep_names_its_best_run_and_shows_the_dropped_ones(visit):
    page = visit(halved)
    assert "the best of 4 runs" in page.locator(".leader").inner_text()
    states = page.locator("td[data-column=state]:visible").all_inner_texts()
    assert states == ["scored", "scored", "dropped", "dropped"]
    assert not page.locator(".failure").count()
