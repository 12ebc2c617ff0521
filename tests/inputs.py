"""A dataset's files as planning sees them, without an experiment around them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from voxmill.config.validation import validate_config
from voxmill.errors import UserError
from voxmill.images.dataset_config import ImageDataset
from voxmill.images.discovery import Expected
from voxmill.images.inspection import inspect_dataset
from voxmill.images.slices import cut_into_slices
from voxmill.pipeline.hashing import HashCache
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry


class Image(NamedTuple):
    values: np.ndarray
    geometry: Geometry
    names: tuple[str, ...]


def inspected(raw, network=None, **settings):
    """With the axes of a `network`, the data are cut into its slices."""
    split = "train" if settings.keys() & {"labels", "classes"} else "predict"
    dataset = validate_config(ImageDataset, {"split": split, "raw": raw} | settings)
    hashes = HashCache(None)
    whole = inspect_dataset("new", dataset, Path(), hashes, Expected())
    return cut_into_slices("new", dataset, whole, network, hashes) if network else whole


def read_all(raw, role="raw", **settings):
    """One array of each item, by the item's name."""
    images = {}
    for item in inspected(raw, **settings).items:
        array = item.arrays[role]
        with array.header.origin.open() as stored:
            values = array.layout.read(stored.data, Box.of(array.layout.shape))
        images[item.name] = Image(values, item.geometry, array.channel_names)
    return images


def read(raw, **settings):
    (image,) = read_all(raw, **settings).values()
    return image


def refusal(raw, **settings):
    with pytest.raises(UserError) as caught:
        read_all(raw, **settings)
    return str(caught.value)
