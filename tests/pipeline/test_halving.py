import json
import os
import signal
import subprocess

import numpy as np
import pytest
import torch
from projects import history_rows, rules_run, wait_for

from voxmill.cli import main
from voxmill.images import train
from voxmill.images.phantom import tissue
from voxmill.pipeline.folders import RunFolder

RATES = [1e-9, 1e12, 0.02, 1e-4, 0.01]


def halved(project, rates=RATES, iterations=80):
    training = {"iterations": iterations, "validate_every": 10, "checkpoint_every": 100, "warmup": 5}
    sweep = {"grid": {"training.optimizer.lr": rates}, "halving": {"finalists": 1, "least": iterations // 4}}
    return project.change(training=training, sweep=sweep)


def rung(project, iteration):
    return json.loads((project.results / f"tiny/halving/{iteration}.json").read_text())


def lengths(project):
    return {float(row["training.optimizer.lr"]): (row["state"], row["iterations"]) for row in project.leaderboard}


def test_only_the_best_go_on_past_a_diverged_run_and_a_new_one_joins_late(project, capsys):
    with pytest.raises(SystemExit):
        halved(project).run_halving()
    assert "diverged. All other runs are done" in capsys.readouterr().err
    first, second = rung(project, 20), rung(project, 40)
    assert first["promoted"] == sorted(filter(first["scores"].get, first["scores"]), key=first["scores"].get)[:2]
    assert second["promoted"] == [min(second["scores"], key=second["scores"].get)] == [project.leaderboard[0]["run"]]
    found = lengths(project)
    assert list(found.values()) == [("scored", "80"), ("dropped", "40"), *[("dropped", "20")] * 2, ("diverged", "")]

    *sound, worst, _ = found
    ran = halved(project, [*sound, worst, worst * (1 + 1e-9)]).run_halving()
    assert ran == {"train": 1, "promote": 2, "report": 1}
    assert not project.run_halving()
    main(["status", "experiment.yaml"])
    assert "tiny is not running: 1 scored, 4 dropped." in capsys.readouterr().out


@pytest.mark.slow
def test_seeds_go_on_together_and_a_finalist_has_the_weights_of_a_plain_run(project, tmp_path):
    plain = halved(project, [1e-9, 0.02], 8).copy(tmp_path / "plain")
    project.change(sweep={"seeds": 2}).run_halving()
    scores, rate = rung(project, 4)["scores"], project.leaderboard[0]["training.optimizer.lr"]
    assert [row["state"] for row in project.leaderboard] == ["scored"] * 3 + ["dropped"] * 2
    assert "ensemble" in project.leaderboard[0]["run"]
    assert project.leaderboard[2]["training.optimizer.lr"] == rate
    assert 2 * sum(score for name, score in scores.items() if name.startswith(f"lr-{rate}_")) <= sum(scores.values())
    plain.change(sweep=None, training={"optimizer": {"lr": rate}}).train()
    (finalist,) = project.results.glob(f"tiny/runs/lr-{rate}_seed-0_*/checkpoints/8.pt")
    ours, theirs = torch.load(finalist)["average_state_dict"], plain.checkpoint(8)["average_state_dict"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_runs_that_were_trained_before_are_judged_as_they_are_and_keep_their_results(project):
    halved(project, [1e-9, 0.02], 8).change(sweep={"halving": False}).run_stages()
    assert halved(project, [1e-9, 0.02], 8).run_halving()["promote"] == 1
    for run in project.runs:
        assert (len(history_rows(run)), bool(RunFolder(run).scores())) == (8, True)
        assert len(torch.load(run / "model.pt")["task"]["decoder"]["short_bias"]) == 1


def test_a_rare_class_is_scored_though_only_some_images_are(project, monkeypatch):
    for name in ("raw", "labels"):
        (project.folder / name).mkdir()
        for number in range(2):
            np.save(f"{name}/{number}.npy", tissue((40, 40), 0)[name == "labels"] * number)
    monkeypatch.setattr(train, "VOXELS", 1600)
    held_back = {"split": "validation", "raw": "raw", "labels": "labels", "axes": "yx"}
    project.change(datasets={"unseen": held_back}, training={"score_every": 6}).train()
    assert "validation_voi" in project.history[-1]


@pytest.mark.slow
def test_rungs_are_judged_again_by_another_head(events):
    events.change(sweep={"grid": {"model.width": [2, 3]}, "halving": {"finalists": 1, "least": 1}}).run_halving()
    events.change(task={"rank_by": "energy"}).run_halving()
    assert rung(events, 3)["ranking"] == "median_absolute_error/energy"


@pytest.mark.slow
def test_tasks_of_different_kinds_are_halved_by_a_score_that_all_have(project):
    variants = {"edges": {}, "embedded": {"task": {"kind": "embedding", "decoder": {"seediness": 0.5, "min_size": 5}}}}
    project.change(sweep={"variants": variants, "halving": {"finalists": 1, "least": 1}}).run_halving()
    assert (rung(project, 3)["ranking"], len(rung(project, 3)["scores"])) == ("voi", 2)


@pytest.mark.parametrize(
    ("data", "dataset", "score"), [("project", "cells", "voi"), ("events", "known", "roc_auc/particle")]
)
def test_scores_during_training_are_those_of_the_score_stage_and_change_no_weight(request, data, dataset, score):
    project = request.getfixturevalue(data).change(training={"validate_every": 6})
    unscored = project.copy(project.folder / "unscored").train()
    project.change(training={"score_every": 4}).run_stages()
    found = {row["iteration"]: row[f"validation_{score}"] for row in project.history if "scoring_time" in row}
    assert list(found) == [4, 6]
    assert found[6] == pytest.approx(RunFolder(project.run).scores()[f"{dataset}_validation/{score}"], rel=1e-5)
    ours, theirs = (own.checkpoint(6)["model_state_dict"] for own in (project, unscored))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_snakemake_halves_a_sweep_through_a_kill(project, tmp_path, capsys):
    alone = halved(project, [1e-9, 0.02, 1e-4], 400).copy(tmp_path / "alone")
    alone.run_halving()
    call = subprocess.Popen(project.command(), start_new_session=True, stderr=subprocess.DEVNULL)
    wait_for(lambda: any(len(history_rows(run)) > 105 for run in project.results.glob("tiny/runs/*")))
    main(["status", "experiment.yaml"])
    os.killpg(call.pid, signal.SIGKILL)
    call.wait()
    said = capsys.readouterr().out
    assert all(words in said for words in ("tiny is running", " of 200", "1 dropped", "training take about"))

    ran = rules_run(project.snakemake())
    assert (ran["train_run"], ran["promote_runs"], ran["score_run"]) == (3, 1, 1)
    assert lengths(project) == lengths(alone)
    assert rung(project, 200) == rung(alone, 200)
    assert "Nothing to be done" in project.snakemake().stdout
