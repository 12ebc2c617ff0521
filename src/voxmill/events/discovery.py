"""Which files each input of a dataset has."""

import tomllib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pydantic_core import PydanticCustomError

from voxmill.errors import UserError, error_prefix, suggest
from voxmill.events.config import ALL_INPUTS, EventDataset
from voxmill.io.folders import expanded, list_files
from voxmill.io.readers import READERS, extension
from voxmill.tasks.events import free_name

SOLE_INPUT = "x"


def list_inputs(dataset: EventDataset, named: list[str]) -> dict[str, list[Path]]:
    """In the order of their names. `named` are the inputs that the task has settings for."""
    given = dict(dataset.files)
    shared = given.pop(ALL_INPUTS, [])
    if any(path.lower().endswith(".toml") for path in shared):
        if len(shared) > 1:
            raise UserError("a TOML list stands alone. Give each further one a dataset of its own.")
        given = read_list(list_files(expanded(shared[0])).files[0], dataset.split) | given
        shared = []
    given = dict.fromkeys((named or [SOLE_INPUT]) if shared else (), shared) | given
    for name in named:
        if name not in given:
            raise UserError(f'it has no files for "{name}" of task.inputs. {suggest(name, given)}')

    files = {}
    for name, paths in sorted(given.items()):
        try:
            with error_prefix(name) if paths is not shared else nullcontext():
                files[free_name(name)] = [file for path in paths for file in _hdf5_files(path)]
        except PydanticCustomError as error:
            raise UserError(f"{name}: {error}") from None
    (first, ours), *others = files.items()
    for name, theirs in others:
        if len(theirs) != len(ours):
            raise UserError(
                f"{first} has {len(ours)} files, and {name} has {len(theirs)}. Give each input the same events."
            )
    return files


def listed_for_validation(dataset: EventDataset) -> EventDataset | None:
    """If it is for training, and its TOML list has such files too."""
    lists = [path for path in dataset.files.get(ALL_INPUTS, []) if path.lower().endswith(".toml")]
    if dataset.split != "train" or dataset.region or len(dataset.files) > 1 or not lists:
        return None
    has_them = all(KEYS["validation"] in own for own in read_tables(list_files(expanded(lists[0])).files[0]).values())
    return dataset.model_copy(update={"split": "validation"}) if has_them else None


def _hdf5_files(path: str) -> list[Path]:
    found = list_files(expanded(path))
    if found.array:
        raise UserError(f"{path} names an array. Give the files alone, and `array: {found.array}` in task.inputs.")
    files = [file for file in found.files if not found.many or READERS[extension(file)] == "hdf5"]
    if not files:
        raise UserError(f"{path} holds no HDF5 file. Their names end in .h5, .hdf5 or .hdf.")
    return files


# OrcaNet's lists of files: a TOML table for each input.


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
    inputs = read_tables(file)
    wanted = KEYS[split]
    found = {}
    if not inputs or not all(isinstance(lists, dict) for lists in inputs.values()):
        raise UserError(f'{file} is no list of OrcaNet\'s. Write [INPUT] for each input, then {wanted} = ["a.h5", …].')
    for name, lists in inputs.items():
        for key in lists.keys() - KEYS.values():
            raise UserError(f'{file}: [{name}] has the unknown key "{key}". {suggest(key, set(KEYS.values()))}')
        paths = found[name] = lists.get(wanted)
        if not paths or not isinstance(paths, list) or not all(isinstance(path, str) and path for path in paths):
            raise UserError(f'{file}: [{name}] lists no {wanted}, which `split: {split}` reads. Add {wanted} = ["…"].')
    return found
