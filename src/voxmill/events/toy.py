"""A toy neutrino telescope: sensors on a grid count the light of tracks and showers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxmill.errors import UserError
from voxmill.events.expressions import as_condition, compute
from voxmill.io.formats.hdf5 import writing_hdf5

# Lengths are in spacings of the sensors, and times in what light takes for one.
SHAPES = {"xyz": (8, 8, 12), "zt": (12, 20)}
COLUMNS = ("event_id", "is_track", "energy", "dir_x", "dir_y", "dir_z")
# The array of the hits, its columns, and about how many hits an event has.
HITS = "hits"
HIT_COLUMNS = ("pos_x", "pos_y", "pos_z", "time", "charge")
USUAL_HITS = 160
# A photon that follows the last one on its sensor within this time adds to the same hit.
MERGING_TIME = 2
# The events in one chunk of the file, which are generated together.
CHUNK = 64
# The points along a track or shower that emit its light.
SPOTS = 8
# The distance over which light falls by a factor of e.
ABSORPTION = 1.5
BRIGHTNESS = 1.5
# The mean number of stray photons for each sensor and event.
NOISE = 0.02
# The most events that are drawn for each that passes a cut.
MOST_TRIES = 1000


def write_events(path: Path, count: int, seed: int, where: str | None = None) -> None:
    """Write `count` events as OrcaSong would: an array of images for each of `SHAPES`, their hits, and a table `y`.

    With `where`, all of them meet that condition.
    """
    rng = np.random.default_rng([seed, count, *(where or "").encode()])
    with writing_hdf5(path) as file:
        for first in range(0, count, CHUNK):
            arrays = _simulate(_truths_that_pass(first + np.arange(min(CHUNK, count - first)), where, rng), rng)
            arrays[f"{HITS}_indices"]["index"] += len(file.get(HITS, ()))
            for name, values in arrays.items():
                if name not in file:
                    shape = values.shape[1:]
                    chunks = (CHUNK * USUAL_HITS if name == HITS else CHUNK, *shape)
                    file.create_dataset(
                        name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=chunks, compression=1
                    )
                start = len(file[name])
                file[name].resize(start + len(values), axis=0)
                file[name][start:] = values


def _draw_truths(ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    is_track = rng.random(len(ids)) < 0.5
    energy = 10 ** rng.uniform(0.5, 2, len(ids))
    direction = rng.standard_normal((len(ids), 3))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    return _table(COLUMNS, [ids, is_track.astype(np.int8), energy, *direction.T])


def _truths_that_pass(ids: np.ndarray, where: str | None, rng: np.random.Generator) -> np.ndarray:
    """Return the truths of events with those ids. Each is drawn again until it meets the condition."""
    truths = _draw_truths(ids, rng)
    if not where:
        return truths
    for _ in range(MOST_TRIES):
        fails = ~as_condition(compute(where, {name: truths[name] for name in COLUMNS}))
        if not fails.any():
            return truths
        truths[fails] = _draw_truths(ids[fails], rng)
    raise UserError(f'too few of the toy\'s events meet "{where}". Loosen it, and leave event_id out of it.')


def _simulate(truths: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate the light of events with those truths, and return their images, hits and truths by array name."""
    count = len(truths)
    is_track = truths["is_track"] == 1
    energy = truths["energy"]
    direction = np.stack([truths[f"dir_{axis}"] for axis in "xyz"], axis=1)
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

    binned = {"xyz": list(sensors[sensor].T), "zt": [sensors[sensor, 2], time]}
    images = {}
    for name, shape in SHAPES.items():
        edges = [np.arange(side + 1) for side in (count, *shape)]
        images[name] = np.histogramdd([event, *binned[name]], edges)[0].astype(np.uint16)

    event, sensor, time, charge = _merge_photons(event, sensor, time)
    hits = _table(HIT_COLUMNS, [values.astype(np.float32) for values in (*sensors[sensor].T, time, charge)])
    lengths = np.bincount(event, minlength=count)
    indices = _table(("index", "n_items"), [lengths.cumsum() - lengths, lengths])
    return images | {"y": truths, HITS: hits, f"{HITS}_indices": indices}


def _merge_photons(event: np.ndarray, sensor: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each hit's event, its sensor, the time of its first photon, and the number of its photons."""
    order = np.lexsort([time, sensor, event])
    event, sensor, time = event[order], sensor[order], time[order]
    starts_a_hit = (np.diff(event) != 0) | (np.diff(sensor) != 0) | (np.diff(time) > MERGING_TIME)
    firsts = np.flatnonzero(np.append(True, starts_a_hit))
    return event[firsts], sensor[firsts], time[firsts], np.diff(firsts, append=len(event))


def _table(names: Sequence[str], columns: Sequence[np.ndarray]) -> np.ndarray:
    return np.rec.fromarrays(list(columns), [(name, values.dtype) for name, values in zip(names, columns)])
