"""The table of the file formats that voxmill reads, with a module for each.

To add a format, write a module with the functions of `Reader`, and give it a line in `FORMATS`. A module is imported
only when a file needs it, since each format's library takes its time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, cast

from voxmill.errors import UserError
from voxmill.io.outlines import Outline
from voxmill.io.stored import Request, StoredArray


class Reader(Protocol):
    """What the module of a format offers. Which of these it needs depends on what the format holds."""

    open_array: Callable[[Request], AbstractContextManager[StoredArray]]
    """For images: open one array, and tell what the file states of it. A reader guesses nothing."""
    find_images: Callable[[Path, str], list[str]]
    """For several images: return the names of those that a name, a pattern or no name at all stands for."""
    read_outlines: Callable[[Path], list[Outline]]
    """For outlines: return all those of a file."""


class Format(NamedTuple):
    """A file format."""

    name: str
    module: str
    endings: tuple[str, ...]
    holds: Literal["one image", "several images", "outlines"]
    extra: str = ""
    """The extra of voxmill that installs its library, if not everyone has that."""

    def reader(self) -> Reader:
        """Import the format's module."""
        try:
            return cast(Reader, import_module(f"{__name__}.{self.module}"))
        except ModuleNotFoundError as error:
            if not self.extra:
                raise
            raise UserError(
                f"reading {self.name} needs the package {error.name}, of voxmill's extra `{self.extra}`. "
                f"Run `pip install {error.name}`."
            ) from None


FORMATS = (
    Format("TIFF", "tiff", (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".svs", ".ndpi", ".qptiff"), "several images"),
    Format("an OME companion file", "tiff", (".ome",), "several images"),
    Format("PNG, JPEG or BMP", "pictures", (".png", ".jpg", ".jpeg", ".bmp"), "one image"),
    Format("ND2", "nikon", (".nd2",), "several images"),
    Format("CZI", "zeiss", (".czi",), "several images"),
    Format("LIF", "leica", (".lif",), "several images"),
    Format("Zarr", "zarr_stores", (".zarr",), "several images"),
    Format("N5", "n5", (".n5",), "several images", extra="n5"),
    Format("HDF5", "hdf5", (".h5", ".hdf5", ".hdf"), "several images"),
    Format("Imaris", "imaris", (".ims",), "one image"),
    Format("BigDataViewer", "bigdataviewer", (".xml",), "several images"),
    Format("MATLAB", "matlab", (".mat",), "several images"),
    Format("MRC", "mrc", (".mrc", ".mrcs", ".rec", ".map", ".st"), "one image"),
    Format("NIfTI", "nifti", (".nii", ".nii.gz"), "one image"),
    Format("NumPy", "npy", (".npy",), "one image"),
    Format("ImageJ's ROIs", "imagej_rois", (".roi", ".zip"), "outlines"),
    Format("GeoJSON", "geojson", (".geojson", ".geojson.gz", ".json"), "outlines"),
)
BY_ENDING = {ending: file_format for file_format in FORMATS for ending in file_format.endings}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


def extension(path: Path) -> str:
    """Return the ending that names a file's format, in lower case.

    >>> extension(Path("case.1.NII.gz")), extension(Path("case.1.tif"))
    ('.nii.gz', '.tif')
    """
    with_compression = "".join(path.suffixes[-2:]).lower()
    return with_compression if with_compression in BY_ENDING else path.suffix.lower()


def is_store(path: Path) -> bool:
    """Return whether a folder is a Zarr or an N5, by its ending or by its metadata.

    napari leaves a Zarr's metadata in folders that are none, so one that holds image files does not count.
    """
    if not path.is_dir():
        return False
    if extension(path) in (".zarr", ".n5"):
        return True
    if not any((path / name).exists() for name in _ZARR_METADATA):
        return False
    return not any(extension(entry) in BY_ENDING.keys() - {".json", ".xml"} for entry in path.iterdir())


def format_of(file: Path) -> Format:
    """Return the format of a file or a store."""
    if extension(file) != ".n5" and is_store(file):
        return BY_ENDING[".zarr"]
    if extension(file) not in BY_ENDING:
        raise UserError(f"{file} is in no format that voxmill reads. Convert it to one of: {', '.join(BY_ENDING)}.")
    return BY_ENDING[extension(file)]
