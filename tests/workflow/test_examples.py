"""The shipped configs, at their full size."""

import csv
import shutil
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


def test_the_own_model_learns(tmp_path):
    shutil.copytree(ROOT / "config", tmp_path / "config")
    example = ["--configfile", "config/examples/own_model.yaml"]
    (untrained,) = scores(tmp_path, "own_model", *example, "--config", "training={iterations: 1}")
    assert scores(tmp_path, "own_model", *example)[0] < untrained / 5


def test_the_second_stage_gains_from_the_first(tmp_path):
    first, second = (["--configfile", ROOT / f"config/examples/{name}.yaml"] for name in ("pretrain", "finetune"))
    call([sys.executable, "-m", "snakemake", "train", "--cores", "2", "--snakefile", SNAKEFILE, *first], tmp_path)
    (tmp_path / "alone.yaml").write_text("training: {init_from: null}")
    assert scores(tmp_path, "finetune", *second) < scores(tmp_path, "finetune", *second, "alone.yaml")


def test_a_workflow_that_is_killed_in_every_way_loses_nothing(tmp_path):
    done = call([sys.executable, ROOT / "benchmarks/soak.py", "--kills", "9", "--devices", "1"], tmp_path)
    assert "9 kills" in done.stdout


def test_fibsem(tmp_path, real_data):
    config = ROOT / "config/examples/fibsem.yaml"
    (voi,) = scores(tmp_path, "fibsem", "--configfile", config, VOXMILL_DATA=str(real_data))
    assert voi <= 0.42
