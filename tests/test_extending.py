"""The manual's stage, network and reader, each added to a copy of the source as a new file and a line of a table."""

import re
import shutil
import sys

import numpy as np
import pytest
from projects import Project, call, rules_run

from voxmill.files import read_json
from voxmill.images.phantom import tissue
from voxmill.io.store import open_image
from voxmill.project import ROOT


def add_to(package, new_file, code, table_file, table_start, addition):
    (package / new_file).write_text(code)
    import_line, _, table_line = addition.rpartition("...\n")
    before, start, after = (package / table_file).read_text().partition(table_start)
    assert start
    (package / table_file).write_text(f"{before}{import_line}{start}{table_line}{after}")


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    # All other packages are linked, so that their compiled loops need not be compiled again.
    (clone / "src/voxmill").mkdir(parents=True)
    for entry in (ROOT / "src/voxmill").iterdir():
        if entry.name in ("images", "io"):
            shutil.copytree(entry, clone / "src/voxmill" / entry.name)
        else:
            (clone / "src/voxmill" / entry.name).symlink_to(entry)
    manual = (ROOT / "docs/how-to/extending.md").read_text()
    stage, family, reader = re.findall(r"```python\n(.*?)```", manual, re.S)
    stage_line, family_line, reader_line = re.findall(r"```text\n(.*?)```", manual, re.S)
    images = clone / "src/voxmill/images"
    add_to(images, "coverage.py", stage, "stages.py", "STAGES: tuple[Stage, ...] = (\n", stage_line)
    add_to(images, "dilated.py", family, "families.py", "FAMILIES = {\n", family_line)
    add_to(clone / "src/voxmill/io/formats", "text_image.py", reader, "__init__.py", "FORMATS = (\n", reader_line)

    project = Project.create(clone / "project").change(model=None).change(model={"kind": "dilated"})
    np.savetxt(project.folder / "test.tsv", tissue((45, 80), seed=1)[0], delimiter="\t")
    project.change(datasets={"unseen": {"raw": "test.tsv"}})
    project.change(training={"iterations": 60, "validate_every": 30}, prediction={"block": [16, 16]})
    return project, call(project.command(), clone, PYTHONPATH=str(clone / "src"))


def test_the_stage_runs_for_each_dataset(extended):
    project, done = extended
    assert rules_run(done)["run_coverage"] == 2
    for dataset in ("cells_validation", "unseen"):
        segmentation = open_image(project.run / f"predictions/{dataset}.zarr/segmentation").read()
        assert read_json(project.run / f"coverage/{dataset}.json") == {"covered": np.mean(segmentation != 0)}


def test_the_network_is_sized_trained_and_applied_without_trusting_code(extended):
    project, _ = extended
    assert project.record["derived"]["model.depth"]["value"] == 3
    assert project.history[-1]["validation_loss"] < 0.9 * project.history[0]["loss"]
    predict = [
        sys.executable,
        "-c",
        "from voxmill.cli import main; main()",
        "predict",
        project.run,
        "test.h5",
        "new.zarr",
    ]
    call(predict, project.folder, PYTHONPATH=str(project.folder.with_name("src")))
    in_blocks = open_image(project.run / "predictions/unseen.zarr/prediction").read()
    np.testing.assert_allclose(
        open_image(project.folder / "new.zarr/prediction").read(), in_blocks, atol=1 / 512 + 1e-5
    )
