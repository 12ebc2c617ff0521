"""Our scores of a result, against py-ctcmetrics' scores of the files that we export."""

import numpy as np
import pytest
import tifffile
from ctc_metrics import evaluate_sequence
from videos import dividing, write_truth

from voxmill.io.export import write_challenge
from voxmill.metrics.scorer import Scorer
from voxmill.metrics.tracks import TRACKS

THEIRS = {"seg": "SEG", "det": "DET", "tra": "TRA", "op_ctb": "OP_CTB", "identity_switches": "IDSW"}


def scores(*videos):
    scorer = Scorer([TRACKS], [""], (1, 1, 1))
    for truth, found, parents, *known in videos:
        scorer.add({"": truth}, {"": found}, known[0] if known else np.ones(truth.shape, bool), parents)
    return scorer.scores()


def with_faults(labels, parents, rng):
    found, parents = np.roll(labels, rng.integers(0, 3), axis=2), dict(parents)
    for spare in range(20, 20 + rng.integers(1, 7)):
        frame, fault = rng.integers(1, len(found) - 1), rng.integers(6)
        one, other = rng.choice(np.unique(found[frame])[1:], 2)
        if fault == 0:
            found[frame][found[frame] == one] = 0
        elif fault == 1:
            found[frame][found[frame] == one] = other
        elif fault == 2:
            found[frame : frame + 2, :3, spare : spare + 3] = spare
        elif fault == 3:
            found[frame, ::2][found[frame, ::2] == one] = spare
        else:
            found[frame:][found[frame:] == one] = spare
            parents = {child: spare if parent == one else parent for child, parent in parents.items()}
            parents |= {spare: int(one)} if fault == 4 else {}
    return found, parents


@pytest.mark.parametrize("seed", range(20))
def test_they_are_those_of_py_ctcmetrics(tmp_path, seed):
    labels, parents = dividing(10)
    found, found_parents = with_faults(labels, parents, np.random.default_rng(seed))
    write_truth(tmp_path / "01_GT", labels, parents)
    write_challenge(tmp_path / "01_RES", found, len(found), found_parents, int(found.max()))
    wanted = ["Valid", "SEG", "DET", "TRA", "MOTA"]
    theirs = evaluate_sequence(str(tmp_path / "01_RES"), str(tmp_path / "01_GT"), wanted, threads=1)
    ours = scores((labels, found, (parents, found_parents)))
    assert theirs["Valid"]
    assert {name: ours[name] for name in THEIRS} == pytest.approx({name: theirs[own] for name, own in THEIRS.items()})


def test_a_perfect_result_with_other_ids():
    labels, parents = dividing()
    large = {2**63 + child: 2**63 + parent for child, parent in parents.items()}
    found = scores((labels, (labels + np.uint64(2**63)) * (labels != 0), (parents, large)))
    assert found == {
        "op_ctb": 1,
        "seg": 1,
        "det": 1,
        "tra": 1,
        "identity_switches": 0,
        "division_f1": 1,
        "tracks": 6,
        "true_tracks": 6,
    }


def test_a_parent_outside_the_split_counts_as_none():
    labels, parents = dividing()
    assert scores((labels[6:], labels[6:], (parents, {})))["tra"] == 1
    missed = scores((labels[5:], labels[5:], (parents, {})))
    assert (missed["tra"] < 1, missed["det"], missed["division_f1"]) == (True, 1, 0)


def test_videos_are_pooled_and_masked_voxels_do_not_count():
    labels, parents = dividing()
    assert scores((labels, labels, ({}, {})), (labels, labels * 0, ({}, {})))["tra"] == pytest.approx(0.5)
    assert scores((labels, labels * (labels != 2), (parents, parents), labels != 2))["op_ctb"] == 1


def test_the_export_bridges_a_gap_with_a_parent(tmp_path):
    frames = np.array([[[7, 0]], [[0, 0]], [[7, 7]], [[8, 9]]], np.uint64)
    write_challenge(tmp_path, frames, 4, {8: 7, 9: 7}, 9)
    assert (tmp_path / "res_track.txt").read_text() == "7 0 0 0\n8 3 3 10\n9 3 3 10\n10 2 2 7\n"
    third = tifffile.imread(tmp_path / "mask002.tif")
    assert (third.dtype, third.tolist()) == (np.uint16, [[10, 10]])
