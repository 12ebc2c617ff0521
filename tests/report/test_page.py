import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from voxmill.images.phantom import tissue
from voxmill.pipeline.folders import RunFolder, RunRecord
from voxmill.pipeline.markers import mark
from voxmill.report import html
from voxmill.report.html import write_report
from voxmill.report.leaderboard import welch_p_value


def test_validation_data_rank_the_runs_and_test_data_do_not(project):
    project.change(sweep={"grid": {"training.warmup": [0, 1]}}).run_stages()
    for run, (validation, test) in zip(project.runs, [(0.9, 0.1), (0.5, 2.0)]):
        (run / "metrics.json").write_text(
            json.dumps({"cells_validation": {"voi": validation}, "unseen": {"voi": test}})
        )
    write_report(project.plan())
    assert [(row["training.warmup"], row["unseen/voi"]) for row in project.leaderboard] == [("1", "2.0"), ("0", "0.1")]


def test_the_report_needs_no_other_file_and_keeps_text_as_text(project):
    name = "=<b>&1.h5"
    shutil.copy("train.h5", name)
    project.change(sweep={"grid": {"datasets.cells.raw": [name]}}).run_stages()
    page = (project.results / "tiny/report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) > 5
    assert all(source.startswith("data:image/") for source in sources)
    assert "<b>" not in page
    assert "=&lt;b&gt;&amp;1.h5" in page
    assert "is held back as cells_validation" in page
    assert project.leaderboard[0]["datasets.cells.raw"] == f"'{name}"


def test_scores_of_other_settings_are_not_shown(project):
    project.run_stages()
    write_report(project.change(training={"iterations": 8}).plan())
    assert [(row["state"], row.get("unseen/voi")) for row in project.leaderboard] == [("unfinished", None)]


def test_seeds_are_ranked_by_their_mean_and_the_report_says_whether_that_is_chance(project):
    project.change(sweep={"grid": {"model.width": [2, 4]}, "seeds": 3}, training={"iterations": 1})
    plan = project.plan()
    for name in plan.runs:
        plan.paths.run(name).write_record(RunRecord(state="trained", iterations=1))
        plan.paths.run(name).write_config({})
    for job in (job for job in plan.jobs.values() if job.stage == "score" and job.run in plan.runs):
        mark(job, plan.paths, [])

    def report(*wide):
        for run, score in zip(project.runs, [0.3, 0.2, 0.25, *wide]):
            (run / "metrics.json").write_text(json.dumps({"cells_validation": {"voi": score}, "unseen": {"voi": 1.0}}))
            (run / "decoder.json").write_text(json.dumps({"ranking": "voi", "chosen": {}}))
        write_report(plan)
        return (project.results / "tiny/report.html").read_text()

    assert "is more than the seeds explain" in report(0.5, 0.51, 0.52)
    page = report(0.1, 0.4, 0.7)
    assert "to tell it apart from model.width 4" in page
    assert "2 gives 0.250; 4 gives 0.400." in page
    first = project.leaderboard[0]
    assert [(row["model.width"], row["training.seed"]) for row in project.leaderboard[:3]] == [("2", n) for n in "120"]
    low, high = stats.t.interval(0.95, 2, 0.25, stats.sem([0.3, 0.2, 0.25]))
    assert (float(first["mean"]), float(first["interval"])) == pytest.approx((0.25, (high - low) / 2))

    RunFolder(project.runs[0]).update_record(state="diverged", reason="of its rate")
    assert "It diverged: of its rate." in report(0.5, 0.5, 0.5)
    assert project.leaderboard[0]["model.width"] == "4"


@given(*[st.lists(st.integers(0, 50), min_size=2, max_size=6, unique=True)] * 2)
def test_the_chance_of_a_gap_is_that_of_welchs_test(one, other):
    assert welch_p_value(one, other) == pytest.approx(stats.ttest_ind(one, other, equal_var=False).pvalue)


def test_the_worst_cases_are_the_images_whose_labels_are_wrong(project):
    for name in ("raw", "labels"):
        (project.folder / name).mkdir()
    for number in range(4):
        raw, labels = tissue((40, 40), number)
        np.save(f"raw/{number}.npy", raw)
        np.save(f"labels/{number}.npy", labels if number != 2 else np.arange(1600).reshape(40, 40) % 7 + 1)
    project.change(datasets={"unseen": {"raw": "raw", "labels": "labels", "axes": "yx"}})
    project.change(training={"iterations": 100, "validate_every": 50, "optimizer": {"lr": 0.02}}).run_stages()
    page = (project.results / "tiny/report.html").read_text()
    assert "Look at the worst cases of unseen below: 2; " in page
    assert re.search(r'<p class="row">(.*?): \d+% of the pixels wrong', page)[1] == "2"


@pytest.mark.slow
def test_runs_are_shown_only_while_there_is_room(project, monkeypatch):
    def shown():
        write_report(project.plan())
        page = (project.results / "tiny/report.html").read_text()
        return page.count("Through training"), len(page)

    project.change(sweep={"grid": {"training.warmup": [0, 1]}}).run_stages()
    both, size = shown()
    monkeypatch.setattr(html, "MOST_BYTES", size // 2)
    assert (both, shown()[0]) == (2, 1)
