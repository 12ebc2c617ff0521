"""Finding the files of each input of a dataset of events.

A dataset names its files directly, or through a list in OrcaNet's format: a TOML file with a table for each input.
"""

import tomllib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pydantic_core import PydanticCustomError

from voxmill.errors import UserError, current_interface, error_prefix, suggest
from voxmill.events.config import ALL_INPUTS, EventDataset
from voxmill.io.folders import expanded, list_files
from voxmill.io.formats import format_of
from voxmill.tasks.events import free_name

# The name of the input if neither the task nor the dataset names any.
SOLE_INPUT = "x"
# The key in OrcaNet's lists that holds the files of each split.
KEYS = {
    "train": "train_files",
    "validation": "validation_files",
    "test": "inference_files",
    "predict": "inference_files",
}
LARGEST_LIST = 2**26


def list_inputs(dataset: EventDataset, named: list[str]) -> dict[str, list[Path]]:
    """Return the files of each input, in the order of the inputs' names.

    `named` are the inputs that the task has settings for.
    """
    given = dict(dataset.files)
    shared = given.pop(ALL_INPUTS, [])
    if any(path.lower().endswith(".toml") for path in shared):
        if len(shared) > 1:
            raise UserError("a TOML list stands alone. Give each further one a dataset of its own.")
        given = read_list(list_files(expanded(shared[0])).files[0], dataset.split) | given
        shared = []
    if shared:
        given = dict.fromkeys(named or [SOLE_INPUT], shared) | given
    for name in named:
        if name not in given:
            setting = " of task.inputs" if current_interface().has_config else ""
            raise UserError(f'it has no files for "{name}"{setting}. {suggest(name, given)}')

    files = {}
    for name, paths in sorted(given.items()):
        try:
            with error_prefix(name) if paths is not shared else nullcontext():
                files[free_name(name)] = [file for path in paths for file in _hdf5_files(path)]
        except PydanticCustomError as error:
            raise UserError(f"{name}: {error}") from None
    (first, first_files), *others = files.items()
    for name, other_files in others:
        if len(other_files) != len(first_files):
            raise UserError(
                f"{first} has {len(first_files)} files, and {name} has {len(other_files)}. "
                "Give each input the same events."
            )
    return files


def listed_for_validation(dataset: EventDataset) -> EventDataset | None:
    """Return a validation dataset for a training dataset whose TOML list has validation files too, or else `None`."""
    lists = [path for path in dataset.files.get(ALL_INPUTS, []) if path.lower().endswith(".toml")]
    if dataset.split != "train" or dataset.region or len(dataset.files) > 1 or not lists:
        return None
    tables = read_tables(list_files(expanded(lists[0])).files[0])
    has_them = all(KEYS["validation"] in table for table in tables.values())
    return dataset.model_copy(update={"split": "validation"}) if has_them else None


def read_tables(file: Path) -> dict[str, Any]:
    """Return the content of a TOML file."""
    if file.stat().st_size > LARGEST_LIST:
        raise UserError(f"{file} is larger than {LARGEST_LIST // 2**20} MiB, which is the limit. Use patterns in it.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{file} is no valid TOML: {error}. Mend it, write paths with /, and save it as UTF-8."
        ) from None


def read_list(file: Path, split: str) -> dict[str, list[str]]:
    """Return the paths of each input for one split, from a list in OrcaNet's format."""
    inputs = read_tables(file)
    wanted = KEYS[split]
    by_input = {}
    if not inputs or not all(isinstance(lists, dict) for lists in inputs.values()):
        raise UserError(f'{file} is no list of OrcaNet\'s. Write [INPUT] for each input, then {wanted} = ["a.h5", …].')
    for name, lists in inputs.items():
        if unknown := lists.keys() - KEYS.values():
            key = min(unknown)
            raise UserError(f'{file}: [{name}] has the unknown key "{key}". {suggest(key, set(KEYS.values()))}')
        paths = by_input[name] = lists.get(wanted)
        if not paths or not isinstance(paths, list) or not all(isinstance(path, str) and path for path in paths):
            raise UserError(f'{file}: [{name}] lists no {wanted}, which `split: {split}` reads. Add {wanted} = ["…"].')
    return by_input


def _hdf5_files(path: str) -> list[Path]:
    """Return the HDF5 files that a path, a folder or a pattern names."""
    listing = list_files(expanded(path))
    if listing.array:
        raise UserError(f"{path} names an array. Give the files alone, and `array: {listing.array}` in task.inputs.")
    files = [file for file in listing.files if not listing.many or format_of(file).name == "HDF5"]
    if not files:
        raise UserError(f"{path} holds no HDF5 file. Their names end in .h5, .hdf5 or .hdf.")
    return files
