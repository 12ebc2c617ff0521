"""The shipped configs, at their full size."""

import csv
import sys

import pytest
from projects import call

from voxmill.project import ROOT, SNAKEFILE

pytestmark = pytest.mark.slow


def scores(folder, name, *arguments, **variables):
    call([sys.executable, "-m", "snakemake", "--cores", "2", "--snakefile", SNAKEFILE, *arguments], folder, **variables)
    rows = csv.DictReader((folder / "results" / name / "leaderboard.csv").read_text().splitlines())
    return [float(row["unseen/voi"]) for row in rows]


def test_the_demo_learns(tmp_path):
    untrained = scores(tmp_path, "demo", "--config", "training={iterations: 1}")
    assert max(scores(tmp_path, "demo")) < min(untrained) / 10


def test_fibsem(tmp_path, real_data):
    config = ROOT / "config/examples/fibsem.yaml"
    (voi,) = scores(tmp_path, "fibsem", "--configfile", config, VOXMILL_DATA=str(real_data))
    assert voi <= 0.42
