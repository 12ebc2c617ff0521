"""Times one peer on the volume in a file, and prints its CPU seconds for one call. It runs in the peers' environment.

drive.py VOLUME.npz RESULT.npy WORK [NUMBER...]
"""

import logging
import math
import sys
import time
import warnings

import numpy as np

SECONDS = 20


def descriptors(volume, downsample):
    from lsd_lite import get_lsds

    sigma, voxel_size = (float(volume["sigma"]),) * 3, volume["voxel_size"].tolist()
    return lambda: get_lsds(volume["labels"], sigma, voxel_size, downsample=downsample)


def distances(volume):
    from dacapo.experiments.tasks.predictors import DistancePredictor
    from funlib.geometry import Coordinate

    predictor = DistancePredictor(["class"], scale_factor=1, mask_distances=False)
    return lambda: predictor.process(volume["inside"], Coordinate(volume["voxel_size"]))[0]


def samples(volume, elastic, downsample):
    import gunpowder as gp
    from funlib.persistence import Array
    from lsd.train.gp import AddLocalShapeDescriptor

    names = ("RAW", "LABELS", "KNOWN", "EDGES", "KNOWN_EDGES", "WEIGHTS", "LSDS", "KNOWN_LSDS")
    raw, labels, known, edges, known_edges, weights, lsds, known_lsds = keys = list(map(gp.ArrayKey, names))
    size, sigma = gp.Coordinate(volume["voxel_size"]), float(volume["sigma"])
    request = gp.BatchRequest()
    for key in keys:
        request.add(key, size * gp.Coordinate(volume["input" if key == raw else "output"]))

    arrays = {raw: volume["raw"], labels: volume["labels"], known: np.ones(volume["labels"].shape, np.uint8)}
    sources = tuple(gp.ArraySource(key, Array(a, voxel_size=size), key == raw) for key, a in arrays.items())
    # The padding leaves room for the descriptors' context around a rotated patch.
    reach = (volume["output"] / 2 + 3 * sigma / volume["voxel_size"]) * ([1, 1.42, 1.42] if elastic else 1)
    padding = size * gp.Coordinate(np.ceil(reach))
    steps = [gp.MergeProvider(), gp.Normalize(raw), gp.Pad(raw, None), gp.Pad(labels, padding), gp.Pad(known, padding)]
    steps += [gp.RandomLocation(mask=known, min_masked=0.5)]
    steps += [gp.ElasticAugment((4, 40, 40), (0, 2, 2), (0, math.pi / 2), subsample=8)] * elastic
    steps += [
        gp.SimpleAugment(transpose_only=(1, 2)),
        gp.IntensityAugment(raw, 0.9, 1.1, -0.1, 0.1, z_section_wise=True),
        gp.GrowBoundary(labels, only_xy=True),
        AddLocalShapeDescriptor(labels, lsds, known_lsds, sigma=sigma, downsample=downsample),
        gp.AddAffinities(np.eye(3, dtype=int).tolist(), labels, edges, labels_mask=known, affinities_mask=known_edges),
        gp.BalanceLabels(edges, weights, known_edges),
    ]
    pipeline = sum(steps, sources)
    pipeline.setup()
    pipeline.request_batch(request)
    return lambda: pipeline.request_batch(request)[known].data


def main(file, result_file, work, *numbers):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    call = {"descriptors": descriptors, "distances": distances, "samples": samples}[work]
    once, calls = call(dict(np.load(file)), *map(int, numbers)), 0
    start = time.process_time()
    while time.process_time() - start < SECONDS:
        result, calls = once(), calls + 1
    print((time.process_time() - start) / calls)
    np.save(result_file, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
