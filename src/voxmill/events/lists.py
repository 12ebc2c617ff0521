"""OrcaNet's lists of files: a TOML table for each input."""

import tomllib
from pathlib import Path
from typing import Any

from voxmill.errors import UserError, suggest

KEYS = {
    "train": "train_files",
    "validation": "validation_files",
    "test": "inference_files",
    "predict": "inference_files",
}
LARGEST_LIST = 2**26


def read_tables(file: Path) -> dict[str, Any]:
    if file.stat().st_size > LARGEST_LIST:
        raise UserError(f"{file} is larger than {LARGEST_LIST // 2**20} MiB, which is the limit. Use patterns in it.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{file} is no valid TOML: {error}. Mend it, write paths with /, and save it as UTF-8."
        ) from None


def read_list(file: Path, split: str) -> dict[str, list[str]]:
    """The paths of each input."""
    inputs, wanted, found = read_tables(file), KEYS[split], {}
    if not inputs or not all(isinstance(lists, dict) for lists in inputs.values()):
        raise UserError(f'{file} is no list of OrcaNet\'s. Write [INPUT] for each input, then {wanted} = ["a.h5", …].')
    for name, lists in inputs.items():
        for key in lists.keys() - KEYS.values():
            raise UserError(f'{file}: [{name}] has the unknown key "{key}". {suggest(key, set(KEYS.values()))}')
        paths = found[name] = lists.get(wanted)
        if not paths or not isinstance(paths, list) or not all(isinstance(path, str) and path for path in paths):
            raise UserError(f'{file}: [{name}] lists no {wanted}, which `split: {split}` reads. Add {wanted} = ["…"].')
    return found
