"""The shipped configs, at their full size."""

import csv
import shutil
import sys

import pytest
from projects import call

from voxmill.project import ROOT, SNAKEFILE

pytestmark = pytest.mark.slow


def scores(folder, name, *arguments, score="voi", **variables):
    call([sys.executable, "-m", "snakemake", "--cores", "2", "--snakefile", SNAKEFILE, *arguments], folder, **variables)
    rows = csv.DictReader((folder / "results" / name / "leaderboard.csv").read_text().splitlines())
    return [float(row[f"unseen/{score}"]) for row in rows]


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


@pytest.mark.parametrize(
    ("name", "score", "least", "most"),
    [
        ("fibsem", "voi", 0, 0.36),
        ("mitochondria", "dice", 0.87, 1),
        ("organelles", "dice", 0.78, 1),
        ("nuclei", "ap50", 0.78, 1),
        ("nuclei_embedding", "ap50", 0.75, 1),
        ("embryos", "ap50", 0.65, 1),
        ("hippocampus", "dice", 0.85, 1),
        ("km3net", "roc_auc/particle", 0.8, 1),
    ],
)
def test_real_data(tmp_path, real_data, name, score, least, most):
    config = ROOT / f"config/examples/{name}.yaml"
    (found,) = scores(tmp_path, name, "--configfile", config, score=score, VOXMILL_DATA=str(real_data))
    assert least <= found <= most


@pytest.mark.parametrize(
    ("name", "least_scores"),
    [
        ("tracking", {"tra": 0.95, "seg": 0.8}),
        ("linking", {"tra": 0.97, "seg": 0.85}),
        # Its test frames have markers, but no outlines.
        ("stem_cells", {"tra": 0.95}),
    ],
)
def test_tracking(tmp_path, real_data, name, least_scores):
    example = [name, "--configfile", ROOT / f"config/examples/{name}.yaml"]
    for score, least in least_scores.items():
        (found,) = scores(tmp_path, *example, score=score, VOXMILL_DATA=str(real_data))
        assert found >= least


def test_toy_events(tmp_path):
    example = ["events", "--configfile", ROOT / "config/examples/events.yaml"]
    names = "roc_auc/topology", "interval_68/energy", "coverage_68/energy"
    (area,), (resolution,), (coverage,) = (scores(tmp_path, *example, score=name) for name in names)
    assert area >= 0.95
    assert resolution < 0.1
    assert 0.6 <= coverage <= 0.76


def test_toy_hits(tmp_path):
    example = ["hits", "--configfile", ROOT / "config/examples/hits.yaml"]
    names = "angular_error/direction", "coverage_68/direction"
    (error,), (coverage,) = (scores(tmp_path, *example, score=name) for name in names)
    # The CNN on the same events' images has 11.9.
    assert error < 0.75 * 11.9
    assert 0.62 <= coverage <= 0.74
