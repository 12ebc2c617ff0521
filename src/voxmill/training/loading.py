"""Batches in order, from this process or from workers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from voxmill.sampling.batch import Batch


def load(source: Any, iterations: range, workers: int) -> Iterable[Batch]:
    """`source[iteration]` for each iteration. The loader gets a generator so that it draws from no global one."""
    return DataLoader(
        source,
        batch_size=None,
        sampler=iterations,
        num_workers=workers,
        collate_fn=_as_it_is,
        generator=torch.Generator(),
    )


def _as_it_is(batch: Any) -> Batch:
    return batch
