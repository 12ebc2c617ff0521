"""Snapshots: what the network saw, said and was told, for a batch's first sample."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from voxmill.files import replacing
from voxmill.training.loop import Step
from voxmill.volumes import store
from voxmill.volumes.volume import Volume


@dataclass(frozen=True)
class Snapshots:
    path: Path
    activate: Callable[[Tensor], Tensor]
    every: int

    def __call__(self, step: Step) -> None:
        if step.iteration == 1 or step.due(self.every):
            self.save(step)

    def save(self, step: Step) -> None:
        output = step.outputs["output"]
        assert output.grad is not None
        arrays = {name: array[0] for name, array in step.batch.arrays.items()}
        arrays["prediction"] = self.activate(output.detach())[0].cpu().numpy()
        arrays["gradients"] = output.grad[0].cpu().numpy()
        if len(arrays["raw"]) == 1:
            # The network needs a channel axis, but such data have none.
            arrays["raw"] = arrays["raw"][0]

        geometry = step.batch.places[0].geometry
        store.create_group(self.path)
        with replacing(self.path / str(step.iteration)) as partial:
            store.create_group(partial)
            store.write_arrays(partial / "volumes", {name: Volume.of(a, geometry) for name, a in arrays.items()})
