"""The expansion of a compact batch, on the device, into the tensors that a model and a loss are promised."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from voxmill.sampling.batch import CLASS_WEIGHTS, TARGET_LEVELS, WEIGHT_BITS, Batch
from voxmill.training.copies import to_device


def batch_on_device(batch: Batch, device: torch.device, wanted: Collection[str] | None = None) -> dict[str, Tensor]:
    """Return a batch's arrays on a device. Those of patches have `gt` as int64, and `target` and `weight` as float32.

    Patches' labels and masks are left out unless they are `wanted`. By default, all arrays are.
    """
    if TARGET_LEVELS not in batch.arrays:
        return to_device(batch.arrays, device)
    unwanted = set() if wanted is None else {"gt", "mask"}.difference(wanted)
    tensors = to_device({name: array for name, array in batch.arrays.items() if name not in unwanted}, device)
    over_space = (..., *[None] * (tensors["target"].ndim - 2))
    levels = tensors.pop(TARGET_LEVELS)[over_space]
    weight_up_to_0, weight_above_0 = (factor[over_space] for factor in tensors.pop(CLASS_WEIGHTS).unbind(-1))
    if WEIGHT_BITS in tensors:
        tensors["weight"] = tensors["weight"] & tensors.pop(WEIGHT_BITS)[over_space]

    target = tensors["target"].float().div_(levels)
    # With a share of 0 or 1, this picks one of the two. On the CPU it is several times as fast as `torch.where`.
    weight = torch.lerp(weight_up_to_0, weight_above_0, target.sign().clamp_(min=0)).mul_(tensors["weight"])
    tensors |= {"target": target, "weight": weight}
    if "gt" in tensors:
        tensors["gt"] = tensors["gt"].long()
    return tensors


def batch_on_host(batch: Batch) -> dict[str, np.ndarray]:
    """Return the same as arrays, with the ids in `gt` as uint64."""
    arrays = {name: tensor.numpy() for name, tensor in batch_on_device(batch, torch.device("cpu")).items()}
    if "gt" in arrays:
        arrays["gt"] = arrays["gt"].view(np.uint64)
    return arrays
