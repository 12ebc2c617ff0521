"""The workflow's own files, in a checkout or in the installed wheel, and new projects made from them."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from voxmill.errors import UserError

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "_project" if (_PACKAGE / "_project").is_dir() else _PACKAGE.parents[1]
SNAKEFILE = str(ROOT / "Snakefile")
DEFAULT_CONFIG = Path("config/config.yaml")
SCHEMA = Path("config/schema.json")

_INCLUDING_SNAKEFILE = """\
from voxmill.project import SNAKEFILE


include: SNAKEFILE


# What a plain `snakemake` makes. Add the outputs of your own rules here.
rule project:
    input:
        rules.all.input,
"""


def check_is_free(folder: Path) -> None:
    """Refuse a folder in which a new project would replace a file."""
    for file in (Path("Snakefile"), *_copied_files()):
        if (folder / file).exists():
            raise UserError(f"{folder / file} exists, and nothing was written. Move it, or name another folder.")


def create(folder: Path, config: str | None = None) -> None:
    """Write a config, by default the demo's, the profiles, and a Snakefile that includes the installed workflow."""
    check_is_free(folder)
    for file in _copied_files():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / file, folder / file)
    if config:
        (folder / DEFAULT_CONFIG).write_text(config, encoding="utf-8")
    (folder / "Snakefile").write_text(_INCLUDING_SNAKEFILE)


def _copied_files() -> list[Path]:
    return [DEFAULT_CONFIG, SCHEMA, *(file.relative_to(ROOT) for file in sorted(ROOT.glob("profiles/*/*.yaml")))]


def conda_environment(name: str) -> str:
    """Return the path of the conda environment file for `cpu` or `cuda`, or of the user's own."""
    file = ROOT / "envs" / f"{name}.yaml" if name in ("cpu", "cuda") else Path(name).resolve()
    if not file.is_file():
        raise UserError(f"{name} does not exist. Give `auto`, `cpu`, `cuda` or a conda file.", key="environment")
    return str(file)


def commit() -> str | None:
    """Return the git commit of the working directory, or `None` if there is none.

    It ends in `-dirty` if tracked files have changed since.
    """
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    return None
