"""Reading outlines from GeoJSON, with the classes, kinds and planes that QuPath gives them."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import UserError
from voxmill.io.outlines import UNCLASSIFIED, Outline

LARGEST_FILE = 2**30


def read_outlines(file: Path) -> list[Outline]:
    """Return the outlines of a collection of features, of a list of them, or of a single one."""
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as opened:
            text = opened.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise UserError(f"{file} is larger than the limit of {LARGEST_FILE // 2**20} MiB. Export fewer objects.")
        content = json.loads(text)
        features = content if isinstance(content, list) else content.get("features", [content])
        return [outline for number, feature in enumerate(features, start=1) for outline in _outlines(number, feature)]
    except (AttributeError, EOFError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} is no GeoJSON of outlines ({type(error).__name__}: {error}). In QuPath, save them with "
            "File > Export objects as GeoJSON."
        ) from None


def _outlines(number: int, feature: dict[str, Any]) -> Iterator[Outline]:
    """Yield the outline of a feature, and that of its nucleus if it is a cell."""
    properties = feature.get("properties") or {}
    geometry = feature["geometry"] if feature["type"] == "Feature" else feature
    # QuPath leaves out the plane of what lies in the first.
    plane = geometry.get("plane", {})
    common = {
        "name": str(properties.get("name") or f"number {number}"),
        "class_name": _class_name(properties.get("classification")),
        "section": int(plane.get("z", 0)),
        "frame": int(plane.get("t", 0)),
    }
    kind = properties.get("objectType") or properties.get("object_type") or ""
    yield Outline(rings=_rings(geometry), kind=str(kind), **common)  # type: ignore[arg-type]
    if nucleus := feature.get("nucleusGeometry"):
        yield Outline(rings=_rings(nucleus), kind="nucleus", only_by_kind=True, **common)  # type: ignore[arg-type]


def _class_name(classification: Any) -> str:
    """Return a class as QuPath shows it. One that is derived from others has several names."""
    if not isinstance(classification, dict):
        return str(classification or UNCLASSIFIED)
    return str(classification.get("name") or ": ".join(classification.get("names", ())) or UNCLASSIFIED)


def _rings(geometry: dict[str, Any]) -> list[np.ndarray]:
    """Return the closed polygons of a geometry, with y before x."""
    if geometry["type"] == "GeometryCollection":
        return [ring for part in geometry["geometries"] for ring in _rings(part)]
    if geometry["type"] not in ("Polygon", "MultiPolygon"):
        return []
    polygons = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
    rings = [np.array(ring, float)[:, [1, 0]] for polygon in polygons for ring in polygon]
    if not all(np.isfinite(ring).all() for ring in rings):
        raise ValueError("a coordinate is no finite number")
    return rings
