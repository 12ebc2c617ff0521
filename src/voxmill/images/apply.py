"""Inference with a saved model on new images: on files by `voxmill predict`, and on arrays in Python."""

import argparse
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from voxmill.config.validation import validate_config
from voxmill.errors import Interface, UserError, error_prefix, format_shape, mention, reported_through, suggest
from voxmill.files import remove, scratch_path_for
from voxmill.images.alignment import NO_VOXEL_SIZE
from voxmill.images.checks import check_clips, check_export
from voxmill.images.config import PredictionConfig
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.grid import Grid, plan_item
from voxmill.images.inspection import InspectedItem, inspect_dataset
from voxmill.images.plan import PlannedItem
from voxmill.images.predict import ImagePredictor, blocks_in_flight
from voxmill.images.prepare import write_inputs
from voxmill.images.results import (
    Draft,
    Objects,
    describe_prediction,
    describe_segmentation,
    fill_scales,
    measure,
    table_suffix,
    write_table,
)
from voxmill.images.segment import segment_images
from voxmill.io import export, store
from voxmill.io.hdf5 import check_replaceable
from voxmill.io.readers import extension
from voxmill.pipeline.blockwise import Phases, in_threads
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.outputs import check_form, check_output, check_zarr, deliver_files, deliver_zarr
from voxmill.training.saved_model import SavedModel, name_arrays
from voxmill.volumes.box import Box
from voxmill.volumes.resampling import Resampling

FORMATS = {
    ".zarr": "zarr",
    **dict.fromkeys([".tif", ".tiff"], "tiff"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], "hdf5"),
    **dict.fromkeys([".nii", ".nii.gz"], "nifti"),
}
# The endings of a folder in the format of the Cell Tracking Challenge.
CHALLENGE = (".ctc", "_res")
# The name of the new data as a dataset, which is that of the command's argument.
NAME = "INPUT"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The options of `voxmill predict` that do not describe the input."""

    block: list[int] | None = None
    mirrors: bool = False
    zarr_format: int = 3
    overwrite: bool = False
    quiet: bool = False


def apply(predictor: ImagePredictor, dataset: ImageDataset, output: Path, options: Options) -> list[Path]:
    """Predict and segment a dataset, and return the paths written. The results are on the input's own grid."""
    ending = extension(output)
    kind = "ctc" if output.name.lower().endswith(CHALLENGE) else FORMATS.get(ending)
    of_tracks = predictor.task.finds_tracks(predictor.geometry)
    if kind is None:
        challenge = ", or _RES for the Cell Tracking Challenge's" if of_tracks else ""
        raise UserError(f"{output}: its ending says no format. Use .zarr, .tif, .nii.gz or .h5{challenge}.")
    if kind == "ctc" and not of_tracks:
        raise UserError(f"{output}: that ending is for tracks, and this model finds none. Use .zarr, .tif or .h5.")
    if options.block and len(options.block) != predictor.geometry.ndim:
        raise UserError(f"--block: give one number each for {', '.join(predictor.geometry.axes)}.")
    items = plan_new_data(predictor, dataset)
    for inspected, _ in items:
        with error_prefix(output):
            check_export(kind, inspected.arrays["raw"].layout.shape, inspected.geometry)
    stem = output.name[: -len(ending)] if ending in (*FORMATS, *CHALLENGE) else output.name
    table = table_suffix(predictor.task, predictor.geometry)
    written = [output, output.with_name(stem + table)] if table else [output]
    headers = [array.header for inspected, _ in items for array in inspected.arrays.values()]
    inputs = {file for header in headers for file in header.stored.content}
    inputs |= {file for header in headers if header.origin for file in header.origin.files}
    for file in written:
        check_output(file, [dataset.sources()["raw"].path or ""], inputs, options.overwrite)
    images = export.image_names(inspected.name for inspected, _ in items)
    is_collection = bool(items[0][0].name)
    check_form(output, is_folder=kind in ("zarr", "ctc") or (is_collection and kind != "hdf5"))
    if kind == "zarr":
        check_zarr(output, images, options.zarr_format)
    elif kind == "hdf5":
        check_replaceable(output, images, export.is_exported)

    voxels = sum(planned.region.size for _, planned in items)
    # Beside the output there is room for it, which the system's temporary folder may lack.
    with (
        scratch_path_for(output) as scratch,
        tqdm(total=voxels, unit=" voxels", unit_scale=True, disable=options.quiet or None) as bar,
    ):
        phases = Phases(Path(scratch, "results"))
        measured = {}
        drafts = []
        for inspected, planned in items:
            layout = inspected.arrays["raw"].layout
            ratio = planned.inputs["raw"].resampling.ratio
            for name, image in _segment(predictor, planned, Path(scratch, "inputs"), options, bar).items():
                drafts.append(
                    Draft(phases, Path(inspected.name, name), layout.shape, inspected.geometry, options.zarr_format)
                )
                measured[inspected.name] = _resample(
                    predictor, image, drafts[-1], Resampling.by([1 / factor for factor in ratio])
                )
            remove(Path(scratch, "inputs"))
        fill_scales(phases, drafts)
        results = phases.draft
        bar.set_description("writing")
        placements = {inspected.name: _placement(planned) for inspected, planned in items}
        if table:
            write_table(
                scratch / "table", predictor.task, results, [planned for _, planned in items], [*measured.values()]
            )
        if kind == "zarr":
            deliver_zarr(results, output, images)
        elif kind == "hdf5":
            export.write(results, placements, output, kind)
        else:
            export.write(results, placements, scratch / "export", kind, compressed=ending != ".nii")
            deliver_files(scratch / "export", output)
        if table:
            deliver_files(scratch / "table", written[1])
        bar.set_description("done")
    return written


def _placement(planned: PlannedItem) -> export.Placement | None:
    """Return where an item's results lie in its NIfTI input, if it has one. They are on its own grid already."""
    raw = planned.inputs["raw"]
    if not raw.is_nifti or not raw.origin:
        return None
    unchanged = Resampling.by([1] * len(raw.layout.shape))
    return export.Placement(raw.origin.files[0], raw.layout, Box.of(raw.layout.shape), unchanged)


def _segment(
    predictor: ImagePredictor, planned: PlannedItem, scratch: Path, options: Options, bar: tqdm
) -> dict[str, Path]:
    """Predict and segment an item on the model's grid, and return the paths of both results by name."""
    bar.set_description(f"reading {planned.name}".strip())
    for role, source in planned.inputs.items():
        write_inputs(Phases(scratch / "read" / role), {"": source})
    volumes = {role: store.open_image(Phases(scratch / "read" / role).draft) for role in planned.inputs}
    inputs = predictor.inputs(volumes, planned.inputs["raw"])

    bar.set_description(f"predicting {planned.name}".strip())
    phases = Phases(scratch / "made")
    names = ("prediction", "segmentation")
    prediction, segmentation = (Draft(phases, Path(name), planned.region.shape, planned.geometry) for name in names)

    def predict(box: Box) -> None:
        values = predictor.predict(inputs, box, options.block, options.mirrors)
        prediction.write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        bar.update(box.size)

    in_threads(predict, prediction.blocks, blocks_in_flight(predictor.device.type))
    bar.set_description(f"segmenting {planned.name}".strip())
    segment_images(phases, predictor.task, {prediction.path: segmentation})
    return dict(zip(names, (prediction.path, segmentation.path)))


def _resample(predictor: ImagePredictor, image: Path, draft: Draft, back: Resampling) -> list[Objects]:
    """Resample a result into a draft on the input's grid. Return the objects in each block, if it is a segmentation."""
    volume = store.open_image(image)
    task = predictor.task
    objects = []
    is_prediction = volume.data.dtype.kind == "f"
    for box in draft.blocks:
        values = back.read(volume.read, volume.shape, box, smooth=is_prediction)
        if is_prediction:
            draft.write(box, values, lambda path: describe_prediction(path, task, predictor.clips))
        else:
            draft.write(box, values, lambda path: describe_segmentation(path, task, store.read_parents(image)))
            objects.append(measure(task, values, box, draft.geometry))
    return objects


def plan_new_data(predictor: ImagePredictor, dataset: ImageDataset) -> list[tuple[InspectedItem, PlannedItem]]:
    """Return each item of new data as its results are to be written, and as the model is to see it."""
    geometry = predictor.geometry
    if mismatched := predictor.arrays.keys() ^ dataset.arrays.keys():
        name = min(mismatched)
        if name in predictor.arrays:
            raise UserError(f'the model takes "{name}". Give --array {name} FILE.')
        raise UserError(f'the model takes no "{name}".')
    calibrated = bool(geometry.unit) or set(geometry.voxel_size) != {1}
    grid = Grid(geometry, len(predictor.normalisation.mean), calibrated, "the model")
    inspected, notes = inspect_dataset(NAME, dataset, Path(), HashCache(None), geometry.axes)
    notes = [note for note in notes if NO_VOXEL_SIZE not in note]
    items = []
    for item in inspected:
        comparable, note = _comparable(item, grid, told=bool(dataset.voxel_size))
        planned = plan_item(NAME, dataset, comparable, grid)
        for name, channels in predictor.arrays.items():
            given = planned.inputs[name].layout.channels
            if given != channels:
                raise UserError(f"--array {name}: it has {given} channels, and the model takes {channels}.")
        if planned.is_resampled:
            voxel_size = f"{format_shape(item.geometry.voxel_size)} {item.geometry.unit or '(no unit)'}"
            note = f"Its voxels of {voxel_size} are resampled to the model's {grid}, and the results back."
        if predictor.mean is not None:
            mean_shape = predictor.mean.shape[-geometry.ndim :]
            if mean_shape != planned.region.shape:
                raise UserError(
                    f"{planned.inputs['raw']} has {format_shape(planned.region.shape)} voxels, and the model "
                    f"subtracts a mean image of {format_shape(mean_shape)}. Give images of that size."
                )
        if predictor.clips:
            with error_prefix(planned.inputs["raw"]):
                check_clips(planned.region.shape, predictor.clips.length)
        items.append((item if item.calibrated else comparable, planned))
        if note:
            notes.append(note)
    for line in dict.fromkeys(notes):
        log.info("%s", line.removeprefix(f"{NAME}: "))
    return items


def _comparable(item: InspectedItem, grid: Grid, told: bool) -> tuple[InspectedItem, str | None]:
    """Return the item with a voxel size that can be compared with the model's, and a note on what was assumed."""
    geometry = item.geometry
    model = grid.geometry
    if geometry.axes != model.axes:
        return item, None
    if not item.calibrated or not grid.calibrated:
        assumed = replace(
            item, geometry=replace(geometry, voxel_size=model.voxel_size, unit=model.unit), calibrated=grid.calibrated
        )
        if item.calibrated:
            return assumed, "The model was trained without a voxel size, so nothing is resampled."
        if grid.calibrated:
            return assumed, f"No voxel size was found, so it is taken to be the model's {grid}."
        return assumed, None
    if geometry.unit and not model.unit and not told and not np.allclose(geometry.voxel_size, model.voxel_size):
        raise UserError(
            f"its voxel size is {format_shape(geometry.voxel_size)} {geometry.unit}, and the model's is {grid}. "
            f"Give {mention('voxel_size')} in the unit that the model was trained with."
        )
    return (item if geometry.unit and model.unit else replace(item, geometry=replace(geometry, unit=model.unit))), None


def predict_files(model: SavedModel, device: torch.device, arguments: argparse.Namespace) -> list[Path]:
    """Do `voxmill predict`, and return what was written."""
    section = {"split": "predict", "raw": arguments.input, "arrays": dict(arguments.array)}
    section |= {"axes": arguments.axes, "voxel_size": arguments.voxel_size, "unit": arguments.unit}
    dataset = validate_config(ImageDataset, section)
    settings = validate_config(PredictionConfig, {"block": arguments.block, "precision": arguments.precision})
    options = Options(settings.block, arguments.mirrors, arguments.zarr_format or 3, arguments.overwrite)
    return apply(ImagePredictor(model, device, settings.precision), dataset, arguments.output, options)


class PythonCall(Interface):
    """The interface of a Python call, with settings as `params` and temporary files as the arrays that they hold."""

    has_config = False

    def format_key(self, key: str) -> str | None:
        """Return the parameter that a key stands for. A fault of an array has none, since its message names that."""
        name = key.partition("[")[0].rpartition(".")[2]
        return name if name in ("axes", "voxel_size", "output") else None

    def format_setting(self, name: str, value: str = "") -> str:
        """Return a parameter, with its value if one is given."""
        return f'params={{"{name}": "{value}"}}' if value else f"`{name}`"

    def format_file(self, file: Path) -> str:
        """Return the name of the array in a temporary file."""
        return file.stem


class ImagePythonModel:
    """The model of images that `mlflow.pyfunc.load_model` gives. It runs the command's code on temporary files."""

    OUTPUTS = ("segmentation", "prediction")

    def __init__(self, model: SavedModel, device: torch.device) -> None:
        self.predictor = ImagePredictor(model, device)

    def predict(
        self, data: np.ndarray | Mapping[str, np.ndarray], params: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Return the segmentation or the prediction of an image, or of a dict with `raw` and each further array."""
        params = params or {}
        arrays = name_arrays(data, ["raw", *self.predictor.arrays])
        output = params.get("output", self.OUTPUTS[0])
        with reported_through(PythonCall()), tempfile.TemporaryDirectory() as folder:
            if output not in self.OUTPUTS:
                raise UserError(f'there is no "{output}". {suggest(output, self.OUTPUTS)}', key="output")
            files = {name: str(Path(folder, f"{name}.npy")) for name in arrays}
            for name, values in arrays.items():
                np.save(files[name], values)
            section = {"split": "predict", "raw": files.pop("raw"), "arrays": files, "axes": params.get("axes") or None}
            if voxel_size := list(params.get("voxel_size", ())):
                section |= {"voxel_size": voxel_size, "unit": self.predictor.geometry.unit}
            results = Path(folder, "results.zarr")
            options = Options(mirrors=bool(params.get("mirrors")), quiet=True)
            apply(self.predictor, validate_config(ImageDataset, section), results, options)
            return store.open_image(results / output).read()
