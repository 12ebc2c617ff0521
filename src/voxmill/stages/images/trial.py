"""One batch through the model before training: it shows how the output lies on the input, and what does not fit."""

import numpy as np
from torch import Tensor

from voxmill.errors import UserError, error_prefix, format_shape
from voxmill.models.footprint import ReceptiveField, Scale, measure_scales, spatial_shape
from voxmill.models.network import BoundModel, evaluating
from voxmill.planning.images.wiring import check_predictable
from voxmill.stages.images.work import ImageContext
from voxmill.stages.network import check_inputs, check_names
from voxmill.volumes.box import Point


def probe_model(
    context: ImageContext, network: BoundModel, tensors: dict[str, Tensor]
) -> tuple[ReceptiveField, dict[str, Scale]]:
    """Its footprint, and the voxel lengths of those results that are images and go into snapshots."""
    settings, training, geometry = context.settings.model, context.settings.training, context.run.geometry
    patch, ndim = tuple(tensors["raw"].shape[2:]), geometry.ndim
    check_inputs(network.binding, tensors)
    check_predictable(network.binding.names, context.run.datasets)
    with (
        evaluating(network.model),
        error_prefix(f"with a raw of {format_shape(tensors['raw'].shape)} (see training.patch)"),
    ):
        results = network(tensors)
    _check_results(context, results, tensors)
    wanted = ["output", *training.snapshot_activations, *training.snapshot_gradients]

    def shapes(sides: Point) -> dict[str, Point]:
        with evaluating(network.model):
            found = network({name: t.new_zeros(*t.shape[:-ndim], *sides) for name, t in tensors.items()})
        return {name: spatial_shape(found[name], ndim) for name in wanted}

    scales, output = measure_scales(shapes, patch), spatial_shape(results["output"], ndim)
    if settings.output_voxel_size:
        scale = tuple(np.divide(settings.output_voxel_size, geometry.voxel_size).round(6).tolist())
        scales |= {name: scale for name in wanted if results[name] is results["output"]}
    if "output" not in scales:
        raise UserError(
            f"model.output_voxel_size: the model makes {format_shape(output)} voxels of {format_shape(patch)}, and takes no other size "
            f"that would show whether it crops or pools. Give the size here: {list(geometry.voxel_size)} if it crops."
        )
    step = tuple(settings.step) if settings.step else _stated(network, "step", 1, ndim)
    reach = tuple(settings.context) if settings.context else _stated(network, "context", 0, ndim)
    return ReceptiveField.of(patch, output, scales["output"], step, reach), scales


def _stated(network: BoundModel, name: str, least: int, ndim: int) -> Point | None:
    """An attribute of that name may be something else, such as a counter. So it must have a number for each axis."""
    value = getattr(network.model, name, None)
    sides = tuple(value) if isinstance(value, tuple | list) else ()
    return sides if len(sides) == ndim and all(isinstance(side, int) and side >= least for side in sides) else None


def _check_results(context: ImageContext, results: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    output, target = results["output"], tensors["target"]
    channels = context.settings.task.channel_names(context.run.geometry)
    if output.ndim != target.ndim or output.shape[:2] != (len(target), len(channels)) or not output.is_floating_point():
        raise UserError(
            f"model: its output is {format_shape(output.shape)} of {output.dtype}, and the task needs {len(channels)} channels "
            f"of floats: {', '.join(channels)}. Return them as one tensor, and name that in model.output."
        )
    check_names(context.settings.training, results, tensors)
