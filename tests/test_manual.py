"""The manual's links lead somewhere, and its tutorials run as they are written."""

import csv
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from projects import call

from voxmill.project import ROOT

PAGES = [*ROOT.glob("*.md"), ROOT / "config/README.md", *ROOT.glob("docs/**/*.md")]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def links(page):
    """Yield the file and the anchor of each link within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in target:
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_all_links_lead_somewhere():
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {file for file, _ in links(index)} >= set(ROOT.glob("docs/*/*.md"))


def follow(tutorial, home, **variables):
    """Run a tutorial's `sh` blocks in one shell, and save each `yaml` block under the name in its first line."""
    script = ["set -e"]
    for language, text in CODE_BLOCK.findall((ROOT / f"docs/tutorials/{tutorial}.md").read_text("utf-8")):
        if language == "sh":
            script.append(text)
        elif language == "yaml":
            script.append(f"printf %s {shlex.quote(text)} > {text.splitlines()[0].removeprefix('# ')}")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return call(["bash", "-c", "\n".join(script)], ROOT, HOME=str(home), PATH=path, **variables).stdout


def scores_of_runs(experiment):
    files = sorted(experiment.glob("runs/*/metrics.json"), key=lambda file: file.stat().st_mtime)
    return [json.loads(file.read_text())["unseen"] for file in files]


@pytest.mark.slow
def test_the_tutorial_on_nuclei_gains_from_its_corrections(tmp_path):
    said = follow("nuclei", tmp_path)
    (findings,) = re.findall(r"```text\n(.*?)```", (ROOT / "docs/tutorials/nuclei.md").read_text("utf-8"), re.S)
    assert findings in said
    assert len(list(tmp_path.glob("nuclei/segmented.tif/field*.tif"))) == 20
    first, second = (scores["ap50"] for scores in scores_of_runs(tmp_path / "nuclei/results/nuclei"))
    assert 0.6 < first < second


@pytest.mark.slow
def test_the_tutorial_on_neurons_ends_ready_for_a_cluster(tmp_path, real_data):
    said = follow("neurons", tmp_path, VOXMILL_DATA=str(real_data))
    assert "training.preset is gpu" in said
    experiment = tmp_path / "neurons/results/neurons"
    assert len(list(experiment.glob("runs/*"))) == 4
    assert min(scores["voi"] for scores in scores_of_runs(experiment)) < 0.8


@pytest.mark.slow
def test_the_tutorial_on_events_reconstructs_new_ones(tmp_path):
    follow("events", tmp_path)
    (scores,) = scores_of_runs(tmp_path / "telescope/results/telescope")
    assert scores["roc_auc/topology"] > 0.95
    assert len(list(csv.DictReader((tmp_path / "telescope/reconstructed.csv").read_text().splitlines()))) == 500
