import json
import runpy

import jsonschema
import pytest
from projects import with_what_it_builds_on

from voxmill.config.validation import as_data
from voxmill.modalities import config_schema, parse_experiment
from voxmill.pipeline.hashing import digest
from voxmill.planner import read_settings
from voxmill.project import ROOT, SCHEMA
from voxmill.settings import flatten
from voxmill.tasks import kinds

MINIMAL = {
    "name": "minimal",
    "datasets": {"cells": {"phantom": {"shape": [40, 50]}}},
    "task": {"kind": "affinities", "lsds": {"sigma": 4}},
}
# Keys leave defaults out, so a changed default would pass off old results as new ones.
# Raise the version of each stage that it affects along with its entry here. A new setting needs no new version.
KEYED_DEFAULTS = {
    "task.offsets": None,
    "task.lsds.weight": 1,
    "task.lsds.per_section": False,
    "task.shrink": 0,
    "task.background_is_object": False,
    "task.balance": "dataset",
    "model.kind": "unet",
    "model.width": None,
    "model.depth": None,
    "model.pooling": None,
    "model.stride": None,
    "model.per_section": None,
    "model.auto_context": False,
    "model.outputs": [],
    "model.output": None,
    "model.activated": False,
    "model.output_voxel_size": None,
    "model.step": None,
    "model.context": None,
    "loss.kind": None,
    "training.preset": None,
    "training.batch_size": None,
    "training.budget_mib": 80,
    "training.patch": None,
    "training.seed": 0,
    "training.optimizer.lr": None,
    "training.optimizer.kind": "SOAP",
    "training.optimizer.weight_decay": None,
    "training.schedule.kind": "constant",
    "training.schedule.factor": 0.1,
    "training.schedule.every": None,
    "training.schedule.at": None,
    "training.precision": "fp32",
    "training.accumulate": 1,
    "training.clip": None,
    "training.normalise": None,
    "training.zero_centre": False,
    "training.init_from": None,
    "training.freeze": None,
    "training.patience": None,
    "training.warmup": 50,
    "training.augment.mirror": None,
    "training.augment.swap": None,
    "training.augment.intensity_scale": None,
    "training.augment.intensity_shift": None,
    "training.augment.intensity_per_section": False,
    "training.augment.rotate": 0,
    "training.augment.scale": None,
    "training.augment.elastic": None,
    "training.augment.warp_share": 0.5,
    "training.augment.gamma": None,
    "training.augment.noise": None,
    "training.augment.blur": None,
    "training.augment.colour": None,
    "training.augment.intensity_share": None,
    "training.augment.hot_pixels": None,
    "training.augment.missing_sections": 0,
    "training.augment.faint_sections": 0,
    "training.augment.misaligned_sections": 0,
    "training.augment.misalignment": None,
    "training.augment.frame_stride": [1],
    "training.favour_rare": None,
    "training.validate_every": 100,
}
OF_DISTANCES = {"classes": None, "scale": None, "inner": False, "mask_distances": False, "balance": "none"}
TASK_DEFAULTS = {
    "distance": OF_DISTANCES,
    "embedding": {
        "scale": None,
        "time_scale": 8,
        "free_stds": [],
        "classes": None,
        "factors": {"lovasz": 1, "smoothness": 10, "seediness": 1, "embedding": 1, "foreground": 1, "classes": 1},
        "ignored_as_background": False,
        "learn_from_empty": False,
    },
    "hot_distance": OF_DISTANCES | {"inside_weight": None},
    "one_hot": {"classes": None, "background": None, "balance": "none", "dice_weight": None},
    "zeros": {"channels": 1},
}
EVENT_DEFAULTS = {
    "task.table": "y",
    "task.heads.a.factor": 1,
    "task.heads.a.log": False,
    "task.heads.a.uncertainty": False,
    "model.kind": "auto",
    "model.neighbours": 8,
    "model.width": 16,
    "model.features": 128,
    "model.dropout": 0,
    "training.batch_size": 64,
    "training.optimizer.lr": 0.003,
    "training.zero_centre": True,
    "training.shuffle": True,
    "training.shuffle_mib": 1024,
}


@pytest.mark.parametrize("kind", sorted({*kinds()} - {"affinities", "events"}))
def test_no_default_of_a_task_changes_unnoticed(kind):
    task = parse_experiment(MINIMAL | {"task": {"kind": kind}}).task
    assert task.model_dump(exclude={"kind", *task.unkeyed()}) == TASK_DEFAULTS[kind]


def test_no_default_for_events_changes_unnoticed():
    heads = {"a": {"kind": "regression", "column": "energy"}}
    settings = parse_experiment(
        MINIMAL | {"datasets": {"a": {"files": "a.h5"}}, "task": {"kind": "events", "heads": heads}}
    )
    assert flatten(settings.model_dump(exclude={"datasets", "sweep"})).items() >= EVENT_DEFAULTS.items()


def test_no_default_changes_unnoticed():
    settings = parse_experiment(MINIMAL)
    left_out = tuple(f"{name}." for name in [*settings.unkeyed(), *flatten(MINIMAL)])
    keyed = {name: value for name, value in flatten(as_data(settings)).items() if not f"{name}.".startswith(left_out)}
    assert keyed == KEYED_DEFAULTS


def test_keys_stay_as_they_are(project):
    """Else an upgrade retrains what users have."""
    plan = project.change(datasets=None, task=None).change(**MINIMAL).plan()
    jobs = sorted(job for job in plan.jobs if not job.startswith("report"))
    assert (list(plan.runs), digest(jobs)) == (["run_661fe5e8"], "c4a5988685b6c5ec")


def test_the_manual_is_current_and_names_every_setting():
    manual = (ROOT / "docs/reference/settings.md").read_text("utf-8")
    assert manual == runpy.run_path(ROOT / "docs/make_settings.py")["reference"](), "run `make docs`"
    for kind in {*kinds()} - {"events"}:
        for section, own in as_data(parse_experiment(MINIMAL | {"task": {"kind": kind}})).items():
            if f"\n## {section}\n" in manual and own is None:
                continue
            names = flatten(own) if isinstance(own, dict) else [section]
            assert not [name for name in names if f"`{name.removeprefix('cells.')}`" not in manual]


def test_the_published_json_schema_is_current():
    assert (ROOT / SCHEMA).read_text("utf-8") == config_schema(), "run `make docs`"


def test_the_json_schema_takes_what_voxmill_takes():
    validator = jsonschema.Draft202012Validator(json.loads(config_schema()))
    for file in ROOT.glob("config/**/*.yaml"):
        validator.validate(as_data(read_settings(with_what_it_builds_on(file))))
    short = {
        "loss": "a.py:b",
        "training": {"patch": "auto", "freeze": "down", "tensorboard": True, "schedule": "cosine"},
    }
    short |= {"datasets": {"a": {"raw": "a.tif", "labels": {"path": "b.tif", "ignore": 255}}}, "sweep": None}
    parse_experiment(MINIMAL | short)
    validator.validate(MINIMAL | short)
    for wrong in ({"modle": {}}, {"task": {"kind": "affinities", "ofsets": []}}, {"training": {"batch_size": 0}}):
        assert not validator.is_valid(MINIMAL | wrong)


def test_an_accent_is_the_same_name_however_it_was_typed():
    assert parse_experiment(MINIMAL | {"name": "Zoe\N{COMBINING DIAERESIS}"}).name == "Zoë"
