"""The device's half of predicting an image: from a block's arrays on the host to its prediction on the host.

It needs only torch and NumPy.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxmill.errors import UserError
from voxmill.gpus import is_out_of_memory
from voxmill.models.binding import BoundModel
from voxmill.models.receptive_field import Scale, TooLarge, on_data_grid
from voxmill.training.copies import AsyncHostCopy, to_device
from voxmill.training.precision import autocast
from voxmill.training.timing import Usage
from voxmill.volumes.box import Box


@dataclass(frozen=True)
class Mirrors:
    """The flips that a prediction is averaged over, besides the input as it is."""

    flips: Sequence[Sequence[bool]]
    """For each flip, whether it reverses each axis."""
    unmirror: Callable[[Tensor, Sequence[bool]], Tensor]
    """What a prediction on flipped data says of the original data, as `ImageTask.unmirror` gives it."""


class BlockInference:
    """A network that is applied to one block at a time, from any number of threads.

    The threads take turns only at queueing the network. So on a GPU, one block is uploaded and another is downloaded
    while the network works on a third.

    `network` is on `device` already. `activate` turns its output into a prediction, voxel by voxel, and `scale` is the
    length of its output's voxels. `mean` and `std` normalise each channel of `raw`. With a `step`, the prediction
    is rounded to multiples of that. A GPU then sends it as float16, which holds those exactly.
    """

    def __init__(
        self,
        network: BoundModel,
        activate: Callable[[Tensor], Tensor],
        scale: Scale,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        precision: torch.dtype | None = None,
        step: float = 0,
    ) -> None:
        self.network = network
        self.activate = activate
        self.scale = scale
        self.device = device
        self.precision = precision
        self.step = step
        by_channel = (-1, *[1] * len(scale))
        self.mean = torch.tensor(mean, dtype=torch.float32, device=device).view(by_channel)
        self.std = torch.tensor([value or 1 for value in std], dtype=torch.float32, device=device).view(by_channel)
        self.usage = Usage()
        self._queueing = threading.Lock()
        network.model.eval()

    def predict(self, arrays: Mapping[str, np.ndarray], kept: Box, mirrors: Mirrors | None = None) -> np.ndarray:
        """Return the prediction in the box `kept` of the network's output, in the shape `(channels, *space)`.

        The arrays are the network's inputs, without a batch axis. `raw` has a channel axis, and may be of any type. If
        the device has no memory for them, this raises `TooLarge`.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)  # Each thread has its own choice.
        try:
            return self._predict(arrays, kept, mirrors)
        except (RuntimeError, UserError) as error:
            if not is_out_of_memory(error):
                raise
        # Out here, the failed pass no longer holds its memory.
        torch.cuda.empty_cache()
        raise TooLarge

    @torch.no_grad()
    def _predict(self, arrays: Mapping[str, np.ndarray], kept: Box, mirrors: Mirrors | None) -> np.ndarray:
        tensors = to_device({name: np.ascontiguousarray(array[None]) for name, array in arrays.items()}, self.device)
        with self.usage.busy(passes=1 + len(mirrors.flips) if mirrors else 1):
            with self._queueing:
                if "raw" in tensors:
                    tensors["raw"] = tensors["raw"].float().sub_(self.mean).div_(self.std)
                if mirrors:
                    prediction = self._average(tensors, kept, mirrors)
                else:
                    prediction = self.activate(self._output(tensors)[kept.index])[0]
                if self.step:
                    prediction = (prediction / self.step).round_().mul_(self.step)
                    prediction = prediction.half() if prediction.is_cuda else prediction
                # A GPU undoes a channels-last layout at once. On the CPU, the caller's own copy does so for nothing.
                download = AsyncHostCopy(prediction.contiguous() if prediction.is_cuda else prediction)
            return download.wait().numpy()

    def _output(self, tensors: dict[str, Tensor]) -> Tensor:
        """Return the network's output on the grid of the data."""
        with autocast(self.device, self.precision):
            output = self.network(tensors)["output"]
        return on_data_grid(output.float(), self.scale)

    def _average(self, tensors: dict[str, Tensor], kept: Box, mirrors: Mirrors) -> Tensor:
        """Return the mean prediction over the mirror images. Each value counts only where `unmirror` gives one."""
        # A model may change its input in place.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        total = self.activate(self._output(copies))[0][kept.index].clone()
        count = torch.ones_like(total, dtype=torch.uint8)
        for mirrored in mirrors.flips:
            axes = [axis for axis, is_flipped in enumerate(mirrored, start=-len(mirrored)) if is_flipped]
            flipped = {name: tensor.flip(axes) for name, tensor in tensors.items()}
            flipped_back = self.activate(self._output(flipped))[0].flip(axes)
            values = mirrors.unmirror(flipped_back, mirrored)[kept.index]
            total += values.nan_to_num()
            count += ~values.isnan()
        return total / count
