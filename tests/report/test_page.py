import csv
import json
import re
import shutil

from voxmill.report.page import write_report


def leaderboard(project):
    return list(csv.DictReader((project.results / "tiny/leaderboard.csv").read_text().splitlines()))


def test_validation_data_rank_the_runs_and_test_data_do_not(project):
    project.change(sweep={"grid": {"training.seed": [0, 1]}}).run_stages()
    for run, (validation, test) in zip(project.runs, [(0.9, 0.1), (0.5, 2.0)]):
        (run / "metrics.json").write_text(
            json.dumps({"cells_validation": {"voi": validation}, "unseen": {"voi": test}})
        )
    write_report(project.plan())
    assert [(row["training.seed"], row["unseen/voi"]) for row in leaderboard(project)] == [("1", "2.0"), ("0", "0.1")]


def test_the_report_needs_no_other_file_and_keeps_text_as_text(project):
    name = "=<b>&1.h5"
    shutil.copy("train.h5", name)
    project.change(sweep={"grid": {"datasets.cells.raw": [name]}}).run_stages()
    page = (project.results / "tiny/report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4
    assert all(source.startswith("data:image/png;base64,iVBOR") for source in sources)
    assert "<b>" not in page
    assert "=&lt;b&gt;&amp;1.h5" in page
    assert "is held back as cells_validation" in page
    assert leaderboard(project)[0]["datasets.cells.raw"] == f"'{name}"


def test_scores_of_other_settings_are_not_shown(project):
    project.run_stages()
    write_report(project.change(training={"iterations": 8}).plan())
    assert [(row["state"], row.get("unseen/voi")) for row in leaderboard(project)] == [("unfinished", None)]
