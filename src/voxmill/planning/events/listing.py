"""Which files each input of a dataset has."""

from contextlib import nullcontext
from pathlib import Path

from pydantic_core import PydanticCustomError

from voxmill.config.events import ALL_INPUTS, EventDataset
from voxmill.errors import UserError, error_prefix, suggest
from voxmill.events.lists import KEYS, read_list, read_tables
from voxmill.tasks._inputs import free_name
from voxmill.volumes.readers import READERS, extension
from voxmill.volumes.readers.listing import expanded, list_files

SOLE_INPUT = "x"


def list_inputs(dataset: EventDataset, named: list[str]) -> dict[str, list[Path]]:
    """In the order of their names. `named` are the inputs that the task has settings for."""
    given = dict(dataset.files)
    shared = given.pop(ALL_INPUTS, [])
    if any(path.lower().endswith(".toml") for path in shared):
        if len(shared) > 1:
            raise UserError("a TOML list stands alone. Give each further one a dataset of its own.")
        given, shared = read_list(list_files(expanded(shared[0])).files[0], dataset.split) | given, []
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
