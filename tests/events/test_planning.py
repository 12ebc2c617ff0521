import shutil
from pathlib import Path

import detectors
import h5py
import numpy as np
import pytest
from detectors import read_events, truths, write_events

LIST = """
[front]
train_files = ["front/a.h5", "front/b.h5"]
inference_files = ["front/test.h5"]
[cube]  # in another order than the names'
train_files = ["cube/a.h5", "cube/b.h5"]
inference_files = ["cube/test.h5"]
"""


def replace(file, shape, rows=None):
    write_events(Path(file), np.ones(shape, "u1"), truths(shape[0] if rows is None else rows, 7))


def unseen(**settings):
    return lambda events: events.change(datasets={"unseen": settings})


def of(stem):
    return {name: f"{name}/{stem}.h5" for name in detectors.SHAPES}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: replace("front/b.h5", (89, 6, 5)), "cube/b.h5 (cube) has 90 rows, and front/b.h5 (front) has 89."),
        (lambda _: replace("front/b.h5", (90, 6, 5), 89), "front/b.h5: x has 90 events, and y has 89 rows."),
        (lambda _: replace("front/b.h5", (90, 5, 6)), "images in front/b.h5 are 5×6, and those in front/a.h5 are 6×5"),
        (lambda _: replace("front/test.h5", (21, 6, 6)), "datasets.unseen: the images in front/test.h5 are 6×6"),
        (lambda _: replace("cube/b.h5", (0, 5, 6, 5, 2)), "cube/b.h5: it is empty: it has no events."),
        (lambda _: Path("cube/b.h5").write_bytes(b""), "cube/b.h5 is empty."),
        (lambda _: Path("cube/b.h5").write_bytes(Path("cube/a.h5").read_bytes()[:2000]), "cube/b.h5"),
        (lambda _: Path("cube/b.h5").unlink(), "cube has 1 files, and front has 2."),
        (lambda e: detectors.rewrite(e.folder, "b", energy=None), 'cube/b.h5: y has no column "energy".'),
        (lambda e: e.change(task={"weight": "shar"}), "It has: event_id, type, energy, dir_x, dir_y, share."),
        (lambda e: e.change(task={"table": "truth"}), 'no array "truth". It holds: x (37×5×6×5×2), y (37).'),
        (lambda e: e.change(task={"inputs": {"front": "image"}}), 'front/a.h5: it has no array "image"'),
        (
            lambda e: e.change(task={"inputs": {"frnt": "x"}}),
            'no files for "frnt" of task.inputs. Did you mean "front"',
        ),
        (lambda e: e.change(task={"inputs": {"front": {"bins": {"z": [0, 1]}}}}), "If it holds images, remove `bins`"),
        (unseen(files=of("b"), region={"rows": [80, "end"]}), "rows 80 to 90 of cube/b.h5 are also in known"),
        (unseen(files="front/test.h5", split="predict"), "its inputs are x, and those of known are cube, front"),
        (
            lambda e: e.change(datasets={"known": {"files": {"cube": "front/?.h5"}}}),
            "cube and front are the same images",
        ),
        (unseen(region={"rows": [5, 22]}), "rows 5 to 22 are no part of cube/test.h5, which has 21"),
        (lambda _: [shutil.copy(of("a")[n], f) for n, f in of("test").items()], "which is a copy of it"),
    ],
)
def test_bad_files_are_refused_at_once(events, spoil, message):
    spoil(events)
    assert message in events.refusal()


def test_other_columns_may_differ_between_files(events):
    detectors.rewrite(events.folder, "b", share=None, event_id=None, remark=np.full(90, b"text"))
    write_events(Path("front/a.h5"), read_events("front/a.h5")[0], {})
    assert events.run_stages(until="tabulate")["tabulate"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_orcanets_list_gives_the_same_run(events, encoding):
    runs = list(events.plan().runs)
    Path("list.toml").write_text(LIST, encoding, newline="\r\n")
    assert (
        list(events.change(datasets={name: {"files": "list.toml"} for name in ("known", "unseen")}).plan().runs) == runs
    )
    assert "[front] lists no validation_files" in events.change(datasets={"unseen": {"split": "validation"}}).refusal()


def test_a_list_in_another_encoding_is_refused_with_the_way_out(events):
    Path("list.toml").write_text(LIST, "utf-16")
    assert "save it as UTF-8" in events.change(datasets={"known": {"files": "list.toml"}}).refusal()


def test_a_lists_validation_files_are_used(events):
    detectors.add_events(events.folder, "held", 5, seed=4)
    Path("list.toml").write_text(
        LIST.replace('inference_files = ["front/test', 'validation_files = ["front/held').replace(
            'inference_files = ["cube/test', 'validation_files = ["cube/held'
        )
    )
    (run,) = events.change(datasets={"known": {"files": "list.toml"}}).plan().runs.values()
    assert {name: dataset.rows for name, dataset in run.datasets.items()} == {
        "known": 127,
        "known_validation": 5,
        "unseen": 21,
    }


def test_the_sources_of_a_virtual_dataset_are_part_of_it(events):
    Path("front/a.h5").rename("front/source.hdf")
    layout = h5py.VirtualLayout((37, 6, 5), "u1")
    layout[...] = h5py.VirtualSource("source.hdf", "x", (37, 6, 5))
    with h5py.File("front/a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    before = events.plan().runs.keys()
    replace("front/source.hdf", (37, 6, 5))
    assert events.plan().runs.keys() != before
    Path("front/source.hdf").unlink()
    assert "front/source.hdf, which holds a part of it, does not exist" in events.refusal()


def test_regions_may_share_a_file(events):
    known, unseen = {"files": of("b"), "region": {"share": [0, 0.5]}}, {"files": of("b"), "region": {"rows": [45, 60]}}
    (run,) = events.change(datasets={"known": known, "unseen": unseen}).plan().runs.values()
    rows = {name: [(item.start, item.stop) for item in dataset.items] for name, dataset in run.datasets.items()}
    assert rows == {"known": [(0, 36)], "unseen": [(45, 60)], "known_validation": [(36, 45)]}
    assert {name: reading.shape for name, reading in run.readings.items()} == {"cube": (2, 5, 6, 5), "front": (1, 6, 5)}


def test_epochs_stand_for_iterations_and_raising_them_continues_the_run(events):
    assert "training.epochs: these are 26 iterations. Remove either" in events.change(training={"epochs": 2}).refusal()
    (run,) = events.change(training={"iterations": None}).plan().runs.values()
    (longer,) = events.change(training={"epochs": 4}).plan().runs.values()
    # There are 102 training events, and 8 in a batch.
    assert (run.until, longer.until, longer.name) == (26, 51, run.name)
    swept = events.change(sweep={"grid": {"training.batch_size": [4, 16]}}).plan()
    assert [run.until for run in swept.runs.values()] == [102, 26]
    on_gpu = events.change(sweep=None, training={"preset": "gpu", "batch_size": None}).plan()
    assert [run.until for run in on_gpu.runs.values()] == [7]
