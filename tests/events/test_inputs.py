import h5py
import numpy as np
import pytest
from detectors import table, write_events
from hypothesis import given
from hypothesis import strategies as st
from references import generators

from voxmill.errors import UserError
from voxmill.events.hdf5 import Images, Table
from voxmill.events.reader import EventFile, EventItem, Reader
from voxmill.events.readings import ImageReading
from voxmill.sampling.event_batches import LANES, Order

EDGES = {"z": (-1.0, 0.0, 0.5, 3.0), "time": (0.0, 1.0, 2.0)}


def in_memory():
    return h5py.File("memory", "w", driver="core", backing_store=False)


def write_hits(file, hits, layout):
    """Each event's hits have the columns z, time and charge."""
    names, counts = ["z", "time", "charge"], np.array([len(own) for own in hits])
    if layout == "padded":
        stored, names = np.zeros((len(hits), counts.max() + 1, 4)), [*names, "is_valid"]
        for row, own in zip(stored, hits):
            row[: len(own), :3], row[: len(own), 3] = own, 1
    else:
        stored, file["x_indices"] = np.concatenate(hits), table(index=counts.cumsum() - counts, n_items=counts)
    file["x"] = table(**dict(zip(names, stored.T))) if layout == "fields" else stored
    if layout != "fields":
        file["x"].attrs.update({f"hit_info_{number}": name for number, name in enumerate(names)})


@given(generators, st.sampled_from(["listed", "fields", "padded"]), st.sampled_from([None, "charge"]))
def test_hits_are_binned_as_numpy_bins_each_event(rng, layout, weight):
    # Halves fall on the edges, the outer ones too.
    hits = [rng.integers(-3, 8, (count, 3)) / 2 for count in rng.integers(0, 20, 7)]
    expected = [np.histogramdd(h[:, :2], list(EDGES.values()), weights=h[:, 2] if weight else None)[0] for h in hits]
    with in_memory() as file:
        write_hits(file, hits, layout)
        stored = ImageReading("x", (3, 2), "none", tuple(EDGES.items()), weight).open(file)
        np.testing.assert_array_equal(np.concatenate([stored.read(range(3)), stored.read(range(3, 7))]), expected)
        np.testing.assert_array_equal(stored.read(np.array([1, 4, 5])), np.array(expected)[[1, 4, 5]])


@pytest.mark.parametrize(("index", "start"), [([0, 2], 0), ([0, 0], 0), ([0, 0], 1)])
def test_indices_that_point_past_the_hits_or_start_again_are_refused(index, start):
    with in_memory() as file:
        file["x"], file["x_indices"] = table(z=[0.0, 1], time=[0.0, 1]), table(index=index, n_items=[1, 1])
        with pytest.raises(UserError, match="row 1 of x_indices points outside the 2 hits"):
            ImageReading("x", (3, 2), "none", tuple(EDGES.items())).open(file).read(range(start, 2))


def test_tables_read_alike_however_they_are_stored():
    columns = {"id": np.array([5, 2**62 + 1, 7], ">i8"), "name": np.array([b"mu", b"e", "é".encode()])}
    with in_memory() as file:
        file["fields"], file["upright"] = table(**columns), table(**columns)[:, None]
        file.create_group("group").update(columns)
        for stored in file.values():
            found = Table(stored).read(["name", "id"], 1, 3)
            assert {name: own.tolist() for name, own in found.items()} == {"name": ["e", "é"], "id": [2**62 + 1, 7]}


@pytest.fixture
def numbered(tmp_path):
    """Images that hold their own number, in two files of which the first three rows are left out."""
    items, first = [], 0
    for rows in (403, 1203):
        images = np.arange(first - 3, (first := first + rows - 3), dtype="f4")[:, None, None] + np.array([[0, 0.5]] * 3)
        write_events(path := tmp_path / f"{rows}.h5", images, {})
        items.append(EventItem({"x": EventFile(path, "")}, 3, rows, 8, 48))
    return lambda cache_bytes: Reader(items, {"x": ImageReading("x", (3, 2), "last")}, 8 * 48, cache_bytes)


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_events_are_numbered_through_the_files(numbered, cache_bytes):
    reader, numbers = numbered(cache_bytes), np.array([1599, 0, 400, 399, 0])
    assert reader.take(numbers)["x"].tolist() == [[[n] * 3, [n + 0.5] * 3] for n in numbers]
    assert [own.tolist() for own in reader.locate(numbers)] == [[1, 0, 1, 0, 0], [1202, 3, 3, 402, 3]]


@pytest.mark.parametrize("workers", [1, 4, LANES])
def test_a_shuffled_epoch_decompresses_each_chunk_about_once(numbered, monkeypatch, workers):
    reads, read, pooled = [], Images.read, 640
    monkeypatch.setattr(Images, "read", lambda self, *rows: reads.append(rows) or read(self, *rows))
    readers = [numbered(2 * pooled * 48 // workers) for _ in range(workers)]
    order = Order(readers[0].lengths, 4, 0, pooled)
    for iteration in range(400):
        readers[iteration % workers].take(order(iteration + 1, range(4)))
    assert 200 <= len(reads) <= 1.15 * len(readers[0].lengths)
