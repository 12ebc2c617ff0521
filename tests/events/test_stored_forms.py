"""Arrays of events that are not what their shape suggests."""

import h5py
import numpy as np
import pytest
import torch
from detectors import SIZES, read_events, table, write_events

from voxmill.events.hdf5 import are_padded_lists


def padded(rows, fill=0.0):
    rng = np.random.default_rng(rows)
    hits = rng.normal(50, 10, (rows, 12, 5)).astype(np.float32)
    return np.where((np.arange(12) < rng.integers(1, 13, (rows, 1)))[..., None], hits, np.float32(fill))


@pytest.mark.parametrize("fill", [0, -999])
def test_padded_lists_are_told_from_images(fill):
    assert are_padded_lists(padded(40, fill))
    assert are_padded_lists(padded(40, fill).swapaxes(1, 2)[..., None])
    for rate in (0.01, 0.3, 30):
        assert not are_padded_lists(np.random.default_rng(0).poisson(rate, (40, 12, 5)))


def test_padded_lists_are_not_zero_centred(events):
    for stem, rows in SIZES.items():
        file = events.folder / f"front/{stem}.h5"
        write_events(file, padded(rows), read_events(file)[1])
    assert "front holds padded lists of hits, so it is not zero-centred." in " ".join(events.plan().notes)
    events.train()
    assert list(torch.load(events.run / "model.pt", weights_only=True)["means"]) == ["cube"]


def test_orcasongs_binned_images_have_indices_too(events):
    before = next(iter(events.plan().runs.values())).readings
    for file in events.folder.glob("*/*.h5"):
        with h5py.File(file, "a") as opened:
            rows = len(opened["x"])
            opened["x_indices"] = table(index=np.arange(rows), n_items=np.ones(rows, int))
    assert next(iter(events.plan().runs.values())).readings == before
    assert events.run_stages(until="train")["train"] == 1
