"""Slow, obvious versions of the targets, voxel by voxel, and random inputs for them."""

import itertools

import numpy as np
from hypothesis import strategies as st

IDS = np.array([0, 1, 7, 2**53 + 1, 2**53 + 2, 2**64 - 1], np.uint64)


def edges(labels, offsets, mask=None, foreground=None):
    """Affinities, and which of them are known."""
    mask = np.ones(labels.shape, bool) if mask is None else mask
    foreground = labels != 0 if foreground is None else foreground
    values, known = np.zeros((2, len(offsets), *labels.shape), int)
    for (channel, offset), p in itertools.product(enumerate(offsets), np.ndindex(labels.shape)):
        q = tuple(np.add(p, offset))
        if all(0 <= place < side for place, side in zip(q, labels.shape)) and mask[p] and mask[q]:
            known[channel, *p] = 1
            values[channel, *p] = labels[p] == labels[q] and foreground[p] and foreground[q]
    return values, known


def descriptors(labels, sigma, voxel_size):
    size, ndim = np.array(voxel_size, float), labels.ndim
    sigma = np.broadcast_to(sigma, ndim).astype(float)
    radius = (3 * sigma / size + 0.5).astype(int)
    total = np.prod([np.exp(-0.5 * (np.arange(-r, r + 1) * v / s) ** 2).sum() for r, v, s in zip(radius, size, sigma)])
    pairs = list(itertools.combinations(range(ndim), 2))
    result = np.zeros((2 * ndim + len(pairs) + 1, *labels.shape))
    for p in map(tuple, np.argwhere(labels != 0)):
        steps = np.argwhere(labels == labels[p]) - p
        d = steps[(np.abs(steps) <= radius).all(axis=1)] * size
        w = np.exp(-0.5 * ((d / sigma) ** 2).sum(axis=1)) / total
        mean = w @ d / w.sum()
        covariance = (d - mean).T * w @ (d - mean) / w.sum()
        v = np.maximum(covariance.diagonal(), 1e-5 * size**2)
        correlations = [0.5 + 0.5 * covariance[a, b] / np.sqrt(v[a] * v[b]) for a, b in pairs]
        result[:, *p] = [*(0.5 + 0.5 * mean / sigma), *(v / sigma**2), *correlations, w.sum()]
    return result.clip(0, 1)


def blobs(shape, rng):
    """Objects of a few voxels across, with specks, and with ids that no float or index survives."""
    coarse = rng.choice(IDS, [side // 3 + 1 for side in shape])
    labels = coarse[np.ix_(*(np.arange(side) // 3 for side in shape))]
    return np.where(rng.random(shape) < 0.1, rng.choice(IDS, shape), labels)


generators = st.integers(0, 2**32).map(np.random.default_rng)
shapes = st.lists(st.integers(1, 9), min_size=2, max_size=3).map(tuple)


def offset_lists(ndim):
    return st.lists(st.tuples(*[st.integers(-4, 4)] * ndim).filter(any), min_size=1, max_size=5, unique=True)


def voxel_sizes(ndim):
    return st.sampled_from([(4.0, 4.0, 4.0), (10.0, 4.0, 4.0), (4.0, 4.0, 5.0)]).map(lambda size: size[-ndim:])


def distances(labels, voxel_size, known=None):
    """To the nearest face between known voxels that differ; negative on label 0."""
    known = np.ones(labels.shape, bool) if known is None else known
    faces = []
    for p, step in itertools.product(np.ndindex(labels.shape), np.eye(labels.ndim, dtype=int)):
        q = tuple(p + step)
        if (np.array(q) < labels.shape).all() and known[p] and known[q] and labels[p] != labels[q]:
            faces.append(p + step / 2)
    return nearest(labels.shape, faces, voxel_size) * np.where(labels != 0, 1, -1)


def nearest(shape, sites, voxel_size):
    vectors = np.argwhere(np.ones(shape))[:, None] - np.reshape(sites, (1, -1, len(shape)))
    return np.linalg.norm(vectors * voxel_size, axis=-1).min(axis=1, initial=np.inf).reshape(shape)


def embedding_loss_by_loop(output, masks, dims, stds=(), ignore=None, ignored_as_background=False, empty=False):
    """Every voxel is sorted once for each instance. `masks` has a stack for each sample."""
    import torch

    lovasz = smoothness = seediness = 0 * output.sum()
    count = 0
    for number, (sample, stack) in enumerate(zip(output.flatten(2), masks)):
        embeddings, raw, seeds = sample[:dims], sample[dims:-1], sample[-1]
        known = torch.ones(len(seeds), dtype=bool) if ignore is None else ~ignore[number].flatten()
        stack = stack.flatten(1)
        present = [mask for mask in stack if mask.any()]
        if (present or empty) and (background := ~stack.any(0)).any():
            seediness = seediness + (seeds * known)[background].square().mean()
        for mask in present:
            count, own = count + 1, raw[:, mask]
            precision = torch.cat([(10 * own.exp()).mean(1), sample.new_tensor(stds) ** -2])
            offsets = embeddings - embeddings[:, mask].mean(1, keepdim=True)
            p = torch.exp(-0.5 * (precision[:, None] * offsets**2).sum(0))
            smoothness = smoothness + (own - own.mean(1, keepdim=True)).square().mean().nan_to_num() / len(present)
            seediness = seediness + (seeds[mask] - p[mask].detach()).square().mean()

            logits, truth = 2 * p - 1, mask.to(p.dtype)
            if ignore is not None and not ignored_as_background:
                logits, truth = logits[known], truth[known]
            errors, order = (1 - logits * (2 * truth - 1)).sort(descending=True)
            truth = truth[order]
            jaccard = 1 - (truth.sum() - truth.cumsum(0)) / (truth.sum() + (1 - truth).cumsum(0))
            lovasz = lovasz + errors.relu() @ jaccard.diff(prepend=jaccard.new_zeros(1))
    terms = {
        "lovasz": lovasz / max(count, 1),
        "smoothness": smoothness / len(output),
        "seediness": seediness / (count + 1),
    }
    return terms | {"loss": terms["lovasz"] + 10 * terms["smoothness"] + terms["seediness"]}


def clusters_by_loop(points, precisions, seediness, threshold, leftovers=0.3, recentre=0):
    """Each seed is set against every voxel."""
    ids, probabilities = np.zeros(len(seediness), int), []
    for seed in np.argsort(-seediness):
        if seediness[seed] >= threshold and not ids[seed]:
            taken = np.arange(len(ids)) == seed
            for _ in range(1 + recentre):
                centre, precision = points[:, taken].mean(axis=1, keepdims=True), precisions[:, taken].mean(axis=1)
                p = np.exp(-0.5 * precision @ (points - centre) ** 2)
                if not (taken := (ids == 0) & (p > 0.5)).any():
                    break
            else:
                probabilities.append(p)
                ids[taken] = len(probabilities)
    nearest = np.argmax([np.full(len(ids), leftovers), *probabilities], axis=0)
    return np.where(ids == 0, nearest, ids)
