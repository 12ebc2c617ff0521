"""The curves in MLflow: their times, their thinning, and what it costs to follow a long one."""

import io
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import runs_by_name, synced

from voxmill.cli import main
from voxmill.pipeline import history
from voxmill.pipeline.folders import RunFolder
from voxmill.tracking import metrics

pytestmark = pytest.mark.filterwarnings("ignore")  # MLflow's own


@given(losses=st.lists(st.none() | st.floats(0, 9), max_size=12), cut=st.integers(0, 30), block=st.integers(1, 40))
def test_reading_from_the_end_gives_the_whole_rows(tmp_path_factory, losses, cut, block):
    text = "iteration,loss\n" + "".join(f"{n},{'' if loss is None else loss}\n" for n, loss in enumerate(losses, 1))
    folder = RunFolder(tmp_path_factory.getbasetemp())
    folder.history_file.write_text(text[: max(len(text) - cut, 0)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "BYTES_AT_ONCE", block)
        rows = list(history.rows_from_the_end(folder.history_file))
    assert rows[::-1] == [row.dropna().to_dict() for _, row in folder.history().iterrows()]


def test_a_run_that_is_synced_late_has_the_times_of_its_training(project):
    times = [time.time()]
    for iterations in (6, 8):
        project.change(training={"iterations": iterations}).train()
        times.append(time.time())
    began, paused, ended = (1000 * moment for moment in times)
    project.run_stages()
    client = synced(project)
    (run,) = runs_by_name(client).values()
    points = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.step)
    stamps = [point.timestamp for point in points]
    in_order = [began, run.info.start_time, *stamps[:6], paused, *stamps[6:], run.info.end_time, ended]
    assert in_order == sorted(in_order)
    assert len(set(stamps)) > 2
    (score,) = client.get_metric_history(run.info.run_id, "unseen/voi")
    assert score.timestamp == run.info.end_time


def append_rows(project, iterations):
    file = project.run / "history.csv"
    columns = file.read_text().partition("\n")[0].split(",")
    with file.open("a") as opened:
        for iteration in iterations:
            row = {"iteration": iteration, "loss": 0.5, "step_time": 2, "unix_time": time.time()}
            if iteration == 777:
                row["validation_loss"] = 0.25
            opened.write(",".join(str(row.get(column, "")) for column in columns) + "\n")


def count_bytes_read(monkeypatch, name):
    """Every way to read a path, also `read_text`, goes through `Path.open`."""
    counts = []
    usual_open = Path.open

    class CountedFile(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

        def readall(self):
            content = super().readall()
            counts.append(len(content))
            return content

    def counted_open(path, mode="r", *arguments, **options):
        if path.name != name or "r" not in mode:
            return usual_open(path, mode, *arguments, **options)
        file = io.BufferedReader(CountedFile(path))
        return file if "b" in mode else io.TextIOWrapper(file)

    monkeypatch.setattr(Path, "open", counted_open)
    return counts


def test_a_long_history_is_thinned_and_then_costs_only_what_is_new(project, monkeypatch, capsys):
    monkeypatch.setattr(metrics, "ITERATIONS_SENT_WHOLE", 50)
    project.train()
    append_rows(project, range(7, 50_004))
    whole = (project.run / "history.csv").read_bytes()
    client = synced(project)
    (run,) = runs_by_name(client).values()
    assert (project.run / "history.csv").read_bytes() == whole

    append_rows(project, range(50_004, 50_014))
    counts = count_bytes_read(monkeypatch, "history.csv")
    synced(project)
    assert 0 < sum(counts) < len(whole) / 20
    counts.clear()
    main(["status", str(project.change(training={"iterations": 50_043}).config)])
    assert 0 < sum(counts) < len(whole) / 20
    assert "50013 of 50043  0.5000              0:01:00" in capsys.readouterr().out

    steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss"))
    thinned = [*range(1, 51), *range(60, 501, 10), *range(600, 5001, 100), *range(6000, 50_001, 1000)]
    assert steps == sorted([*thinned, 777, 50_003, 50_013])
