"""A trained model applied to new data, outside any experiment."""

import fnmatch
import logging
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from voxmill.config.datasets import Dataset
from voxmill.errors import UserError, about, by
from voxmill.files import remove, replacing
from voxmill.planning.grid import Grid, conform
from voxmill.planning.identity import Identities
from voxmill.planning.inputs import FoundItem, inspect
from voxmill.planning.plan import PlannedItem
from voxmill.runs import RunFolder
from voxmill.stages.predictor import Predictor
from voxmill.stages.prepare import write_input
from voxmill.volumes import export, store
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.volume import Volume

NAME = "INPUT"
FORMATS = {".zarr": "zarr", ".tif": "tiff", ".tiff": "tiff", ".h5": "hdf5", ".hdf5": "hdf5", ".hdf": "hdf5"}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    block: list[int] | None = None
    mirrors: bool = False
    zarr_format: int = 3
    overwrite: bool = False


def model_file(run: Path) -> Path:
    file = RunFolder(run).model_file if run.is_dir() else run
    if not file.is_file():
        raise UserError(f"{file} does not exist. Name the folder of a run that has finished, or its model.pt.")
    return file


def apply(predictor: Predictor, dataset: Dataset, output: Path, options: Options) -> None:
    """The results are on the input's own grid, whatever the model's."""
    kind = FORMATS.get(output.suffix.lower())
    if kind is None:
        raise UserError(f"{output}: its ending says no format. Use .zarr, .tif or .h5.")
    if options.block and len(options.block) != predictor.geometry.ndim:
        raise UserError(f"--block: give one number each for {', '.join(predictor.geometry.axes)}.")
    try:
        items = _plan(predictor, dataset)
    except UserError as error:
        raise UserError(_in_flags(str(error))) from None
    _check_output(output, dataset, [found for found, _ in items], options.overwrite)

    output.parent.mkdir(parents=True, exist_ok=True)
    voxels = sum(planned.region.size for _, planned in items)
    # Beside the output there is room for it, which the system's temporary folder may lack.
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=output.parent) as scratch,
        tqdm(total=voxels, unit=" voxels", unit_scale=True) as bar,
    ):
        results = Path(scratch, "results.zarr")
        for found, planned in items:
            for group in (results, results / found.name):
                store.create_group(group, options.zarr_format)
            _segment(predictor, found, planned, results / found.name, Path(scratch, "inputs"), options, bar)
            remove(Path(scratch, "inputs"))
        bar.set_description("writing")
        with replacing(output) as partial:
            if kind == "zarr":
                results.rename(partial)
            else:
                export.write(results, [found.name for found, _ in items], partial, kind)
        bar.set_description("done")


def _plan(predictor: Predictor, dataset: Dataset) -> list[tuple[FoundItem, PlannedItem]]:
    geometry = predictor.geometry
    for name in predictor.arrays.keys() ^ dataset.arrays.keys():
        takes = name in predictor.arrays
        raise UserError(
            f'the model takes "{name}". Give --array {name} FILE.' if takes else f'the model takes no "{name}".'
        )
    calibrated = bool(geometry.unit) or set(geometry.voxel_size) != {1}
    grid = Grid(geometry, len(predictor.normalisation.mean), calibrated, "the model")
    found, notes = inspect(NAME, dataset, Path(), Identities(None), geometry.axes)
    notes = [note for note in notes if "taken for cubes" not in note]
    items = []
    for item in found:
        comparable, note = _comparable(item, grid, told=bool(dataset.voxel_size))
        planned = conform(NAME, dataset, comparable, grid)
        if set(planned.inputs["raw"].resampling.ratio) != {1}:
            note = f"Its voxels of {by(item.geometry.voxel_size)} {item.geometry.unit or '(no unit)'} are resampled "
            note += f"to the model's {grid}, and the results back."
        if (size := planned.region.size) > (largest := predictor.task.largest_decodable()):
            raise UserError(
                f"{planned.inputs['raw']} has {size:,} voxels at the model's voxel size, and this task segments "
                f"at most {largest:,} at once. Give it in parts."
            )
        items.append((item if item.calibrated else comparable, planned))
        notes += filter(None, [note])
    for line in dict.fromkeys(notes):
        log.info("%s", _in_flags(line))
    return items


def _comparable(item: FoundItem, grid: Grid, told: bool) -> tuple[FoundItem, str | None]:
    """The item with a voxel size that can be set against the model's, and what was assumed for that."""
    own, model = item.geometry, grid.geometry
    if own.axes != model.axes:
        return item, None
    if not item.calibrated or not grid.calibrated:
        assumed = replace(
            item, geometry=replace(own, voxel_size=model.voxel_size, unit=model.unit), calibrated=grid.calibrated
        )
        if item.calibrated:
            return assumed, "The model was trained without a voxel size, so nothing is resampled."
        return assumed, f"No voxel size was found, so it is taken to be the model's {grid}." * grid.calibrated
    if own.unit and not model.unit and not told and not np.allclose(own.voxel_size, model.voxel_size):
        raise UserError(
            f"its voxel size is {by(own.voxel_size)} {own.unit}, and the model's is {grid}. "
            "Give --voxel-size in the unit that the model was trained with."
        )
    return (item if own.unit and model.unit else replace(item, geometry=replace(own, unit=model.unit))), None


def _check_output(output: Path, dataset: Dataset, items: list[FoundItem], overwrite: bool) -> None:
    target, given = output.resolve(), Path(dataset.sources()["raw"].path or "").resolve()
    if given == target.parent or (not given.exists() and fnmatch.fnmatchcase(str(target), str(given))):
        raise UserError(f"{output} would change the input, as one more of its files. Name a place outside it.")
    headers = [found.header for item in items for found in item.arrays.values()]
    for file in {file for h in headers for file in (*h.stored.content, *(h.origin.files if h.origin else ()))}:
        if target.is_relative_to(file.resolve()) or file.resolve().is_relative_to(target):
            raise UserError(f"{output} would change the input {file}. Name another output.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists. Name another output, or give --overwrite.")


def _segment(
    predictor: Predictor,
    found: FoundItem,
    planned: PlannedItem,
    results: Path,
    scratch: Path,
    options: Options,
    bar: tqdm,
) -> None:
    bar.set_description(f"reading {found.name}".strip())
    for role, source in planned.inputs.items():
        with about(source):
            write_input(source, scratch / role)
    bar.set_description(f"predicting {found.name}".strip())
    shape = (predictor.channels, *planned.region.shape)
    prediction = Volume.of(np.empty(shape, np.float32), planned.geometry)
    volumes = {role: store.open_image(scratch / role) for role in planned.inputs}
    predictor.fill(prediction, volumes, options.block, options.mirrors, bar.update)

    bar.set_description(f"segmenting {found.name}".strip())
    # A run that was not tuned yet has several candidates.
    _, segments = next(predictor.task.decode(prediction.data))
    back = Resampling.by([1 / ratio for ratio in planned.inputs["raw"].resampling.ratio])
    for name, values in (("prediction", prediction.data), ("segmentation", segments)):
        _write(results / name, Volume.of(values, planned.geometry), found, back, options.zarr_format)


def _write(path: Path, result: Volume, found: FoundItem, back: Resampling, zarr_format: int) -> None:
    shape, are_ids = result.channel_shape + found.arrays["raw"].layout.shape, result.data.dtype.kind != "f"
    image = store.create_image(path, shape, result.data.dtype, found.geometry, zarr_format)
    store.fill(image, result.read, result.shape, back, smooth=not are_ids)
    store.add_scales(path, are_ids)


def _in_flags(message: str) -> str:
    """
    >>> _in_flags("datasets.INPUT.raw: a.tif: Give `axes: zyx`, or `voxel_size` and `unit`.")
    'a.tif: Give --axes zyx, or --voxel-size and --unit.'
    """
    message = re.sub(rf"^(datasets\.)?{NAME}(\.raw)?: ", "", message).replace(f"datasets.{NAME}.", "--")
    message = re.sub(r"`(axes|voxel_size|unit):?( \w+)?`", r"--\1\2", message)
    return message.replace("--voxel_size", "--voxel-size").replace("--arrays.", "--array ")
