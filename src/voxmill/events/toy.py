"""A toy neutrino telescope: sensors on a grid count the light of tracks and showers."""

from pathlib import Path

import numpy as np

from voxmill.io.formats.hdf5 import writing_hdf5

# Lengths are in spacings of the sensors, and times in what light takes for one.
SHAPES = {"xyz": (8, 8, 12), "zt": (12, 20)}
COLUMNS = ("event_id", "is_track", "energy", "dir_x", "dir_y", "dir_z")
# The events in one chunk of the file, which are generated together.
CHUNK = 64
# The points along a track or shower that emit its light.
SPOTS = 8
# The distance over which light falls by a factor of e.
ABSORPTION = 1.5
BRIGHTNESS = 1.5
# The mean number of stray photons for each sensor and event.
NOISE = 0.02


def write_events(path: Path, count: int, seed: int) -> None:
    """Write `count` events as OrcaSong would: an array of images for each of `SHAPES`, and the table `y`."""
    rng = np.random.default_rng([seed, count])
    with writing_hdf5(path) as file:
        for first in range(0, count, CHUNK):
            for name, values in _events(first, min(CHUNK, count - first), rng).items():
                if name not in file:
                    shape = values.shape[1:]
                    file.create_dataset(name, (count, *shape), values.dtype, chunks=values.shape, compression=1)
                file[name][first : first + len(values)] = values


def _events(first: int, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate `count` events with ids from `first`, and return their images and their truths by array name."""
    is_track = rng.random(count) < 0.5
    energy = 10 ** rng.uniform(0.5, 2, count)
    direction = rng.standard_normal((count, 3))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    middle = (np.array(SHAPES["xyz"]) - 1) * rng.uniform(0.25, 0.75, (count, 3))
    along = np.where(is_track, 1.5 * energy**0.35, 0.5)[:, None] * np.linspace(0, 1, SPOTS)
    spots = middle[:, None] + (along - along[:, -1:] / 2)[..., None] * direction[:, None]

    sensors = np.indices(SHAPES["xyz"]).reshape(3, -1).T
    rays = (sensors - spots[:, :, None]).astype(np.float32)
    distance = np.sqrt(np.einsum("nsdk,nsdk->nsd", rays, rays))
    forward = np.exp(1.5 * np.einsum("nsdk,nk->nsd", rays, direction.astype(np.float32)) / distance)
    light = BRIGHTNESS * energy[:, None, None] / SPOTS * forward * np.exp(-distance / ABSORPTION) / (distance**2 + 1)

    photons = rng.poisson(light)
    event, spot, sensor = (np.repeat(index, photons[photons > 0]) for index in photons.nonzero())
    time = 1 + along[event, spot] + 1.3 * distance[event, spot, sensor] + rng.normal(0, 0.3, len(event))
    stray = rng.poisson(NOISE * count * len(sensors))
    event = np.append(event, rng.integers(count, size=stray))
    sensor = np.append(sensor, rng.integers(len(sensors), size=stray))
    time = np.append(time, rng.uniform(0, SHAPES["zt"][1], stray))

    columns: list[np.ndarray] = [first + np.arange(count), is_track.astype(np.int8), energy, *direction.T]
    truths = np.rec.fromarrays(columns, [(name, values.dtype) for name, values in zip(COLUMNS, columns)])
    hits = {"xyz": list(sensors[sensor].T), "zt": [sensors[sensor, 2], time]}
    images = {}
    for name, shape in SHAPES.items():
        edges = [np.arange(side + 1) for side in (count, *shape)]
        images[name] = np.histogramdd([event, *hits[name]], edges)[0].astype(np.uint16)
    return images | {"y": truths}
