"""A user's files of events, and a tiny experiment on them."""

import csv

import h5py
import numpy as np
import yaml
from projects import Project

from voxmill.events.dataset import open_rows
from voxmill.pipeline.context import JobContext

SHAPES = {"front": (6, 5), "cube": (5, 6, 5, 2)}
SIZES = {"a": 37, "b": 90, "test": 21}
HEADS = {
    "particle": {"kind": "classes", "column": "type", "classes": {"muon": [13, -13], "electron": 11}},
    "energy": {"kind": "regression", "column": "energy", "log": True, "uncertainty": True},
    "heading": {"kind": "direction", "columns": ["dir_x", "dir_y"]},
}
TINY = {
    "name": "tiny",
    "datasets": {
        "known": {"files": {name: f"{name}/?.h5" for name in SHAPES}},
        "unseen": {"split": "test", "files": {name: f"{name}/test.h5" for name in SHAPES}},
    },
    "task": {"kind": "events", "heads": HEADS},
    "model": {"width": 2, "features": 8},
    "training": {
        "preset": "cpu",
        "iterations": 6,
        "batch_size": 8,
        "validate_every": 2,
        "checkpoint_every": 4,
        "threads": 1,
    },
}


def table(**columns):
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def truths(rows, seed):
    rng = np.random.default_rng(seed)
    return {
        "event_id": 2**60 + 1000 * seed + np.arange(rows),
        "type": rng.choice([13, -13, 11], rows),
        "energy": 10 ** rng.uniform(0, 2, rows),
        "dir_x": rng.normal(size=rows),
        "dir_y": rng.normal(size=rows),
        "share": rng.random(rows),
    }


def write_events(path, images, columns):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        chunks = {"chunks": (min(8, len(images)), *images.shape[1:]), "compression": 1} if len(images) else {}
        file.create_dataset("x", data=images, **chunks)
        if columns:
            file["y"] = table(**columns)


def read_events(path):
    with h5py.File(path) as file:
        return file["x"][...], {name: file["y"][name] for name in file["y"].dtype.names}


def add_events(folder, stem, rows, seed):
    for name, shape in SHAPES.items():
        images = np.random.default_rng(seed).poisson(seed + 1, (rows, *shape))
        write_events(folder / name / f"{stem}.h5", images.astype("f4" if name == "cube" else "u1"), truths(rows, seed))


def rewrite(folder, stem, **columns):
    """In the files of all inputs. A column that is None is taken out."""
    for file in folder.glob(f"*/{stem}.h5"):
        images, own = read_events(file)
        write_events(file, images, {name: values for name, values in (own | columns).items() if values is not None})


def create(folder):
    folder.mkdir(exist_ok=True)
    for seed, (stem, rows) in enumerate(SIZES.items()):
        add_events(folder, stem, rows, seed)
    project = Project(folder)
    project.config.write_text(yaml.safe_dump(TINY, sort_keys=False))
    return project


HIT_COLUMNS = ("pos_x", "pos_y", "pos_z", "time", "dir_x", "dir_y", "dir_z", "tot", "origin")


def draw_hits(rows, seed):
    """Each event's hits, far from the origin of space and time. The second event has none."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, rows) * (np.arange(rows) != 1)
    origin = [500, -3e6, 100, 7e7, 0, 0, 0, 25, 0]
    return [rng.normal(origin, [20, 30, 50, 300, 1, 1, 1, 5, 1], (length, 9)) for length in lengths]


def write_hits(path, hits, columns, slots=None):
    """As OrcaSong does: in one list, or padded to that many slots."""
    lengths = np.array(list(map(len, hits)))
    with h5py.File(path, "w") as file:
        if slots:
            padded = np.full((len(hits), slots, 10), [*[np.nan] * 9, 0])
            padded[np.arange(slots) < lengths[:, None]] = np.c_[np.concatenate(hits), np.ones(lengths.sum())]
            file["x"] = padded
        else:
            file.create_dataset("x", data=np.concatenate(hits), chunks=(min(64, lengths.sum()), 9))
            file["x_indices"] = table(index=lengths.cumsum() - lengths, n_items=lengths)
        names = [*HIT_COLUMNS, "is_valid"][: file["x"].shape[-1]]
        file["x"].attrs.update({f"hit_info_{number}": name for number, name in enumerate(names)})
        if columns:
            file["y"] = table(**columns)


def with_hits(project, slots=None):
    """Give the project files of hits for the same events, and make those its one input."""
    (project.folder / "hits").mkdir(exist_ok=True)
    for seed, (stem, rows) in enumerate(SIZES.items()):
        write_hits(project.folder / f"hits/{stem}.h5", draw_hits(rows, seed), truths(rows, seed), slots)
    datasets = {"known": {"files": "hits/?.h5"}, "unseen": {"split": "test", "files": "hits/test.h5"}}
    return project.change(datasets=None).change(datasets=datasets)


def read_table(path):
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def training_batches(project, positions=range(8)):
    plan = project.plan()
    return open_rows(JobContext.of(plan, next(job for job in plan.jobs if job.startswith("train")), 1), positions)
