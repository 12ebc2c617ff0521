"""Pictures as the report's page takes them: cut into their panels, and embedded as data URLs."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from voxmill.report.panels import PictureLayout, read_layout

WEBP_QUALITY = 85
# From 0 to 6. The default of 4 takes three times as long, for pictures that are a few per cent smaller.
WEBP_EFFORT = 2
LONGEST_SIDE = 8000
MOST_COLUMNS = 4
# A panel is wide if its width is more than this many times its height.
WIDE = 2


class EmbeddedPanel(NamedTuple):
    """One image of the page."""

    title: str
    source: str
    aspect: float
    """Its width over its height."""


class EmbeddedRow(NamedTuple):
    """Panels that stand side by side where there is room."""

    caption: str
    panels: list[EmbeddedPanel]

    @property
    def columns(self) -> int:
        """How many panels stand side by side on a wide screen. Wide ones need more room, or they would be too low."""
        aspect = self.panels[0].aspect
        if aspect > WIDE:
            return 1 if aspect > WIDE**2 else 2
        return len(self.panels) if len(self.panels) <= MOST_COLUMNS else MOST_COLUMNS - 1


class EmbeddedFigure(NamedTuple):
    """A picture with its caption and its legend."""

    caption: str
    rows: list[EmbeddedRow]
    legend: dict[str, str]
    is_whole: bool = False
    """Whether it could not be cut into panels, and so scrolls sideways on a narrow screen."""


def embed_picture(file: Path, default_caption: str = "") -> EmbeddedFigure | None:
    """Return a stored PNG as a figure, or `None` if there is no such file."""
    if not file.exists():
        return None
    with Image.open(file) as opened:
        layout = read_layout(opened) or PictureLayout(default_caption, [])
        picture = opened.convert("RGB")
    if not layout.rows:
        return EmbeddedFigure(layout.caption, [EmbeddedRow("", [_as_panel("", picture)])], {}, is_whole=True)
    rows = []
    for row in layout.rows:
        panels = [_as_panel(place.title, picture.crop(place.box)) for place in row.panels]
        rows.append(EmbeddedRow(row.caption, panels))
    return EmbeddedFigure(layout.caption, rows, layout.legend)


def embed_animation(file: Path) -> EmbeddedFigure | None:
    """Return a stored animation of tracks as a figure, or `None` if there is no such file."""
    if not file.exists():
        return None
    caption = (
        "The first frames as a film. On the left, each track has a colour, its id and a tail, which forks where it "
        "divides. On the right is the network's output."
    )
    panel = EmbeddedPanel("", data_url(file.read_bytes(), "webp"), aspect=2)
    return EmbeddedFigure(caption, [EmbeddedRow("", [panel])], {}, is_whole=True)


def embed_charts(charts: dict[str, bytes], caption: str, legend: dict[str, str]) -> EmbeddedFigure:
    """Return charts, given as PNGs by their titles, as a figure."""
    panels = [EmbeddedPanel(title, data_url(chart, "png"), aspect=1.25) for title, chart in charts.items()]
    return EmbeddedFigure(caption, [EmbeddedRow("", panels)], legend)


def data_url(content: bytes, image_format: str) -> str:
    """Return the URL that holds an image file's content."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _as_panel(title: str, image: Image.Image) -> EmbeddedPanel:
    """Return an image as WebP, in which micrographs are far smaller."""
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    content = io.BytesIO()
    image.save(content, "webp", quality=WEBP_QUALITY, method=WEBP_EFFORT)
    return EmbeddedPanel(title, data_url(content.getvalue(), "webp"), image.width / image.height)
