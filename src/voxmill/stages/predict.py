"""A run's best weights, applied to one dataset block by block."""

import logging
import time
from pathlib import Path

import numpy as np
import torch

from voxmill.config.network import Model
from voxmill.files import remove, remove_partials, replacing, write_json
from voxmill.models.blockwise import predict_blocks
from voxmill.models.footprint import Footprint, on_data_grid
from voxmill.models.network import evaluating
from voxmill.planning.plan import PlannedItem
from voxmill.runs import RunFolder
from voxmill.sampling.normalisation import Normalisation, with_channels
from voxmill.stages.devices import claimed_devices, use_device
from voxmill.stages.network import activation, build_network
from voxmill.stages.work import Work
from voxmill.tasks import task_class
from voxmill.training import checkpoints, timing
from voxmill.volumes import store
from voxmill.volumes.box import Box
from voxmill.volumes.geometry import Geometry
from voxmill.volumes.volume import Volume

BLOCK = {2: (1024, 1024), 3: (128, 128, 128)}
log = logging.getLogger(__name__)


class Predictor:
    """Arrays to a prediction, with nothing but a `model.pt` and, for the user's own model, the code beside it."""

    def __init__(self, file: Path, device: torch.device) -> None:
        saved = checkpoints.load(file)
        model, self.task = Model(**saved["model"]), task_class(saved["task"]["kind"]).model_validate(saved["task"])
        self.normalisation, geometry = Normalisation(**saved["normalisation"]), Geometry(**saved["geometry"])
        self.ndim, self.channels, self.device = geometry.ndim, len(self.task.channels(geometry)), device
        self.footprint, self.activate = Footprint(**saved["footprint"]), activation(model, self.task)
        code, inputs = RunFolder(file.parent).code, len(self.normalisation.mean)
        self.network = build_network(model, saved["import"], code, geometry, inputs, self.channels, device)
        self.network.model.load_state_dict(saved["model_state_dict"])
        self.network.model.eval()
        self.blocks, self.waiting = 0, 0.0

    def __call__(self, volumes: dict[str, Volume], box: Box) -> np.ndarray:
        started = time.perf_counter()
        arrays = {name: self._read(name, volume, box) for name, volume in volumes.items()}
        self.blocks, self.waiting = self.blocks + 1, self.waiting + time.perf_counter() - started
        with evaluating(self.network.model):
            results = self.network({name: torch.from_numpy(a[None]).to(self.device) for name, a in arrays.items()})
            return self.activate(on_data_grid(results["output"], self.footprint.scale))[0].float().cpu().numpy()

    def _read(self, name: str, volume: Volume, box: Box) -> np.ndarray:
        if name == "mask":
            return volume.read(box)
        values = volume.read_with_context(box)
        return self.normalisation.apply(values, self.ndim) if name == "raw" else with_channels(values, self.ndim)


def predict(work: Work) -> list[Path]:
    with claimed_devices(work.run.settings.training.device, 1) as (device,):
        predictor = Predictor(work.folder.model_file, use_device(device, work.threads))
        started = time.perf_counter()
        results = [_predict_item(work, predictor, item) for item in work.items]
    voxels = sum(item.region.size for item in work.items)
    found = timing.timing(time.perf_counter() - started, predictor.blocks, voxels, predictor.waiting)
    found |= timing.peak_memory(predictor.device)
    write_json(work.folder.timing_file(work.job.dataset), {f"prediction/{work.job.dataset}": found})
    log.info("predicting %s took %s", work.job.dataset, timing.describe(found))
    return results


def _predict_item(work: Work, predictor: Predictor, item: PlannedItem) -> Path:
    folder, dataset, taken = work.folder, work.job.dataset, predictor.network.binding.names
    volumes = {name: work.open(item, name) for name in work.run.predicts_from if name in taken & item.inputs.keys()}
    if "mask" in taken:
        volumes.setdefault("mask", Volume.of(np.broadcast_to(True, item.region.shape), item.geometry))
    block, whole = tuple(work.run.settings.prediction.block or BLOCK[predictor.ndim]), Box.of(item.region.shape)

    result = folder.result(dataset, item.name, "prediction")
    store.create_group(result.parent)
    remove(folder.result(dataset, item.name, "segmentation"))
    remove_partials(result)
    with replacing(result) as partial:
        image = store.create_image(partial, (predictor.channels, *whole.shape), np.float32, item.geometry)
        for box, values in predict_blocks(lambda seen: predictor(volumes, seen), whole, block, predictor.footprint):
            image.write(box, values)
    return result
