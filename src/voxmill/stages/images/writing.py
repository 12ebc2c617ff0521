"""Images that several jobs write, a block each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxmill.errors import DamagedResult
from voxmill.planning.jobs import SCALE_PHASE
from voxmill.stages.steps import Phases
from voxmill.volumes import store
from voxmill.volumes.blocks import blocks, coarser_scales
from voxmill.volumes.box import Box, Point
from voxmill.volumes.completeness import check_complete, read_metadata
from voxmill.volumes.geometry import Geometry


@dataclass(frozen=True)
class Draft:
    """An image at `name` in the stage's draft. Its first block gives it its channels and type."""

    phases: Phases
    name: Path
    shape: Point
    geometry: Geometry
    zarr_format: int = 3

    @property
    def path(self) -> Path:
        return self.phases.draft / self.name

    @property
    def blocks(self) -> list[Box]:
        return blocks(self.shape, self.geometry.axes)

    def write(self, box: Box, values: np.ndarray, describe: Callable[[Path], object] | None = None) -> None:
        def create(path: Path) -> None:
            shape = values.shape[: -len(self.shape)] + self.shape
            store.create_image(path, shape, values.dtype, self.geometry, self.zarr_format)
            if describe:
                describe(path)

        for group in reversed(self.name.parents):
            self.phases.require(self.phases.draft / group, lambda path: store.create_group(path, self.zarr_format))
        self.phases.require(self.path, create)
        store.open_image(self.path, "r+").write(box, values)


def fill_scales(phases: Phases, drafts: Sequence[Draft]) -> None:
    """Complete the images. Each scale is a step, since a block is made of several of the scale before."""
    scales = [coarser_scales(draft.shape, draft.geometry) for draft in drafts]
    for level in range(1, max(map(len, scales)) + 1):
        wanted = [
            (draft.path, level, box)
            for draft, own in zip(drafts, scales)
            for scale in own[level - 1 : level]
            for box in blocks(scale.shape, draft.geometry.axes)
        ]
        phases.each(SCALE_PHASE.format(level), wanted, lambda block: store.fill_scale(*block))
    check_drafts(drafts)


def check_drafts(drafts: Iterable[Draft]) -> None:
    """Raise `DamagedResult` if a block has been lost since it was written, which may have been days ago."""
    for draft in drafts:
        for group in draft.name.parents:
            if not read_metadata(draft.phases.draft / group):
                raise DamagedResult(draft.phases.draft / group)
        check_complete(draft.path)
