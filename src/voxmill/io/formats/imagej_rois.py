"""Reading ImageJ's regions of interest: one in a `.roi` file, or a set from the ROI Manager in a `.zip`."""

import re
import zipfile
from pathlib import Path

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from voxmill.errors import UserError
from voxmill.io.outlines import UNCLASSIFIED, Outline
from voxmill.io.stored import wrap_read_errors

_POLYGONS = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
# The limit of the bytes that a set unpacks to.
LARGEST_SET = 2**30
POINTS_ON_A_CORNER = 64
POINTS_BETWEEN_KNOTS = 16


def read_outlines(file: Path) -> list[Outline]:
    """Return the outlines of a file. The number of a ROI's group is its class."""
    with wrap_read_errors(file):
        contents = _unpack(file) if file.suffix.lower() == ".zip" else {file.stem: file.read_bytes()}
        return [_outline(name, ImagejRoi.frombytes(content)) for name, content in contents.items()]


def _unpack(file: Path) -> dict[str, bytes]:
    """Return the ROIs of a set by name, without what macOS adds to an archive."""
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.roi$", member.filename)]
        if not members and archive.infolist():
            raise UserError(f"{file} holds no ROI of ImageJ's. Unpack it, and name the files.")
        if sum(member.file_size for member in members) > LARGEST_SET:
            raise UserError(f"{file} unpacks to more than the limit of {LARGEST_SET // 2**20} MiB. Split the image.")
        return {member.filename.removesuffix(".roi"): archive.read(member) for member in members}


def _outline(name: str, roi: ImagejRoi) -> Outline:
    # The ROI Manager names a ROI by its slice, y and x, and older versions kept the slice nowhere else.
    by_name = re.fullmatch(r"(\d{4,})-\d{4,}-\d{4,}(-\d+)?", name)
    plane = roi.position or (int(by_name[1]) if by_name else 0)
    return Outline(
        name,
        [np.asarray(ring, float)[:, ::-1] for ring in _rings(roi) if len(ring)],
        str(roi.group) if roi.group else UNCLASSIFIED,
        section=roi.z_position - 1 if roi.z_position else None,
        frame=roi.t_position - 1 if roi.t_position else None,
        plane=plane - 1 if plane else None,
    )


def _rings(roi: ImagejRoi) -> list[np.ndarray]:
    """Return the closed polygons of a ROI, with x before y."""
    if roi.composite:
        return list(roi.coordinates(multi=True))
    if roi.roitype in _POLYGONS:
        corners = np.asarray(roi.coordinates(), float)
        return [_spline_through(corners) if roi.options & ROI_OPTIONS.SPLINE_FIT else corners]
    if roi.roitype not in (ROI_TYPE.RECT, ROI_TYPE.OVAL) or roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        return []
    corner = np.array([roi.xd, roi.yd] if roi.subpixelrect else [roi.left, roi.top], float)
    size = np.array([roi.widthd, roi.heightd] if roi.subpixelrect else [roi.right - roi.left, roi.bottom - roi.top])
    diameters = size if roi.roitype == ROI_TYPE.OVAL else np.minimum(size, roi.rounded_rect_arc_size)
    return [_rounded_rectangle(corner, size, diameters / 2)]


def _rounded_rectangle(corner: np.ndarray, size: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return a rectangle whose corners are quarters of an ellipse. With the largest radii, it is that ellipse."""
    arcs = []
    for quarter, side in enumerate([(1, 1), (-1, 1), (-1, -1), (1, -1)]):
        angles = np.linspace(quarter, quarter + 1, POINTS_ON_A_CORNER) * np.pi / 2
        centre = corner + size / 2 + (size / 2 - radii) * side
        arcs.append(centre + radii * np.column_stack([np.cos(angles), np.sin(angles)]))
    return np.concatenate(arcs)


def _spline_through(knots: np.ndarray) -> np.ndarray:
    """Return a closed cubic spline through the corners of a polygon, of which the file has only those."""
    from scipy.interpolate import CubicSpline

    closed = np.vstack([knots, knots[:1]])
    steps = np.sqrt(np.linalg.norm(np.diff(closed, axis=0), axis=1)).clip(min=1e-3)
    places = np.concatenate([[0], np.cumsum(steps)])
    spline = CubicSpline(places, closed, bc_type="periodic")
    return spline(np.linspace(0, places[-1], POINTS_BETWEEN_KNOTS * len(knots), endpoint=False))
