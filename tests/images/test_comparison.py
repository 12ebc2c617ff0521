import numpy as np
from PIL import Image

from voxmill.images.comparison import Section, paint_matches, wrong_objects
from voxmill.images.plots import save_panels
from voxmill.metrics.instances import KINDS
from voxmill.report.panels import read_layout


def stripes(*ids):
    return np.kron([ids], np.ones((8, 8), np.uint64)).astype(np.uint64)


def middles(image):
    return image[4, 4::8]


def section(truth, predicted, known=None):
    known = np.ones(truth.shape, bool) if known is None else known != 0
    return Section(np.full((*truth.shape, 3), 0.5), {"": predicted}, {"": truth}, {"": predicted}, known)


def is_red(colour):
    return colour[0] > 2 * max(colour[1:])


def test_matches_share_a_colour_whatever_their_ids_and_all_else_is_red():
    truth = stripes(1, 2, 0, 3, 0, 0, 0, 0)
    predicted = stripes(2**60, 1, 0, 0, 0, 2, 0, 9)
    result, labels = map(middles, paint_matches(section(truth, predicted, known=stripes(1, 1, 1, 1, 1, 1, 1, 0))))
    np.testing.assert_array_equal(result[:2], labels[:2])
    assert np.abs(result[0] - result[1]).max() > 0.1
    assert np.flatnonzero(list(map(is_red, labels))).tolist() == [3]
    assert np.flatnonzero(list(map(is_red, result))).tolist() == [5]
    assert np.ptp(result[7]) == 0


def test_each_wrong_object_is_marked_whole_and_no_right_one():
    truth = stripes(1, 1, 1, 2, 2, 2, 3, 4, 5, 6, 0)
    predicted = stripes(1, 1, 0, 2, 3, 4, 5, 5, 5, 0, 6)
    kinds = [("right", *KINDS)[number] for number in middles(wrong_objects(section(truth, predicted)))]
    assert kinds == [*["right"] * 3, *["split"] * 3, *["merged"] * 3, "missed", "false"]


def test_a_picture_knows_where_its_panels_lie(tmp_path):
    colours = {"rot": (1, 0, 0), "grün": (0, 1, 0)}
    rows = [[(name, np.full((20, width, 3), colours[name], float)) for name in ("rot", "grün")] for width in (30, 10)]
    save_panels(tmp_path / "a.png", rows, ["first", "second"], 2, "title", explanation="青", dpi=130)
    with Image.open(tmp_path / "a.png") as picture:
        layout = read_layout(picture)
        for row, aspect in zip(layout.rows, (1.5, 0.5), strict=True):
            for panel in row.panels:
                pixels = np.asarray(picture.convert("RGB").crop(panel.box))
                assert abs(pixels.shape[1] / pixels.shape[0] - aspect) < 0.02
                assert (pixels[3:-3, 3:-3] == 255 * np.array(colours[panel.title])).all()
    assert layout.caption == "青"
