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


def create(folder: Path) -> list[Path]:
    """Write a config, the profiles and a Snakefile that includes the installed workflow, and return their paths."""
    copied = [DEFAULT_CONFIG, SCHEMA, *(file.relative_to(ROOT) for file in sorted(ROOT.glob("profiles/*/*.yaml")))]
    written = [folder / "Snakefile", *(folder / file for file in copied)]
    for file in written:
        if file.exists():
            raise UserError(f"{file} exists, and nothing was written. Move it, or name another folder.")
    for file in copied:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / file, folder / file)
    (folder / "Snakefile").write_text(_INCLUDING_SNAKEFILE)
    return written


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
