"""TensorBoard's event files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from voxmill.training.loop import Trainer
from voxmill.training.snapshots import Sample
from voxmill.training.step import Step
from voxmill.volumes.box import Box

PICTURED = ("raw", "target", "weight", "prediction", "gradients")


class TensorBoardLogger:
    """Each kind has an interval, or 0. TensorBoard drops the iterations that a resumed run takes again."""

    def __init__(
        self,
        folder: Path,
        trainer: Trainer,
        samples: Callable[[Step], Iterator[Sample]],
        scalars_every: int,
        images_every: int,
        histograms_every: int,
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=trainer.iteration + 1, flush_secs=10)
        self.model, self.samples = trainer.objective.model, samples
        self.scalars_every, self.images_every, self.histograms_every = scalars_every, images_every, histograms_every

    def __call__(self, step: Step) -> None:
        for name, value in step.scalars.items():
            if step.due(self.scalars_every) or (self.scalars_every and name == "validation_loss"):
                self.writer.add_scalar(name, value, step.iteration)
        if step.due(self.images_every):
            arrays = next(self.samples(step)).arrays
            for name in PICTURED if "gt" in arrays else ():
                image = _middle_section(arrays[name], arrays["gt"].shape)
                if name not in ("target", "prediction"):
                    image = (image - image.min()) / (np.ptp(image) or 1)
                self.writer.add_image(name, np.nan_to_num(image).clip(0, 1), step.iteration, dataformats="HW")
        if step.due(self.histograms_every):
            for name, parameter in self.model.named_parameters():
                for kind, values in (("weights", parameter), ("gradients", parameter.grad)):
                    if values is not None and values.isfinite().all():
                        self.writer.add_histogram(f"{kind}/{name}", values.detach().float(), step.iteration)

    def close(self) -> None:
        self.writer.close()


def _middle_section(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The first channel, in the middle of the part of that shape."""
    section = Box.of(array.shape[-len(shape) :]).centre([1] * (len(shape) - 2) + list(shape[-2:]))
    return array[section.index].reshape(-1, *shape[-2:])[0]
