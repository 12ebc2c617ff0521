"""A run's best weights, applied to one dataset block by block."""

import logging
import time
from pathlib import Path

import numpy as np
import torch

from voxmill.config.schema import Model
from voxmill.errors import by
from voxmill.files import remove, remove_partials, replacing
from voxmill.models.blockwise import predict_blocks
from voxmill.sampling.normalisation import Normalisation
from voxmill.stages.network import build_network, choose_device
from voxmill.stages.work import Work
from voxmill.tasks import task_class
from voxmill.training import checkpoints
from voxmill.volumes import store
from voxmill.volumes.geometry import Geometry

BLOCK = {2: (1024, 1024), 3: (128, 128, 128)}
log = logging.getLogger(__name__)


class Predictor:
    """Raw intensities to a prediction, with nothing but a `model.pt`."""

    def __init__(self, file: Path, device: torch.device) -> None:
        saved = checkpoints.load(file)
        self.task = task_class(saved["task"]["kind"]).model_validate(saved["task"])
        self.normalisation, geometry = Normalisation(**saved["normalisation"]), Geometry(**saved["geometry"])
        self.ndim, self.channels, self.device = geometry.ndim, len(self.task.channels(geometry)), device
        self.network = build_network(Model(**saved["model"]), geometry, len(self.normalisation.mean), self.channels)
        self.network.load_state_dict(saved["model_state_dict"])
        self.network.to(device).eval()

    @torch.inference_mode()
    def __call__(self, raw: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(self.normalisation.apply(raw, self.ndim)[None]).to(self.device)
        return self.task.activate(self.network(batch))[0].cpu().numpy()


def predict(work: Work) -> list[Path]:
    settings, folder, dataset = work.run.settings, work.folder, work.job.dataset
    predictor = Predictor(folder.model_file, choose_device(settings.training.device, work.threads))
    block, network = tuple(settings.prediction.block or BLOCK[predictor.ndim]), predictor.network
    results = []
    for item in work.items:
        started, raw = time.monotonic(), work.open(item, "raw")
        result = folder.result(dataset, item.name, "prediction")
        store.create_group(result.parent)
        remove(folder.result(dataset, item.name, "segmentation"))
        remove_partials(result)
        with replacing(result) as partial:
            image = store.create_image(partial, (predictor.channels, *raw.shape), np.float32, raw.geometry)
            for box, values in predict_blocks(predictor, raw, block, network.context, network.step):
                image.write(box, values)
        log.debug("Predicted %s voxels in %.1f s.", by(raw.shape), time.monotonic() - started)
        results.append(result)
    return results
