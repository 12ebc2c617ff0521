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
from voxmill.images.channels import Channels
from voxmill.images.checks import check_clips, check_export
from voxmill.images.config import PredictionConfig
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.discovery import Expected
from voxmill.images.grid import Grid, plan_item
from voxmill.images.inspection import InspectedItem, inspect_dataset
from voxmill.images.plan import InputImage, PlannedItem
from voxmill.images.predict import ImagePredictor, Inputs, blocks_in_flight
from voxmill.images.prepare import write_inputs
from voxmill.images.results import Draft, Objects, describe_prediction, fill_scales, table_suffix, write_table
from voxmill.images.segment import segment_images
from voxmill.images.slices import cut_into_slices
from voxmill.images.stacking import Stack, write_predictions, write_segmentations
from voxmill.io import export, store
from voxmill.io.formats import extension
from voxmill.io.formats.hdf5 import check_replaceable
from voxmill.pipeline.blockwise import Phases, in_threads
from voxmill.pipeline.hashing import HashCache
from voxmill.pipeline.outputs import check_form, check_output, check_zarr, deliver_files, deliver_zarr
from voxmill.training.saved_model import SavedModel, name_arrays
from voxmill.volumes.box import Box, Point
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
RESULTS = ("prediction", "segmentation")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The options of `voxmill predict` that do not describe the input."""

    block: list[int] | None = None
    mirrors: bool = False
    zarr_format: int = 3
    overwrite: bool = False
    quiet: bool = False
    join_sections: float | None = None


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
    native = {inspected.name: inspected.geometry for inspected, _ in items}
    inputs = InputImage.group([planned for _, planned in items])
    for image in inputs:
        with error_prefix(output):
            check_export(kind, _shape_of(image), image.geometry(native[image.items[0].name]))
    _check_joining(predictor, inputs, options)
    stem = output.name[: -len(ending)] if ending in (*FORMATS, *CHALLENGE) else output.name
    table = table_suffix(predictor.task, predictor.geometry)
    written = [output, output.with_name(stem + table)] if table else [output]
    headers = [array.header for inspected, _ in items for array in inspected.arrays.values()]
    read = {file for header in headers for file in header.stored.content}
    read |= {file for header in headers if header.origin for file in header.origin.files}
    for file in written:
        check_output(file, dataset.sources()["raw"].paths, read, options.overwrite)
    images = export.image_names(image.name for image in inputs)
    is_collection = bool(inputs[0].name)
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
        measured: dict[str, list[Objects]] = {}
        drafts = []
        for image in inputs:
            geometry = image.geometry(native[image.items[0].name])
            own = [
                Draft(phases, Path(image.name, name), _shape_of(image), geometry, options.zarr_format)
                for name in RESULTS
            ]
            measured |= _segment(predictor, image, own, Path(scratch, "work"), options, bar)
            drafts += own
            remove(Path(scratch, "work"))
        fill_scales(phases, drafts)
        results = phases.draft
        bar.set_description("writing")
        placements = {image.name: _placement(image) for image in inputs}
        if table:
            write_table(scratch / "table", predictor.task, results, inputs, measured, options.join_sections is not None)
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


def _shape_of(image: InputImage) -> Point:
    """Return the shape of an input's results, on its own grid."""
    return image.outer.shape + image.items[0].inputs["raw"].layout.shape


def _check_joining(predictor: ImagePredictor, inputs: list[InputImage], options: Options) -> None:
    """Refuse to join sections where there are none, and say that they could be joined where there are."""
    places = [image.items[0].place for image in inputs]
    can_be_joined = predictor.task.finds_objects and any(place and "z" in place.geometry.axes for place in places)
    if options.join_sections is None and can_be_joined and not options.quiet:
        log.info("To join the objects of neighbouring sections into 3D, give --join-sections.")
    if options.join_sections is not None and not can_be_joined:
        raise UserError(
            "--join-sections: it is for a 2D model of objects on a stack of sections. Leave it out, or if the files "
            "or frames are sections, give --axes zyx."
        )


def _placement(image: InputImage) -> export.Placement | None:
    """Return where an input's results lie in it, if it is NIfTI. They are on its own grid already."""
    raw = image.items[0].inputs["raw"]
    if not raw.is_nifti or not raw.origin:
        return None
    layout = replace(raw.layout, fixed=())
    return export.Placement(raw.origin.files[0], layout, Box.of(layout.shape), Resampling.by([1] * len(layout.shape)))


def _segment(
    predictor: ImagePredictor, image: InputImage, drafts: list[Draft], scratch: Path, options: Options, bar: tqdm
) -> dict[str, list[Objects]]:
    """Write the prediction and the segmentation of an input into the drafts, and return its objects by its name."""
    bar.set_description(f"reading {image.name}".strip())
    roles = image.items[0].inputs
    for role in roles:
        write_inputs(Phases(scratch / "read" / role), {item.name: item.inputs[role] for item in image.items})

    bar.set_description(f"predicting {image.name}".strip())
    phases = Phases(scratch / "made")
    made = {
        item.name: [Draft(phases, Path(item.name, name), item.region.shape, item.geometry) for name in RESULTS]
        for item in image.items
    }
    for item in image.items:
        volumes = {role: store.open_image(Phases(scratch / "read" / role).draft / item.name) for role in roles}
        _predict(predictor, predictor.inputs(volumes, item.inputs["raw"]), made[item.name][0], options, bar)

    bar.set_description(f"segmenting {image.name}".strip())
    segment_images(
        phases, predictor.task, {prediction.path: segmentation for prediction, segmentation in made.values()}
    )
    back = Resampling.by([1 / ratio for ratio in roles["raw"].resampling.ratio])
    predictions, segmentations = (
        Stack(image, draft, {image.position_of(item): made[item.name][number].path for item in image.items}, back)
        for number, draft in enumerate(drafts)
    )
    write_predictions(predictions)
    return write_segmentations(phases, predictor.task, [segmentations], options.join_sections)


def _predict(predictor: ImagePredictor, inputs: Inputs, prediction: Draft, options: Options, bar: tqdm) -> None:
    """Write the prediction of one item, on the model's grid."""

    def predict_block(box: Box) -> None:
        values = predictor.predict(inputs, box, options.block, options.mirrors)
        prediction.write(box, values, lambda path: describe_prediction(path, predictor.task, predictor.clips))
        bar.update(box.size)

    in_threads(predict_block, prediction.blocks, blocks_in_flight(predictor.device.type))


def plan_new_data(predictor: ImagePredictor, dataset: ImageDataset) -> list[tuple[InspectedItem, PlannedItem]]:
    """Return each item of new data as its results are to be written, and as the model is to see it."""
    geometry = predictor.geometry
    if mismatched := predictor.arrays.keys() ^ dataset.arrays.keys():
        name = min(mismatched)
        if name in predictor.arrays:
            raise UserError(f'the model takes "{name}". Give --array {name} FILE.')
        raise UserError(f'the model takes no "{name}".')
    calibrated = bool(geometry.unit) or set(geometry.voxel_size) != {1}
    grid = Grid(geometry, predictor.channel_names, calibrated, "the model")
    hashes = HashCache(None)
    whole = inspect_dataset(NAME, dataset, Path(), hashes, Expected(geometry.axes, grid.channels))
    inspected, notes = cut_into_slices(NAME, dataset, whole, geometry.axes, hashes)
    notes = [note for note in notes if NO_VOXEL_SIZE not in note]
    items = []
    for item in inspected:
        comparable, note = _comparable(item, grid, told=bool(dataset.voxel_size))
        planned = plan_item(NAME, dataset, comparable, grid)
        raw = planned.inputs["raw"]
        if raw.channel_names != item.arrays["raw"].channel_names and any(raw.channel_names):
            notes.append(f"The model gets {Channels(raw.layout, raw.channel_names)}, as in its training.")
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
    raw = {"path": [arguments.input, *arguments.add_channel], "channels": arguments.channels}
    section = {"split": "predict", "raw": raw, "arrays": dict(arguments.array), "orientation": arguments.orientation}
    section |= {"axes": arguments.axes, "voxel_size": arguments.voxel_size, "unit": arguments.unit}
    dataset = validate_config(ImageDataset, section)
    given = {"block": arguments.block, "precision": arguments.precision, "join_sections": arguments.join_sections}
    settings = validate_config(PredictionConfig, given)
    options = Options(
        settings.block,
        arguments.mirrors,
        arguments.zarr_format or 3,
        arguments.overwrite,
        join_sections=settings.join_sections,
    )
    return apply(ImagePredictor(model, device, settings.precision), dataset, arguments.output, options)


class PythonCall(Interface):
    """The interface of a Python call, with settings as `params` and temporary files as the arrays that they hold."""

    has_config = False

    def format_key(self, key: str) -> str | None:
        """Return the parameter that a key stands for. A fault of an array has none, since its message names that."""
        name = key.partition("[")[0].rpartition(".")[2]
        return name if name in ("axes", "voxel_size", "output") else None

    def format_setting(self, name: str, value: str = "") -> str:
        """Return a parameter, with its value if one is given. In Python, the caller chooses the channels."""
        if name in ("channels", "add_channel"):
            return "an array of the model's channels"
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
