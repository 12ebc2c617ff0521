"""The tracks of a video, in motion."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from voxmill.decoding.table import measure_objects
from voxmill.files import atomic_write
from voxmill.report.panels import colour, paint, stretched, tint
from voxmill.report.pictures import LARGEST_SIDE, views_of
from voxmill.tasks import ImageTask, Segmentation
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

MOST_FRAMES, TAIL, MILLISECONDS = 48, 10, 300
SIDE, HEADING, MARGIN = 560, 22, 4
Trails = Mapping[int, list[tuple[int, float, float]]]


def draw_animation(path: Path, task: ImageTask, raw: Volume, prediction: Volume, found: Segmentation) -> None:
    """The first frames: each track with its tail, which forks where it divides, beside the task's first view."""
    plane = raw.box.centre([1, *(min(side, LARGEST_SIDE) for side in raw.shape[1:])])
    boxes = [plane.shift([frame - plane.start[0], 0, 0]) for frame in range(min(raw.shape[0], MOST_FRAMES))]
    # One stretch for all, or the frames would flicker.
    greys = np.split(stretched(np.concatenate([_read_plane(raw, box) for box in boxes], axis=1)), len(boxes))
    zoom = SIDE / max(plane.shape)
    size, on_screen = [round(zoom * side) for side in plane.shape[:0:-1]], Geometry("yx", (zoom, zoom), (zoom / 2,) * 2)
    trails: Trails = defaultdict(list)
    pictures = []
    for frame, (box, grey) in enumerate(zip(boxes, greys)):
        ids = _read_plane(found.volume, box).max(axis=0)
        name, view = next(iter(views_of(task, _read_plane(prediction, box), raw.geometry).items()))
        left, right = (
            Image.fromarray((255 * v).astype(np.uint8)).resize(size) for v in (paint(grey, ids), colour(view))
        )
        for id_, _, _, y, x, *_ in measure_objects(ids, on_screen):
            trail = trails[int(id_)]
            trail += [*([] if trail else trails[found.parents.get(int(id_), 0)]), (frame, x, y)]
            del trail[:-TAIL]
        _draw_trails(left, trails, frame)
        pictures.append(_side_by_side({f"tracks, frame {frame + round(raw.geometry.offset[0])}": left, name: right}))
    with atomic_write(path) as partial:
        pictures[0].save(partial, "WEBP", save_all=True, append_images=pictures[1:], duration=MILLISECONDS, quality=75)


def _draw_trails(picture: Image.Image, trails: Trails, frame: int) -> None:
    pen = ImageDraw.Draw(picture)
    for id_, trail in trails.items():
        if trail and trail[-1][0] == frame:
            points = [(x, y) for _, x, y in trail]
            pen.line(points, "black", width=4)
            pen.line(points, tuple((255 * tint(np.array(id_, np.uint64))).astype(int)), width=2)
            pen.text(points[-1], f" {id_}", "white", anchor="lb", font_size=12, stroke_width=1, stroke_fill="black")


def _side_by_side(panels: dict[str, Image.Image]) -> Image.Image:
    width, height = next(iter(panels.values())).size
    picture = Image.new("RGB", (len(panels) * (width + MARGIN) - MARGIN, height + HEADING), "white")
    for number, (title, panel) in enumerate(panels.items()):
        picture.paste(panel, (number * (width + MARGIN), HEADING))
        ImageDraw.Draw(picture).text((number * (width + MARGIN) + 2, 3), title, "black", font_size=14)
    return picture


def _read_plane(volume: Volume, box: Box) -> np.ndarray:
    return volume.read(box).reshape(-1, *box.shape[1:])
