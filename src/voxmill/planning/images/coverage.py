"""What labels cover where `annotated` says that they are partial. That takes reading them, once."""

import json
from typing import Any, NamedTuple

import numpy as np

from voxmill.config.images.datasets import Annotating
from voxmill.planning.identity import Identities
from voxmill.planning.images.headers import VOXELS_COMPARED_AT_ONCE, Header
from voxmill.targets.coverage import profiles_of, section_axis, thickness
from voxmill.targets.labels import labelled_voxels
from voxmill.volumes.box import Box, halve_to_fit
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.layout import Layout
from voxmill.volumes.readers.stored import decoding

# The background around each annotated object, as a share of its width and at least in voxels.
RIM_SHARE, LEAST_RIM, MOST_RIM = 0.25, 2, 32
# Objects that are outlined in no more sections than this are not taken to end there.
OUTLINED_IN_SECTIONS = 2


class Coverage(NamedTuple):
    """Where the labelled voxels of one array lie, in its file's voxels."""

    profiles: list[list[int]]
    """For each axis, how many each plane across it has."""
    runs: int
    """How often a row enters an object."""

    @property
    def voxels(self) -> int:
        return sum(self.profiles[0])


def read_coverage(header: Header, layout: Layout, source: Annotating, identities: Identities) -> Coverage:
    options, origin = source.options(), header.origin
    assert origin

    def count() -> str:
        profiles, runs = [np.zeros(side, np.int64) for side in layout.shape], 0
        with origin.open() as stored, decoding(origin.files[0]):
            for box in Box.of(layout.shape).blocks(halve_to_fit(layout.shape, VOXELS_COMPARED_AT_ONCE)):
                values = layout.read(stored.data, box)
                inside = labelled_voxels(values, options)
                entered = inside[..., 1:] & (values[..., 1:] != values[..., :-1])
                runs += int(inside[..., 0].sum() + entered.sum())
                for profile, span, counts in zip(profiles, box.index[1:], profiles_of(inside)):
                    profile[span] += counts
        return json.dumps([[profile.tolist() for profile in profiles], runs])

    question = f"coverage of {header.identity} as {layout.stored_axes} with {options}"
    return Coverage(*json.loads(identities.fact(header.stored, question, count)))


def mask_options(annotated: str | None, coverage: Coverage | None, geometry: Geometry) -> dict[str, Any]:
    """Return the options by which a mask is made of partial labels. `geometry` is that of their file's voxels."""
    if annotated not in ("sections", "objects") or not coverage:
        return {}
    options: dict[str, Any] = {}
    profiles = [np.array(profile) for profile in coverage.profiles]
    if geometry.ndim == 3:
        axis = 0 if "t" in geometry.axes else section_axis(profiles)
        if annotated == "sections" or thickness(profiles[axis]) <= OUTLINED_IN_SECTIONS:
            options |= {"section_axis": axis, "sections": np.flatnonzero(profiles[axis]).tolist()}
    if annotated == "objects":
        voxels = np.clip(round(RIM_SHARE * coverage.voxels / coverage.runs), LEAST_RIM, MOST_RIM)
        options |= {"rim": float(voxels * geometry.voxel_size[-1]), "spacing": list(geometry.spacing)}
    return options
