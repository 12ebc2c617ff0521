"""Blocks and jobs change nothing, or in decoding next to nothing."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from items import make_task
from projects import Project, rules_run
from scipy import ndimage

from voxmill.files import read_json, write_json
from voxmill.images.joining import Decodable, segment_images
from voxmill.images.phantom import tissue
from voxmill.images.results import Draft
from voxmill.io import store
from voxmill.metrics.instances import dense_scores
from voxmill.pipeline.blockwise import Phases
from voxmill.targets import affinities
from voxmill.tasks import Prediction
from voxmill.volumes import tiling
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.ids import Overlaps

OFFSETS = [[-1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 3, 0], [0, 0, 3]]
GEOMETRY = Geometry("zyx", (1, 1, 1), (0, 0, 0))
TWO_CLASSES = {"low": list(range(1, 4)), "high": list(range(5, 8))}


def smooth(channels, shape=(13, 30, 41)):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(channels, *shape)), (0, 1.5, 1.5, 1.5))
    return (0.2 * noise / noise.std() - 0.15).astype(np.float32)


def whole_and_joined(folder, task, prediction, block):
    image = store.create_image(folder / "prediction", prediction.shape, np.float32, GEOMETRY)
    image.write(image.box, prediction)
    draft = Draft(Phases(folder / "steps"), Path("segmentation"), image.shape, GEOMETRY)
    segment_images(draft.phases, task, [Decodable(lambda: Prediction(image), draft)], block)
    return next(task.decode(Prediction(image)))[1].volume.read(), store.open_image(draft.path).read()


def assert_same_objects(one, other):
    overlaps = Overlaps.of(one, other)
    assert len(overlaps.voxels) == len(set(overlaps.truth)) == len(set(overlaps.found))
    np.testing.assert_array_equal(overlaps.truth == 0, overlaps.found == 0)


@pytest.mark.parametrize(
    ("kind", "decoder"),
    [
        ("distance", {"kind": "threshold"}),
        ("distance", {"kind": "threshold", "min_size": 30}),
        ("distance", {"kind": "components", "min_size": 20, "by_class": {"high": {"min_size": 60}}}),
        ("distance", {"kind": "watershed", "prominence": 0.1, "min_size": 10}),
        ("one_hot", {"kind": "argmax", "min_size": 50}),
    ],
)
def test_regions_and_their_objects_do_not_depend_on_the_blocks(tmp_path, kind, decoder):
    task = make_task(kind, classes=TWO_CLASSES, decoder=decoder)
    whole, joined = whole_and_joined(tmp_path, task, smooth(2 + (kind == "one_hot")), (6, 11, 10))
    assert whole.dtype == joined.dtype
    for ours, theirs in zip(task.layers(whole).values(), task.layers(joined).values(), strict=True):
        assert ours.any()
        assert_same_objects(ours, theirs)


@pytest.mark.parametrize("kind", ["mutex", "agglomeration"])
def test_cells_keep_one_id_across_blocks(tmp_path, kind):
    labels = tissue((30, 44, 50), 0)[1]
    labels = labels[tuple(ndimage.distance_transform_edt(labels == 0, return_indices=True)[1])]
    noisy = (0.1 + 0.8 * affinities(labels, OFFSETS) + 0.3 * smooth(5, labels.shape)).clip(0, 1)
    task = make_task("affinities", offsets=OFFSETS, decoder={"kind": kind})
    whole, joined = whole_and_joined(tmp_path, task, noisy, (15, 16, 25))
    assert np.unique(joined).tolist() == list(range(1, len(np.unique(whole)) + 1))
    assert dense_scores(Overlaps.of(whole, joined))[2] < 0.02
    assert dense_scores(Overlaps.of(labels, joined))[2] < 0.2


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink():
        monkeypatch.setitem(tiling.CHUNK, "yx", (32, 32))
        monkeypatch.setitem(tiling.BLOCK, "yx", (64, 64))
        monkeypatch.setattr(tiling, "SCORED_WHOLE", 0)

    return shrink


def wide(folder, task):
    """Its test data are a TIFF in tiles."""
    project = Project.create(folder)
    raw, labels = tissue((100, 150), 3)
    tifffile.imwrite(folder / "wide.tif", raw, tile=(32, 32), compression="zlib")
    tifffile.imwrite(folder / "wide-labels.tif", (labels % 8).astype(np.uint8), tile=(32, 32))
    datasets = {"unseen": {"raw": "wide.tif", "labels": "wide-labels.tif"}}
    return project.change(task=None).change(task=task, datasets=datasets, training={"iterations": 19})


def stored(project):
    files = (file for file in project.results.rglob("zarr.json") if "snapshots.zarr" not in file.parts)
    arrays = (file.parent for file in files if read_json(file)["node_type"] == "array")
    return {path.relative_to(project.results): zarr.open_array(path)[...] for path in arrays}


@pytest.mark.slow
def test_many_jobs_on_blocks_give_what_one_block_gives(tmp_path, small_blocks):
    task = {"kind": "distance", "classes": TWO_CLASSES, "decoder": {"kind": "components", "min_size": 3}}
    one = wide(tmp_path / "one", task)
    one.run_stages(until="train")
    one.change(prediction={"rounded": False})
    many = one.copy(tmp_path / "many").change(jobs={"minutes": 0}, prediction={"segment_block": [50, 40]})
    one.run_stages()
    small_blocks()
    for folder in ("data", "targets"):
        shutil.rmtree(many.results / folder)
    ran = many.run_stages()
    assert min(ran[stage] for stage in ("prepare", "predict", "segment", "score")) > 6

    ours, theirs = stored(many), stored(one)
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        if "segmentation" in name.parts:
            list(map(assert_same_objects, values, theirs[name]))
        else:
            np.testing.assert_allclose(values, theirs[name], atol=1e-5, err_msg=str(name))
    scores, expected = (read_json(project.run / "metrics.json")["unseen"] for project in (many, one))
    for name in (name for name in expected if name.startswith("surface_distance") and expected[name]):
        # In blocks, the few that are longer than 32 voxels count as that.
        assert 0.95 * min(expected[name], 32 * 4) <= scores.pop(name) <= expected[name] + 1e-9
    assert scores == pytest.approx({name: expected[name] for name in scores})
    tables = ((p.run / "predictions/unseen.objects.csv").read_text().splitlines() for p in (many, one))
    assert len({tuple(sorted(line.split(",", 2)[2] for line in lines)) for lines in tables}) == 1
    assert (
        len([file for file in (many.run / "predictions/unseen.zarr/prediction/0/c").rglob("*") if file.is_file()]) == 6
    )
    assert not [*many.results.rglob(".unfinished*")]
    assert not many.run_stages()


@pytest.mark.parametrize("minutes", [0, 5])
@pytest.mark.parametrize("stage", ["prepare", "predict", "segment"])
def test_an_interrupted_stage_redoes_only_what_is_missing(tmp_path, small_blocks, monkeypatch, stage, minutes):
    small_blocks()
    project = wide(tmp_path, {"kind": "affinities", "decoder": "agglomeration"}).change(jobs={"minutes": minutes})
    project.change(prediction={"segment_block": [64, 64]}, training={"iterations": 2})
    written, write, fatal = Counter(), Draft.write, [Box((0, 128), (64, 150))]

    def failing_once(draft, box, *rest):
        is_of_stage = draft.phases.folder.name.startswith(f".unfinished-{stage.replace('prepare', 'raw')}")
        if is_of_stage and box in fatal:
            fatal.clear()
            raise KeyboardInterrupt
        written[draft.path, box] += 1
        write(draft, box, *rest)

    monkeypatch.setattr(Draft, "write", failing_once)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        project.run_stages(until=stage)
    project.run_stages(until=stage)
    assert not fatal
    assert set(written.values()) == {1}


@pytest.mark.slow
def test_parallel_jobs_give_exactly_what_one_job_gives(tmp_path):
    one = wide(tmp_path / "one", {"kind": "affinities", "decoder": "agglomeration"})
    phantom = {"split": "test", "phantom": {"shape": [24, 4200]}, "voxel_size": [4, 4]}
    one.change(datasets={"unseen": None}).change(datasets={"unseen": phantom}, prediction={"segment_block": [24, 1500]})
    many = one.copy(tmp_path / "many").change(jobs={"minutes": 0})
    one.run_stages()
    assert rules_run(many.snakemake())["add_scale"] == 4
    np.testing.assert_equal(stored(many), stored(one))
    assert (many.run / "metrics.json").read_text() == (one.run / "metrics.json").read_text()


def test_jobs_that_were_to_join_blocks_leave_at_once_if_the_tuned_decoder_joins_none(tmp_path, monkeypatch):
    project = wide(tmp_path, {"kind": "distance", "classes": TWO_CLASSES, "decoder": {"min_size": [10**6, 0]}})
    project.change(jobs={"minutes": 0}, prediction={"segment_block": [90, 80]}).run_stages(until="tune")
    write_json(file := project.run / "decoder.json", read_json(file) | {"chosen": {"threshold": 0, "min_size": 0}})
    delivered, deliver = [], Phases.release
    monkeypatch.setattr(Phases, "release", lambda steps: [delivered.append(steps), deliver(steps)])
    assert project.run_stages(until="segment")["segment"] > 2
    assert sum("-segment-" in phases.folder.name for phases in delivered) == 2
