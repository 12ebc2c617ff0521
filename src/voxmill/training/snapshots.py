"""Snapshots of training: a sample's input, prediction, target and gradients, saved as Zarr."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from voxmill.files import atomic_write
from voxmill.io import store
from voxmill.models.receptive_field import Scale
from voxmill.sampling.batch import EventLocation, PatchLocation
from voxmill.training.callback import Callback, Step
from voxmill.training.expansion import batch_on_host
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Sample:
    """One sample of a batch, with all that the network got and gave for it."""

    place: PatchLocation | EventLocation
    arrays: dict[str, np.ndarray]
    has_finite_loss: bool
    """Whether the loss of its pass was finite."""


@dataclass(frozen=True)
class SnapshotWriter(Callback):
    """The callback that saves snapshots: the batch, the prediction, and the named `activations` and `gradients`."""

    path: Path
    activate: Callable[[Tensor], Tensor]
    every: int
    activations: Sequence[str]
    gradients: Sequence[str]
    scales: Mapping[str, Scale]
    """The voxel lengths of those results that are images."""

    def on_step_end(self, step: Step) -> None:
        """Save the step's first sample if a snapshot is due."""
        if step.first or step.due(self.every):
            self.save(step.iteration, next(self.samples(step)))

    def samples(self, step: Step) -> Iterator[Sample]:
        """Yield each sample of a step, with its arrays on the host."""
        for micro_batch in step.micro_batches:
            output = micro_batch.results["output"]
            count = len(micro_batch.batch.places)
            tensors = {
                "prediction": self.activate(output.detach().float()),
                "gradients": _gradient(output) / step.gradient_scale,
            }
            tensors |= {name: micro_batch.results[name] for name in self.activations if name in micro_batch.results}
            tensors |= {
                f"{name}_gradients": _gradient(micro_batch.results[name]) / step.gradient_scale
                for name in self.gradients
                if name in micro_batch.results
            }
            arrays = {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}
            arrays |= batch_on_host(micro_batch.batch)
            for row, place in enumerate(micro_batch.batch.places):
                of_sample = {
                    name: array[row] if array.shape[:1] == (count,) else array for name, array in arrays.items()
                }
                yield Sample(place, of_sample, bool(micro_batch.terms["loss"].isfinite()))

    def save(self, iteration: int, shown: Sample, batch: Sequence[Sample] = ()) -> None:
        """Write the snapshot of an iteration: the sample to show and, if they are given, all samples of its batch."""
        store.create_group(self.path)
        with atomic_write(self.path / str(iteration)) as partial:
            self._write(partial, shown)
            for position, sample in enumerate(batch):
                store.create_group(partial / "batch")
                self._write(partial / "batch" / str(position), sample)

    def _write(self, path: Path, sample: Sample) -> None:
        group = store.create_group(path)
        group.attrs.update({name: value for name, value in vars(sample.place).items() if name != "geometry"})
        if isinstance(sample.place, EventLocation):
            for name, array in sample.arrays.items():
                group.require_group("volumes").create_array(name, data=np.atleast_1d(array))
            return
        geometry = sample.place.geometry
        ndim = geometry.ndim
        volumes = {}
        named = {*self.activations, *(f"{name}_gradients" for name in self.gradients)}
        for name, array in sample.arrays.items():
            scale = self.scales.get(name.removesuffix("_gradients")) if name in named else (1,) * ndim
            if scale is None:
                group.require_group("values").create_array(name, data=np.atleast_1d(array))
                continue
            if name == "raw" and len(array) == 1:
                # The network needs a channel axis, but such data have none.
                array = array[0]
            shape = sample.arrays["raw"].shape[-ndim:]
            volumes[name] = Volume.of(array, geometry.centred(shape, array.shape[-ndim:], scale))
        store.write_arrays(path / "volumes", volumes)


def _gradient(result: Tensor) -> Tensor:
    """Return the gradient of a result, which is 0 if the loss does not depend on it."""
    return (torch.zeros_like(result) if result.grad is None else result.grad).float()
