"""Pictures that know their own panels, so that the report can lay those out anew for a screen of any width.

A picture stays one PNG, which any viewer shows. Its caption, its legend and the places of its panels are text in it.
"""

from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.transforms import BboxBase
from PIL import Image
from pydantic import TypeAdapter

from voxmill.files import atomic_write

PNG_KEY = "voxmill layout"


@dataclass(frozen=True)
class PanelPlace:
    """A panel's title, and where it lies in its picture."""

    title: str
    box: tuple[int, int, int, int]
    """Its left, top, right and bottom edge, in pixels from the top left corner."""

    @staticmethod
    def of(title: str, box: BboxBase, figure: Figure) -> "PanelPlace":
        """Return the place of a box of matplotlib's, which counts from the bottom."""
        height = int(figure.bbox.height)
        left = round(box.x0)
        top = max(height - round(box.y1), 0)
        return PanelPlace(title, (left, top, left + max(int(box.width), 1), top + max(int(box.height), 1)))


@dataclass(frozen=True)
class PanelRow:
    """Panels that belong together, such as the views of one image."""

    caption: str
    panels: list[PanelPlace]


@dataclass(frozen=True)
class PictureLayout:
    """What a picture shows, and where. One without rows can only be shown whole."""

    caption: str
    rows: list[PanelRow]
    legend: dict[str, str] = field(default_factory=dict)
    """Colours by name, each as `#rrggbb`."""


_ADAPTER = TypeAdapter(PictureLayout)


def save_figure(path: Path, figure: Figure, layout: PictureLayout) -> None:
    """Save a figure as a PNG that holds its layout."""
    metadata = {PNG_KEY: _ADAPTER.dump_json(layout).decode()}
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi="figure", metadata=metadata, pil_kwargs={"compress_level": 3})


def read_layout(picture: Image.Image) -> PictureLayout | None:
    """Return the layout that a picture holds. Those of voxmill 0.1 have none."""
    return _ADAPTER.validate_json(picture.info[PNG_KEY]) if PNG_KEY in picture.info else None
