"""Snapshots: what the network saw, said and was told."""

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
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Sample:
    place: PatchLocation | EventLocation
    arrays: dict[str, np.ndarray]
    has_finite_loss: bool
    """Whether the loss of its pass was finite."""


@dataclass(frozen=True)
class SnapshotWriter(Callback):
    """Besides the batch and the prediction, it saves the results named in `activations` and `gradients`."""

    path: Path
    activate: Callable[[Tensor], Tensor]
    every: int
    activations: Sequence[str]
    gradients: Sequence[str]
    scales: Mapping[str, Scale]
    """Of the results that are images."""

    def on_step_end(self, step: Step) -> None:
        if step.first or step.due(self.every):
            self.save(step.iteration, next(self.samples(step)))

    def samples(self, step: Step) -> Iterator[Sample]:
        for micro_batch in step.micro_batches:
            output = micro_batch.results["output"]
            count = len(micro_batch.batch.places)
            tensors = {
                "prediction": self.activate(output.detach().float()),
                "gradients": _gradient(output) / step.gradient_scale,
            }
            tensors |= {name: micro_batch.results[name] for name in self.activations if name in micro_batch.results}
            tensors |= {
                f"{n}_gradients": _gradient(micro_batch.results[n]) / step.gradient_scale
                for n in self.gradients
                if n in micro_batch.results
            }
            arrays = {
                name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()
            } | micro_batch.batch.arrays
            for row, place in enumerate(micro_batch.batch.places):
                own = {name: array[row] if array.shape[:1] == (count,) else array for name, array in arrays.items()}
                yield Sample(place, own, bool(micro_batch.terms["loss"].isfinite()))

    def save(self, iteration: int, shown: Sample, batch: Sequence[Sample] = ()) -> None:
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
    """0 where the loss does not depend on it."""
    return (torch.zeros_like(result) if result.grad is None else result.grad).float()
