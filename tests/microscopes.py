"""Files as microscopes and their programs write them, made after each format's specification."""

import gzip
import json
import struct
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import tifffile
import zarr


def write_czi(path, tiles, channel_names=(), compression=0):
    """`tiles` are pairs of a place, such as {"X": 0, "Y": 0, "C": 1}, and a plane of uint16. Voxels are 0.5 µm."""

    def segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    def compressed(plane):
        content = plane.astype("<u2").tobytes()
        if compression == 6:
            return bytes([3, 1, 1]) + imagecodecs.zstd_encode(content[0::2] + content[1::2])
        return imagecodecs.zstd_encode(content) if compression == 5 else content

    content = bytearray(32 + 512)
    entries = []
    for place, plane in tiles:
        # A tile of a coarser scale covers more than it stores.
        zoom = place.get("zoom", 1)
        sides = {"X": plane.shape[1], "Y": plane.shape[0]}
        axes = [axis for axis in "XYZCTSM" if axis in place]
        entry = struct.pack("<2siqiiBB4si", b"DV", 1, len(content), 0, compression, zoom > 1, 0, b"", len(axes))
        for axis in axes:
            stored = sides.get(axis, 1)
            entry += struct.pack(
                "<4siifi", axis.encode(), place[axis], stored * (zoom if axis in sides else 1), 0, stored
            )
        entries.append(entry)
        data = compressed(plane)
        content += segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entry.ljust(240, b"\0") + data)
    directory_at = len(content)
    content += segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    channels = "".join(f'<Channel Name="{name}"/>' for name in channel_names)
    distances = "".join(f'<Distance Id="{axis}"><Value>5e-7</Value></Distance>' for axis in "XYZ")
    metadata = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels></Dimensions></Image>"
        f"</Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    header = struct.pack("<iiii16s16siqqiq", 1, 0, 0, 0, b"", b"", 0, directory_at, len(content), 0, 0)
    content += segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(metadata), 0) + metadata)
    content[: 32 + 512] = segment(b"ZISRAWFILE", header.ljust(512, b"\0"))
    Path(path).write_bytes(content)


def write_lif(path, series):
    """`series` has arrays of uint16 by name, with the axes tile, z, c, y, x. Voxels are 2×0.5×0.5 µm."""
    elements = ""
    blocks = b""
    for number, (name, values) in enumerate(series.items()):
        strides = dict(zip("mzcyx", values.strides))
        sides = dict(zip("mzcyx", values.shape))
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1"'
            f' Unit="" LUTName="{colour}" IsLUTInverted="0" BytesInc="{channel * strides["c"]}" BitInc="0"/>'
            for channel, colour in enumerate(["Blue", "Green", "Red"][: sides["c"]])
        )
        dimensions = "".join(
            f'<DimensionDescription DimID="{id_}" NumberOfElements="{sides[axis]}" Origin="0" Unit="m" BitInc="0"'
            f' Length="{(sides[axis] - 1) * step}" BytesInc="{strides[axis]}"/>'
            for axis, id_, step in [("x", 1, 5e-7), ("y", 2, 5e-7), ("z", 3, 2e-6), ("m", 10, 1)]
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
            f"{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{values.nbytes}" MemoryBlockID="MemBlock_{number}"/><Children/></Element>'
        )
        id_text = f"MemBlock_{number}".encode("utf-16-le")
        blocks += struct.pack("<IIBQBI", 0x70, 14 + len(id_text), 0x2A, values.nbytes, 0x2A, len(id_text) // 2)
        blocks += id_text + values.tobytes()
    xml = (
        f'<LMSDataContainerHeader Version="2"><Element Name="project"><Data><Experiment/></Data><Children>{elements}'
        "</Children></Element></LMSDataContainerHeader>"
    ).encode("utf-16-le")
    Path(path).write_bytes(struct.pack("<IIBI", 0x70, 5 + len(xml), 0x2A, len(xml) // 2) + xml + blocks)


def write_imaris(path, values, voxel_size, channel_names):
    """`values` have the axes t, c, z, y, x."""

    def describe(group, **attributes):
        for name, value in attributes.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(path, "w") as file:
        for level in (0, 1):
            for time, channel in np.ndindex(values.shape[:2]):
                volume = values[time, channel, :, :: level + 1, :: level + 1]
                group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
                group["Data"] = np.pad(volume, [(0, -side % 16) for side in volume.shape])
                describe(group, **{f"ImageSize{axis}": side for axis, side in zip("ZYX", volume.shape)})
        image = file.create_group("DataSetInfo/Image")
        describe(image, Unit="um")
        for number, (side, size) in enumerate(zip(values.shape[::-1], voxel_size[::-1])):
            describe(image, **{f"ExtMin{number}": 10, f"ExtMax{number}": 10 + side * size})
        for channel, name in enumerate(channel_names):
            describe(file.create_group(f"DataSetInfo/Channel {channel}"), Name=name)
        file["Thumbnail/Data"] = np.zeros((256, 1024), np.uint8)


def write_bigdataviewer(path, values, voxel_size, channel_names):
    """`values` are uint16, with the axes tile, t, c, z, y, x. `path` is that of the XML file."""
    setups = ""
    with h5py.File(Path(path).with_suffix(".h5"), "w") as file:
        for setup, (tile, channel) in enumerate(np.ndindex(len(values), len(channel_names))):
            file[f"s{setup:02}/resolutions"] = np.array([[1.0, 1, 1], [2, 2, 1]])
            for time, volume in enumerate(values[tile, :, channel]):
                file[f"t{time:05}/s{setup:02}/0/cells"] = volume.view(np.int16)
                file[f"t{time:05}/s{setup:02}/1/cells"] = volume.view(np.int16)[:, ::2, ::2]
            setups += (
                f"<ViewSetup><id>{setup}</id><voxelSize><unit>micrometer</unit>"
                f"<size>{' '.join(map(str, voxel_size[::-1]))}</size></voxelSize>"
                f"<attributes><channel>{channel}</channel><tile>{tile}</tile></attributes></ViewSetup>"
            )
    names = "".join(f"<Channel><id>{id_}</id><name>{name}</name></Channel>" for id_, name in enumerate(channel_names))
    Path(path).write_text(
        f'<SpimData><SequenceDescription><ImageLoader format="bdv.hdf5"><hdf5 type="relative">{Path(path).stem}.h5'
        f'</hdf5></ImageLoader><ViewSetups>{setups}<Attributes name="channel">{names}</Attributes></ViewSetups>'
        "</SequenceDescription></SpimData>"
    )


def write_matlab_73(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file.create_dataset(name, data=values.T).attrs["MATLAB_class"] = np.bytes_(values.dtype.name)
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_n5(folder, values, **attributes):
    """A dataset of a single block. N5 lists the fastest axis first, and is big-endian."""
    sides = values.shape[::-1]
    block = Path(folder, *["0"] * values.ndim)
    block.parent.mkdir(parents=True)
    header = struct.pack(f">HH{values.ndim}I", 0, values.ndim, *sides)
    block.write_bytes(header + gzip.compress(values.astype(values.dtype.newbyteorder(">")).tobytes()))
    layout = {"dimensions": sides, "blockSize": sides, "dataType": values.dtype.name, "compression": {"type": "gzip"}}
    Path(folder, "attributes.json").write_text(json.dumps(layout | attributes))


def write_ome_zarr(path, values, axes, channel_names=()):
    """Version 0.4 with two scales, and voxels of 0.5 µm."""
    group = zarr.open_group(path, mode="a", zarr_format=2)
    datasets = []
    for level in (0, 1):
        group.create_array(str(level), data=np.ascontiguousarray(values[..., :: level + 1, :: level + 1]))
        scale = [0.5 * (level + 1) if axis in "yx" else 0.5 for axis in axes]
        datasets.append({"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    described = [{"name": axis} | kinds.get(axis, {"type": "space", "unit": "micrometer"}) for axis in axes]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": described, "datasets": datasets}]
    group.attrs["omero"] = {"channels": [{"label": name} for name in channel_names]}


def write_plate(path, wells):
    """`wells` has the 2D image of each well's only field, by a path such as A/1."""
    plate = zarr.open_group(path, mode="a", zarr_format=2)
    plate.attrs["plate"] = {"wells": [{"path": well} for well in wells]}
    for well, values in wells.items():
        plate.require_group(well).attrs["well"] = {"images": [{"path": "0"}]}
        write_ome_zarr(Path(path, well, "0"), values, "yx")


def write_ome_set(folder, volume):
    """A TIFF for each section, with the metadata in a companion file. Voxels are 2×0.5×0.5 µm."""
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    Path(folder).mkdir()
    planes = ""
    for z, section in enumerate(volume):
        pointer = f'{start} UUID="urn:uuid:{z}"><BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:9"/></OME>'
        tifffile.imwrite(Path(folder, f"z{z}.ome.tif"), section, description=pointer, metadata=None)
        planes += f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
    sides = " ".join(f'Size{axis}="{side}"' for axis, side in zip("TCZYX", (1, 1, *volume.shape)))
    Path(folder, "all.companion.ome").write_text(
        f'{start} UUID="urn:uuid:9"><Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" {sides} '
        f'PhysicalSizeX="0.5" PhysicalSizeY="0.5" PhysicalSizeZ="2"><Channel Name="DAPI"/>'
        f"{planes}</Pixels></Image></OME>"
    )


def write_hyperstack(path, values, axes, channel_names=()):
    """An OME-TIFF with voxels of 2×0.5×0.5 µm."""
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    names = {"Channel": {"Name": list(channel_names)}} if channel_names else {}
    metadata = {"axes": axes.upper()} | sizes | names
    tifffile.imwrite(path, values, ome=True, photometric="minisblack", compression="zlib", metadata=metadata)
