"""`voxmill export`: a model as ONNX, or as a bioimage.io package around that. Neither holds the decoder."""

import importlib.util
import json
import logging
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from voxmill.errors import UserError, format_shape
from voxmill.files import atomic_write
from voxmill.images.phantom import tissue
from voxmill.images.predict import ImagePredictor
from voxmill.images.standalone_model import StandaloneModel
from voxmill.models.receptive_field import halo_of
from voxmill.pipeline.hashing import hash_file
from voxmill.training.saved_model import SavedModel
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import OME_NAMES
from voxmill.volumes.volume import Volume

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
OPSET = 18
SPECIFICATION = "0.5.12"
# The most by which the exported model's prediction may differ from voxmill's own.
TOLERANCE = 1e-3
LEAST_SIDE = 3
TILE_SIDE = 47


def export_model(model: SavedModel, output: Path) -> str:
    """Write a model in the format that the output's ending says, and return what the file cannot hold."""
    if output.suffix.lower() not in (".onnx", ".zip"):
        raise UserError(f"{output}: its ending says no format. Use .onnx, or .zip for a bioimage.io package.")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(f"Exporting needs voxmill's extra `export`. Run `pip install {' '.join(missing)}`.")
    predictor = ImagePredictor(model, torch.device("cpu"))
    _check_exportable(predictor)
    with atomic_write(output) as partial, tempfile.TemporaryDirectory() as folder:
        if output.suffix.lower() == ".onnx":
            _write_onnx(predictor, partial)
        else:
            _write_package(predictor, Path(folder), output.stem)
            with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(Path(folder).iterdir()):
                    archive.write(file, file.name)
    return _limits(predictor)


def _check_exportable(predictor: ImagePredictor) -> None:
    way_out = "Apply it with `voxmill predict` or `voxmill.load`."
    if "t" in predictor.geometry.axes:
        raise UserError(f"A model for videos cannot be exported, since it works frame by frame and in clips. {way_out}")
    if predictor.mean is not None:
        raise UserError(f"This model subtracts a mean image, so it takes only images of one size. {way_out}")
    if predictor.receptive_field.step is None or predictor.receptive_field.context is None:
        raise UserError(
            f"This model does not say which sizes it takes. Train it with model.step and model.context. Or: {way_out}"
        )


def _limits(predictor: ImagePredictor) -> str:
    """Return what an export leaves to the program that runs it."""
    geometry = predictor.geometry
    size = f"voxels of {format_shape(geometry.voxel_size)} {geometry.unit}" if geometry.unit else "the training's scale"
    lines = [
        f"It gives the network's prediction, with the channels: {'; '.join(predictor.task.channel_names(geometry))}.",
        "It holds no decoder, so it makes no objects or regions of those.",
        f"It resamples nothing, so give it images at {size}.",
    ]
    if predictor.normalisation.scaling:
        lines.append("It scales each input by its own intensities, so give it whole images, or large tiles.")
    return "\n".join(lines)


def _example(predictor: ImagePredictor, shape: tuple[int, ...], seed: int) -> dict[str, np.ndarray]:
    """Return generated tissue as each of the model's inputs, with a batch axis. No user's data go into an export."""
    normalisation = predictor.normalisation
    arrays = {}
    for name, channels in ({"raw": len(normalisation.mean)} | predictor.arrays).items():
        # Generating much tissue takes long, so a tile of it is repeated.
        tiles = np.stack([tissue((TILE_SIDE,) * len(shape), seed + channel)[0] for channel in range(channels)])
        values = np.pad(tiles, [(0, 0), *((0, side) for side in shape)], "wrap")[Box.of(shape).index].astype(np.float32)
        if name != "raw" or not normalisation.scaling:
            values = (values - values.mean()) / values.std()
        if name == "raw" and not normalisation.scaling:
            values = (values.T * normalisation.std + normalisation.mean).T
        arrays[name] = np.ascontiguousarray(values[None], np.float32)
    return arrays


def _own_prediction(predictor: ImagePredictor, arrays: dict[str, np.ndarray]) -> np.ndarray:
    volumes = {name: Volume.of(values[0], predictor.geometry) for name, values in arrays.items()}
    return predictor.predict(predictor.inputs(volumes), volumes["raw"].box, block=None, mirrors=False)[None]


def _write_onnx(predictor: ImagePredictor, file: Path, standardises: bool = True) -> None:
    """Write the model, and try it on another size. Unless it `standardises`, the caller subtracts and divides."""
    import onnxruntime

    normalisation = predictor.normalisation
    channels = len(normalisation.mean)
    mean, std = (normalisation.mean, normalisation.std) if standardises else ([0.0] * channels, [1.0] * channels)
    field = predictor.receptive_field
    activate = predictor.inference.activate
    module = StandaloneModel(predictor.model, activate, field, list(predictor.arrays), normalisation.scaling, mean, std)
    axes = predictor.geometry.axes
    step = np.array(field.step)
    traced = _example(predictor, tuple((2 * step + 3 + 2 * np.arange(len(axes))).tolist()), seed=0)
    batches = tuple(torch.from_numpy(np.concatenate([values, values])) for values in traced.values())
    free = {0: "batch"} | dict(enumerate(axes, start=2))
    shapes = (free, tuple(free for _ in predictor.arrays)) if predictor.arrays else (free,)
    try:
        with _quietly():
            program = torch.onnx.export(
                module.eval(),
                batches,
                input_names=list(traced),
                output_names=["prediction"],
                opset_version=OPSET,
                dynamic_shapes=shapes,
                verbose=False,
            )
            assert program
            program.model.metadata_props["voxmill"] = json.dumps(_facts(predictor))
            # The exporter notes where each operator came from, with the paths of this machine.
            for node in program.model.graph.all_nodes():
                node.metadata_props.clear()
            program.save(file, external_data=False)
        tried = _example(predictor, tuple((3 * step + 8 + 5 * np.arange(len(axes))).tolist()), seed=1)
        given = tried if standardises else tried | {"raw": normalisation.apply(tried["raw"][0], len(axes))[None]}
        (exported,) = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"]).run(None, given)
    except UserError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot export this model for images of any size ({cause}).") from None
    if not np.allclose(exported, _own_prediction(predictor, tried), TOLERANCE, TOLERANCE):
        raise UserError("The exported model predicts other values than this one does, so it was not written.")


def _skip_mirrored_halo(file: Path, halo: Sequence[int]) -> None:
    """Let an ONNX model take off a halo that is only the image's mirror image, and give the output one again.

    Some programs pad a whole image like that, and others do not. Both are to get the prediction of the image itself.
    """
    import onnx
    from onnx.helper import make_node

    model = onnx.load(file)
    graph = model.graph
    before: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        """Add a node in front of the network, and return the name of its result. Numbers become constants."""
        names = [given if isinstance(given, str) else add("Constant", value_ints=given) for given in inputs]
        before.append(make_node(operator, names, [f"halo_{len(before)}"], **attributes))
        return before[-1].output[0]

    axes = list(range(2, 2 + len(halo)))
    is_mirrored = add("Identity", [1])
    for axis, width in zip(axes, halo):
        first_side = (0, width), (2 * width - 1, width - 1)
        last_side = (-width, np.iinfo(np.int64).max), (-width - 1, -2 * width - 1)
        for border, mirror in (first_side, last_side) if width else ():
            outside = add("Slice", "raw", border[:1], border[1:], [axis])
            inside = add("Slice", "raw", mirror[:1], mirror[1:], [axis], [-1])
            are_equal = add("Cast", add("Equal", outside, inside), to=onnx.TensorProto.INT64)
            is_mirrored = add("Mul", is_mirrored, add("ReduceMin", are_equal, keepdims=0))
    widths = add("Mul", is_mirrored, halo)
    stops = add("Sub", add("Shape", "raw", start=2), widths)
    renamed = {tensor.name: add("Slice", tensor.name, widths, stops, axes) for tensor in graph.input}
    renamed["prediction"] = "prediction_without_halo"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    padding = [renamed["prediction"], add("Concat", widths, widths, axis=0), "", add("Identity", axes)]
    nodes = [*before, *graph.node, make_node("Pad", padding, ["prediction"], mode="edge")]
    graph.ClearField("node")
    graph.node.extend(nodes)
    # These shapes were inferred from the size of the inputs, which is now another.
    graph.ClearField("value_info")
    onnx.save(model, file)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what the exporter says of its own workings."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _facts(predictor: ImagePredictor) -> dict[str, Any]:
    """Return what a program needs to make sense of the prediction."""
    geometry = predictor.geometry
    return {
        "axes": geometry.axes,
        "voxel_size": list(geometry.voxel_size),
        "unit": geometry.unit,
        "channels": predictor.task.channel_names(geometry),
        "task": predictor.task.model_dump(mode="json", exclude_none=True),
    }


def _write_package(predictor: ImagePredictor, folder: Path, name: str) -> None:
    """Write the files of a bioimage.io package into a folder."""
    normalisation = predictor.normalisation
    geometry = predictor.geometry
    field = predictor.receptive_field
    halo = (halo_of(field) + field.margin).tolist()
    # The specification has a fixed normalisation, but not the scaling of each image that may come before it.
    _write_onnx(predictor, folder / "model.onnx", standardises=bool(normalisation.scaling))
    _skip_mirrored_halo(folder / "model.onnx", halo)
    least = tuple(2 * length + LEAST_SIDE for length in halo)
    example = _example(predictor, least, seed=2)
    example["prediction"] = _own_prediction(predictor, example)
    for tensor, values in example.items():
        np.save(folder / f"test_{tensor}.npy", values)
    (folder / "README.md").write_text(_readme(predictor, name), encoding="utf-8")

    def file(file_name: str) -> dict[str, str]:
        return {"source": file_name, "sha256": hash_file(folder / file_name)}

    def tensor_of(tensor: str, channel_names: list[str], sizes: list[dict[str, Any]]) -> dict[str, Any]:
        unit = {"unit": OME_NAMES[geometry.unit]} if geometry.unit else {}
        space = [
            {"type": "space", "id": axis, "scale": float(length), **unit, **size}
            for axis, length, size in zip(geometry.axes, geometry.voxel_size, sizes)
        ]
        axes = [{"type": "batch"}, {"type": "channel", "channel_names": channel_names}, *space]
        return {"id": tensor, "axes": axes, "data": {"type": "float32"}, "test_tensor": file(f"test_{tensor}.npy")}

    def numbered(tensor: str) -> list[str]:
        return [f"{tensor}_{number}" for number in range(example[tensor].shape[1])]

    like_raw = [{"size": {"tensor_id": "raw", "axis_id": axis}} for axis in geometry.axes]
    free = [{"size": {"min": side, "step": 1}} for side in least]
    raw = tensor_of("raw", list(predictor.channel_names) if all(predictor.channel_names) else numbered("raw"), free)
    if not normalisation.scaling:
        fixed = {"axis": "channel", "mean": normalisation.mean, "std": [value or 1 for value in normalisation.std]}
        raw["preprocessing"] = [{"id": "fixed_zero_mean_unit_variance", "kwargs": fixed}]
    with_halo = [size | ({"halo": length} if length else {}) for size, length in zip(like_raw, halo)]
    description = {
        "type": "model",
        "format_version": SPECIFICATION,
        "name": f"voxmill {predictor.task.kind} in {geometry.ndim}D",
        "description": f"A network for the task {predictor.task.kind}, trained with voxmill. It holds no decoder.",
        "documentation": file("README.md"),
        "inputs": [raw, *(tensor_of(array, numbered(array), like_raw) for array in predictor.arrays)],
        "outputs": [tensor_of("prediction", predictor.task.channel_names(geometry), with_halo)],
        "weights": {"onnx": file("model.onnx") | {"opset_version": OPSET}},
        "config": {"voxmill": _facts(predictor)},
    }
    (folder / "rdf.yaml").write_text(yaml.safe_dump(description, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _readme(predictor: ImagePredictor, name: str) -> str:
    return (
        f"# {name}\n\nThis network was trained with voxmill. It takes intensities as they were recorded.\n\n"
        f"{_limits(predictor)}\n\nThe settings of its task and decoder are in `rdf.yaml`, under `config.voxmill`.\n\n"
        "## Validation\n\nThe test tensors are generated tissue, and voxmill's own prediction for it. They show that "
        "the package runs as it should, and say nothing of its accuracy. Check that on labelled images of your own.\n"
    )
