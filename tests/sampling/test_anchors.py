from collections import Counter

import numpy as np
import pytest
from items import make_task, source_of, with_targets

from voxmill.sampling.random_location import Anchors, count_cells
from voxmill.volumes.geometry import Geometry

GEOMETRY = Geometry("yx", (1, 1), (0, 0))
TASK = make_task("one_hot", classes={"common": 1, "rare": 2, "absent": 3})


@pytest.mark.parametrize("augment", [{}, {"rotate": 180, "scale": 1, "elastic": True, "warp_share": 1}])
def test_every_patch_holds_some_of_a_tiny_mask(augment):
    labels, mask = np.ones((300, 500), np.uint64), np.zeros((300, 500), bool)
    mask[[0, 170, 299], [499, 70, 0]] = True
    source = source_of(TASK, with_targets(TASK, labels, mask, GEOMETRY), labels, (16, 24), batch_size=100, **augment)
    batch = source[1].arrays
    assert batch["mask"].any(axis=(1, 2)).all()
    np.testing.assert_array_equal(batch["weight"][:, 0], batch["mask"])
    assert len({mask.argmax() for mask in batch["mask"]}) > 20


def test_draws_follow_density_mask_and_the_favour_for_rare_classes():
    labels = np.zeros((100, 150), np.uint64)
    labels[:, :50], labels[70, 140] = 1, 2
    items = [with_targets(TASK, labels, np.indices(labels.shape)[0] >= first, GEOMETRY) for first in (0, 50)]
    cells, rng = [count_cells(item, item.labels.box, TASK.members) for item in items], np.random.default_rng(0)

    def shares(what, *settings):
        anchors = Anchors(cells, settings[0], TASK.members, settings[1])
        drawn = [anchors.draw(items.__getitem__, rng) for _ in range(2000)]
        assert all(items[number].mask.data[voxel] for number, voxel in drawn)
        return {value: count / len(drawn) for value, count in Counter(what(*pair) for pair in drawn).items()}

    assert shares(lambda number, _: number, [1, 1], 0) == pytest.approx({0: 2 / 3, 1: 1 / 3}, abs=0.03)
    assert shares(lambda number, _: number, [1, 6], 0) == pytest.approx({0: 1 / 4, 1: 3 / 4}, abs=0.03)
    assert shares(lambda _, voxel: labels[voxel], [1, 1], 0.4) == pytest.approx({0: 0.4, 1: 0.4, 2: 0.2}, abs=0.03)
