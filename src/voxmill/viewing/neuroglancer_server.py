"""`voxmill view`: serving results to neuroglancer in a browser, on this machine alone."""

import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError
from voxmill.viewing.layers import (
    Layer,
    VolumeArray,
    choose_image,
    contrast_limits,
    find_results,
    result_layers,
    run_at,
    snapshot_layers,
)
from voxmill.volumes.geometry import Geometry, convert

LOOPBACK = "127.0.0.1"
# neuroglancer has no other types.
TYPES = ("uint8", "uint16", "uint32", "uint64", "float32")
SHADER = """#uicontrol invlerp contrast(range=[{low}, {high}])
void main() {{ {emit} }}"""
GREY = "emitGrayscale(contrast(getDataValue({0})));"
COLOURED = "emitRGB(vec3({0}));"
WINDOW_PIXELS = 600


def serve(path: Path, image: str | None, port: int) -> None:
    """Print an address for each dataset at a path, and for a run's snapshots. Serve them until Ctrl-C."""
    scenes = dict(_scenes(path, image))
    if not scenes:
        cause = "has no results to show" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {cause}. Name a .zarr that `voxmill predict` wrote, a run's folder or an experiment's."
        )
    try:
        import neuroglancer
    except ModuleNotFoundError:
        raise UserError("Viewing needs voxmill's extra `view`. Run `pip install neuroglancer`.") from None
    neuroglancer.set_server_bind_address(LOOPBACK, port)
    try:
        viewers = {title: _viewer(neuroglancer, layers) for title, layers in scenes.items()}
    except OSError as error:
        raise UserError(f"Port {port} cannot be used ({error.strerror}). Give another with --port.") from None
    for title, viewer in viewers.items():
        print(f"{title}:\n  {viewer.get_viewer_url()}")
    print("Open an address in a browser on this machine. Ctrl-C ends the server.", flush=True)
    try:
        threading.Event().wait()
    finally:
        neuroglancer.stop()


def _scenes(path: Path, image: str | None) -> Iterator[tuple[str, list[Layer]]]:
    """Yield the title and the layers of each view."""
    faults = []
    results = find_results(path)
    for dataset, store in results.items():
        try:
            group, count = choose_image(store, image)
        except UserError as error:
            faults.append(error)
            continue
        others = f", {group.relative_to(store)} (one of {count:,} images; --image names another)" if count > 1 else ""
        yield dataset + others, result_layers(group)
    if faults and len(faults) == len(results):
        raise faults[0]
    if run := run_at(path):
        iterations, layers = snapshot_layers(run)
        if layers:
            yield f"snapshots, along the axis i (iterations {', '.join(map(str, iterations))})", layers


def _viewer(neuroglancer: Any, layers: list[Layer]) -> Any:
    viewer = neuroglancer.Viewer()
    lowest = layers[0].scales[0]
    geometry = lowest.geometry
    space = [axis for axis in "xyz" if axis in geometry.axes]
    with viewer.txn() as state:
        state.dimensions = _space(neuroglancer, lowest.geometry)
        state.display_dimensions = space
        state.position = (
            np.divide(geometry.offset, geometry.voxel_size) + np.floor_divide(lowest.shape, 2) + 0.5
        ).tolist()
        state.cross_section_scale = min(max(lowest.shape[-2:]) / WINDOW_PIXELS, 2)
        state.layout = "xy" if len(space) == 2 else "4panel"
        state.show_axis_lines = False
        for layer in layers:
            for name, shown in _neuroglancer_layers(neuroglancer, layer):
                state.layers.append(name=name, layer=shown, visible=layer.is_visible)
    return viewer


def _space(neuroglancer: Any, geometry: Geometry, has_channels: bool = False) -> Any:
    """Return the coordinate space of an array. A length without a unit stays without."""
    names = list(geometry.axes)
    is_length = [axis in "zyx" and bool(geometry.unit) for axis in names]
    in_nm = convert(geometry.voxel_size, geometry.unit, "nm")
    scales = np.where(is_length, in_nm, geometry.voxel_size).tolist()
    units = ["nm" if own else "" for own in is_length]
    if has_channels:
        names, scales, units = ["c^", *names], [1, *scales], ["", *units]
    return neuroglancer.CoordinateSpace(names=names, scales=scales, units=units)


def _neuroglancer_layers(neuroglancer: Any, layer: Layer) -> Iterator[tuple[str, Any]]:
    """Yield an image with all its channels, of which the first three are its colours, or each channel of ids."""
    volume = layer.scales[0]
    geometry = volume.geometry
    count = volume.channel_shape[0] if volume.channel_shape else 1

    def source(array: VolumeArray, kind: str) -> Any:
        if array.dtype.name not in TYPES:
            array.dtype = np.dtype(np.uint64 if layer.has_ids else np.float32)
        has_channels = array.ndim > geometry.ndim
        # voxmill's offset is that of the first voxel's centre, which is half a voxel from its corner.
        corner = np.divide(geometry.offset, geometry.voxel_size) - 0.5
        matrix = np.eye(array.ndim, array.ndim + 1)
        matrix[-geometry.ndim :, -1] = np.where([axis in "zyx" for axis in geometry.axes], corner, corner + 0.5)
        space = _space(neuroglancer, geometry, has_channels)
        local = neuroglancer.LocalVolume(array, space, volume_type=kind)
        transform = neuroglancer.CoordinateSpaceTransform(output_dimensions=space, matrix=matrix)
        return neuroglancer.LayerDataSource(url=local, transform=transform)

    if layer.has_ids:
        for channel, name in enumerate(layer.channel_names if count > 1 and layer.channel_names else range(count)):
            shown = neuroglancer.SegmentationLayer(source=source(VolumeArray(volume, channel), "segmentation"))
            yield f"{layer.name} {name}" if count > 1 else layer.name, shown
        return
    low, high = contrast_limits(volume)
    if np.dtype(volume.data.dtype).kind == "u":
        low, high = math.floor(low), math.ceil(high)
    colours = [f"contrast(getDataValue({channel}))" if channel < count else "0.0" for channel in range(3)]
    emit = COLOURED.format(", ".join(colours)) if count > 1 else GREY.format("0" if volume.channel_shape else "")
    shader = SHADER.format(low=low, high=high, emit=emit)
    opacity = 1 if layer.name == "raw" else 0.5
    yield (
        layer.name,
        neuroglancer.ImageLayer(source=source(VolumeArray(volume), "image"), shader=shader, opacity=opacity),
    )
