"""What labels cover where `annotated` says that they are partial. That takes reading them, once."""

import json
from typing import Any, NamedTuple

import numpy as np

from voxmill.config.images.datasets import AnnotatingSource
from voxmill.planning.identity import HashCache
from voxmill.planning.images.headers import VOXELS_COMPARED_AT_ONCE, Header
from voxmill.targets.coverage import profiles_of, section_axis, thickness
from voxmill.targets.labels import labelled_voxels
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.layout import Layout
from voxmill.volumes.readers.stored import wrap_read_errors

# Objects that are outlined in no more sections than this are not taken to end there.
OUTLINED_IN_SECTIONS = 2


class Coverage(NamedTuple):
    """Where the labelled voxels of one array lie, in its file's voxels."""

    profiles: list[list[int]]
    """For each axis, how many each plane across it has."""

    @property
    def voxels(self) -> int:
        return sum(self.profiles[0])


def read_coverage(header: Header, layout: Layout, source: AnnotatingSource, hashes: HashCache) -> Coverage:
    options, origin = source.options(), header.origin
    assert origin

    def count() -> str:
        profiles = [np.zeros(side, np.int64) for side in layout.shape]
        with origin.open() as stored, wrap_read_errors(origin.files[0]):
            for box in Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE)):
                inside = labelled_voxels(layout.read(stored.data, box), options)
                if origin.places:
                    inside[~np.isin(range(box.start[0], box.stop[0]), origin.places)] = False
                for profile, span, counts in zip(profiles, box.index[1:], profiles_of(inside)):
                    profile[span] += counts
        return json.dumps([profile.tolist() for profile in profiles])

    question = f"coverage of {header.identity} as {layout.stored_axes} with {options}"
    return Coverage(json.loads(hashes.fact(header.stored, question, count)))


def annotated_sections(annotated: str | None, coverage: Coverage | None, axes: str) -> dict[str, Any]:
    """Return the axis and the numbers of the annotated sections in the file, or nothing if all sections count."""
    if annotated not in ("sections", "objects") or not coverage or len(axes) == 2:
        return {}
    profiles = [np.array(profile) for profile in coverage.profiles]
    axis = 0 if "t" in axes else section_axis(profiles)
    if annotated == "objects" and "t" not in axes and thickness(profiles[axis]) > OUTLINED_IN_SECTIONS:
        return {}
    return {"section_axis": axis, "sections": np.flatnonzero(profiles[axis]).tolist()}
