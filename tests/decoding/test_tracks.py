"""From predictions that are known to be right, or wrong in a known way, to tracks."""

import tracemalloc
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from items import make_task
from references import generators
from scipy.optimize import linear_sum_assignment
from videos import SCALE, VIDEO, discs, dividing, perfect_clips, renaming

from voxmill.decoding import tracking
from voxmill.decoding.tracking import LEAST_OVERLAP, match
from voxmill.io import store
from voxmill.tasks import Prediction
from voxmill.volumes.box import Box
from voxmill.volumes.tiling import Clips
from voxmill.volumes.volume import Volume

DECODER = {"foreground": 0.5, "seediness": 0.5, "recentre": 0, "min_size": 5, "lasting": 2, "distance": 8}


def segmentation(prediction, **decoder):
    ((_, found),) = make_task("embedding", scale=SCALE, decoder=DECODER | decoder).decode(prediction)
    return found


def tracked(labels, truth, length=4, **decoder):
    """The parents by their true ids, if the tracks are the true ones."""
    found = segmentation(perfect_clips(labels, length), **decoder)
    names = renaming(found.volume.read(), truth)
    return {names[child]: names[parent] for child, parent in found.parents.items()}


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_frame_has_one_clip_that_holds_it(frames, length):
    clips, owned = zip(*Clips(length).through(frames))
    assert [frame for own in owned for frame in own] == list(range(frames))
    assert all(set(own) <= set(clip.frames) for clip, own in zip(clips, owned))
    assert all(a.frames.stop > b.frames.start or length == 1 for a, b in pairwise(clips))
    for layer in range(Clips(length).layers):
        seen = [frame for clip in Clips(length).touching(range(frames)) if clip.layer == layer for frame in clip.frames]
        assert [frame for frame in seen if 0 <= frame < frames] == list(range(frames))


@given(generators)
def test_the_matching_is_the_best(rng):
    one, other = rng.integers(0, 5, (2, 25))
    ious = np.array(
        [
            [((one == a) & (other == b)).sum() / max(((one == a) | (other == b)).sum(), 1) for b in range(1, 5)]
            for a in range(1, 5)
        ]
    )
    ious *= ious >= LEAST_OVERLAP
    ours, theirs = match(one, other)
    assert len(set(ours)) == len(set(theirs)) == len(ours)
    assert ious[ours - 1, theirs - 1].sum() == pytest.approx(ious[linear_sum_assignment(-ious)].sum())


@pytest.mark.parametrize("length", [1, 2, 3, 4, 8, 16])
def test_a_division_ends_a_track_and_starts_two(length):
    labels, parents = dividing()
    assert tracked(labels, labels, length) == parents


@pytest.mark.parametrize("length", [2, 4, 16])
@pytest.mark.parametrize("taken_for_the_parent", [[3], [4], [3, 4]])
def test_daughters_that_the_network_takes_for_their_parent(length, taken_for_the_parent):
    labels, parents = dividing()
    assert tracked(np.where(np.isin(labels, taken_for_the_parent), 1, labels), labels, length) == parents


def test_divisions_need_the_distance_and_can_be_turned_off():
    labels, _ = dividing()
    assert tracked(labels, labels, distance=3) == {}
    assert segmentation(perfect_clips(labels, 4), divisions=False).parents == {}


def test_pieces_that_do_not_last_stay_one_object():
    labels = discs({1: (0, 7, (20, 20), (0, 1))}, 8, radius=6)
    labels[3, 20] = 0
    assert tracked(labels, labels) == {}
    labels[4:6, 20] = 0
    assert tracked(labels, labels, lasting=0) == tracked(labels, labels, lasting=4) == {}
    assert len(segmentation(perfect_clips(labels, 4), lasting=3).parents) == 2


def test_an_id_outlasts_an_occlusion():
    labels = discs({1: (0, 9, (20, 10), (0, 2)), 2: (0, 9, (8, 40), (1, 0))}, 10)
    labels[5][labels[5] == 1] = 0
    assert tracked(labels, labels, distance=0) == {}
    labels[4][labels[4] == 1] = 0
    assert tracked(labels, labels, length=2, gap=2) == {}
    assert segmentation(perfect_clips(labels, 2), gap=1).volume.read().max() == 3


def test_any_part_of_the_tracks_can_be_read(monkeypatch):
    monkeypatch.setattr(tracking, "TILE", (16, 24))
    labels, box = dividing()[0], Box((3, 5, 7), (9, 35, 50))
    renaming(segmentation(perfect_clips(labels, 4)).volume.read(box), labels[box.index])


def test_one_that_turns_up_beside_another_is_no_daughter():
    labels = discs({1: (0, 7, (20, 20), (0, 0.5)), 2: (4, 7, (20, 31), (0, 0))}, 8)
    assert tracked(labels, labels, distance=15) == {}


def test_embeddings_link_what_does_not_overlap():
    labels = discs({1: (0, 4, (12, 5), (0, 11)), 2: (0, 4, (22, 50), (0, -11))}, 5)
    assert tracked(labels, labels, length=2, distance=0) == {}


def test_frames_without_objects():
    labels = discs({1: (5, 6, (20, 20), (0, 1))}, 12)
    assert tracked(labels, labels) == tracked(labels * 0, labels * 0) == {}


@dataclass
class Endless:
    """A short prediction, over and over."""

    values: np.ndarray
    shape: tuple
    dtype = np.dtype(np.float32)

    def __getitem__(self, index):
        return self.values[:, np.arange(index[1].start, index[1].stop) % 4, *index[2:]]


def test_memory_does_not_follow_the_length_of_the_video():
    still = discs({1: (0, 7, (20, 20), (0, 0)), 2: (0, 7, (90, 70), (0, 0))}, 8, (128, 128))
    values = perfect_clips(still, 4).volume.read()[:, 2:6][:, [2, 3, 0, 1]]

    def peak(frames):
        tracemalloc.start()
        found = segmentation(Prediction(Volume.of(Endless(values, (16, frames, 128, 128)), VIDEO), Clips(4)))
        assert all(frame[20, 20] + frame[90, 70] == 3 for frame in store.sections(found.volume))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(8)
    # A frame of ids alone has 128 KiB.
    assert peak(208) - peak(8) < 200 * 4096
