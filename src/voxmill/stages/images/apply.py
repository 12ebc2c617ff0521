"""A trained model applied to new data, outside any experiment."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from voxmill.config.images.datasets import Dataset
from voxmill.errors import UserError, about
from voxmill.files import remove, replacing
from voxmill.planning.images.inputs import FoundItem
from voxmill.planning.images.plan import PlannedItem
from voxmill.sampling.centring import centred
from voxmill.stages.images.new_data import plan_new_data
from voxmill.stages.images.predictor import Predictor
from voxmill.stages.images.prepare import write_input
from voxmill.stages.images.results import finish_prediction, finish_segmentation, table_suffix, write_image, write_table
from voxmill.stages.saved import check_output
from voxmill.tasks import Prediction
from voxmill.volumes import export, store
from voxmill.volumes.box import halve_to_fit
from voxmill.volumes.resampling import Resampling
from voxmill.volumes.volume import Volume

FORMATS = {".zarr": "zarr", ".tif": "tiff", ".tiff": "tiff", ".h5": "hdf5", ".hdf5": "hdf5", ".hdf": "hdf5"}
CHALLENGE = (".ctc", "_res")
VOXELS_COMPARED, STRANGE = 2**20, 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    block: list[int] | None = None
    mirrors: bool = False
    zarr_format: int = 3
    overwrite: bool = False


def apply(predictor: Predictor, dataset: Dataset, output: Path, options: Options) -> list[Path]:
    """Returns what it wrote. The results are on the input's own grid, whatever the model's."""
    kind = "ctc" if output.name.lower().endswith(CHALLENGE) else FORMATS.get(output.suffix.lower())
    of_tracks = predictor.task.finds_tracks(predictor.geometry)
    if kind is None:
        challenge = ", or _RES for the Cell Tracking Challenge's" * of_tracks
        raise UserError(f"{output}: its ending says no format. Use .zarr, .tif or .h5{challenge}.")
    if kind == "ctc" and not of_tracks:
        raise UserError(f"{output}: that ending is for tracks, and this model finds none. Use .zarr, .tif or .h5.")
    if options.block and len(options.block) != predictor.geometry.ndim:
        raise UserError(f"--block: give one number each for {', '.join(predictor.geometry.axes)}.")
    items = plan_new_data(predictor, dataset)
    stem = output.stem if output.suffix.lower() in (*FORMATS, *CHALLENGE) else output.name
    table = table_suffix(predictor.task, predictor.geometry)
    written = [output, output.with_name(stem + table)] if table else [output]
    headers = [array.header for found, _ in items for array in found.arrays.values()]
    inputs = {file for h in headers for file in (*h.stored.content, *(h.origin.files if h.origin else ()))}
    for file in written:
        check_output(file, [dataset.sources()["raw"].path or ""], inputs, options.overwrite)

    output.parent.mkdir(parents=True, exist_ok=True)
    voxels = sum(planned.region.size for _, planned in items)
    # Beside the output there is room for it, which the system's temporary folder may lack.
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=output.parent) as scratch,
        tqdm(total=voxels, unit=" voxels", unit_scale=True) as bar,
    ):
        results = Path(scratch, "results.zarr")
        for found, planned in items:
            for group in (results, results / found.name):
                store.create_group(group, options.zarr_format)
            _segment(predictor, found, planned, results / found.name, Path(scratch, "inputs"), options, bar)
            remove(Path(scratch, "inputs"))
        bar.set_description("writing")
        names = [found.name for found, _ in items]
        with replacing(output) as partial:
            if table:
                write_table(written[1], predictor.task, results, names)
            if kind == "zarr":
                results.rename(partial)
            else:
                export.write(results, names, partial, kind)
        bar.set_description("done")
    return written


def _segment(
    predictor: Predictor,
    found: FoundItem,
    planned: PlannedItem,
    results: Path,
    scratch: Path,
    options: Options,
    bar: tqdm,
) -> None:
    bar.set_description(f"reading {found.name}".strip())
    for role, source in planned.inputs.items():
        with about(source):
            write_input(source, scratch / role)
    bar.set_description(f"predicting {found.name}".strip())
    shape = (predictor.channels, *planned.region.shape)
    prediction = store.create_image(scratch / "prediction", shape, np.float32, planned.geometry)
    volumes = {role: store.open_image(scratch / role) for role in planned.inputs}
    _compare_intensities(predictor, centred(volumes["raw"], predictor.mean), planned)
    predictor.fill(prediction, volumes, options.block, options.mirrors, bar.update)

    bar.set_description(f"segmenting {found.name}".strip())
    # A run that was not tuned yet has several candidates.
    _, segmentation = next(predictor.task.decode(Prediction(prediction, predictor.clips)))
    back = Resampling.by([1 / ratio for ratio in planned.inputs["raw"].resampling.ratio])
    for name, volume in (("prediction", prediction), ("segmentation", segmentation.volume)):
        write_image(
            results / name, volume, options.zarr_format, (found.arrays["raw"].layout.shape, found.geometry, back)
        )
    finish_prediction(results / "prediction", predictor.task, predictor.clips)
    finish_segmentation(results / "segmentation", predictor.task, segmentation)


def _compare_intensities(predictor: Predictor, raw: Volume, planned: PlannedItem) -> None:
    middle = raw.box.centre(halve_to_fit(raw.shape, VOXELS_COMPARED))
    if (far := np.abs(predictor.normalisation.apply(raw.read(middle), len(raw.shape)).mean())) > STRANGE:
        log.warning(
            "%s is %.0f standard deviations from the intensities of training. Is it on another scale?",
            *(planned.inputs["raw"], far),
        )
