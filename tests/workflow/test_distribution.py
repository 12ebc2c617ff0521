"""voxmill outside its checkout, and the install itself."""

import os
import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from projects import call

from voxmill.project import ROOT


@pytest.mark.slow
def test_a_project_runs_on_the_wheel_alone(tmp_path):
    call([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path], ROOT)
    site, folder = tmp_path / "site packages", tmp_path / "new project"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)

    def python(*arguments, cwd):
        return call([sys.executable, *map(str, arguments)], cwd, PYTHONPATH=str(site)).stdout

    python("-c", "import voxmill.cli; voxmill.cli.main()", "init", folder, cwd=tmp_path)
    said = python("-m", "snakemake", "--cores", "2", "--dry-run", "--list-rules", cwd=folder)
    assert "train_run" in said
    assert str(site) in python("-c", "import voxmill.project as p; print(p.SNAKEFILE)", cwd=folder)
    small = ["training={iterations: 2}", "task={decoder: {short_bias: 0.5, long_bias: 0.5}}"]
    said = python("-m", "snakemake", "--cores", "2", "--config", *small, cwd=folder)
    assert "workflow specific profile profiles/default" in said
    assert len((folder / "results/demo/leaderboard.csv").read_text().splitlines()) == 3


def test_install_says_which_python_is_missing(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    done = call(["make", "install", "PYTHON=/no such/python"], tmp_path, check=False, MAKEFLAGS="")
    assert done.returncode != 0
    assert "needs Python 3.11 or newer, and found none among: /no such/python." in done.stdout
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("conda"), reason="needs conda")
def test_jobs_run_in_the_conda_environment(project):
    prefix = os.environ.get("SNAKEMAKE_CONDA_PREFIX", project.folder / "conda")
    done = project.snakemake("--software-deployment-method", "conda", "--conda-prefix", str(prefix))
    assert "Activating conda environment" in done.stdout
    assert (project.results / "tiny/report.html").exists()


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_the_conda_environments_have_all_that_jobs_import(name):
    only_outside_jobs = {"huggingface-hub", "mlflow", "pooch", "snakemake", "tqdm"}
    on_conda_forge = {"torch": "pytorch", "matplotlib": "matplotlib-base"}
    environment = (ROOT / f"envs/{name}.yaml").read_text()
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        package, bounds = requirement.split(">=")
        if package not in only_outside_jobs:
            assert re.search(rf"- {on_conda_forge.get(package, package)}(-cpu|-gpu)? >={bounds}\n", environment), (
                package
            )
