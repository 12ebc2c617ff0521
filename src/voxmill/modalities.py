"""The table of the kinds of data. Nothing else in voxmill, outside their own packages, tells them apart.

Planning imports this module. So the functions here import what needs torch only when they are called.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxmill.config.experiment import Experiment
from voxmill.config.json_schema import json_schema
from voxmill.config.validation import task_class_in, validate_config
from voxmill.events import planner as event_planner
from voxmill.events import stages as event_stages
from voxmill.events.config import EventExperiment
from voxmill.events.context import EventContext
from voxmill.events.graph import EventGraph
from voxmill.events.plan import EventRun
from voxmill.images import planner as image_planner
from voxmill.images import stages as image_stages
from voxmill.images.applied import with_task_of_model
from voxmill.images.config import ImageExperiment
from voxmill.images.context import ImageContext
from voxmill.images.graph import ImageGraph
from voxmill.images.plan import ImageRun
from voxmill.pipeline.plan import Modality, Plan
from voxmill.report import stages as report_stages
from voxmill.tasks import task_class

if TYPE_CHECKING:
    from argparse import Namespace

    import torch

    from voxmill.training.build import TrainingSetup
    from voxmill.training.saved_model import SavedModel


def _image_training(context: ImageContext, device: "torch.device") -> "TrainingSetup":
    from voxmill.images.train import ImageTrainingSetup

    return ImageTrainingSetup(context, device)


def _predict_image_files(model: "SavedModel", device: "torch.device", arguments: "Namespace") -> list[Path]:
    from voxmill.images.predict_files import predict_files

    return predict_files(model, device, arguments)


def _image_python_model(model: "SavedModel", device: "torch.device") -> object:
    from voxmill.images.python_model import ImageModel

    return ImageModel(model, device)


IMAGES = Modality(
    name="images",
    experiment=ImageExperiment,
    run=ImageRun,
    planner=image_planner.ImagePlanner,
    graph=ImageGraph,
    context=ImageContext,
    stages=(*image_stages.STAGES, *report_stages.STAGES),
    describe_datasets=image_planner.describe_images,
    training_setup=_image_training,
    predict_files=_predict_image_files,
    python_model=_image_python_model,
    python_parameters=(
        {"name": "output", "type": "string", "default": "segmentation", "shape": None},
        {"name": "axes", "type": "string", "default": "", "shape": None},
        {"name": "voxel_size", "type": "double", "default": [], "shape": [-1]},
        {"name": "scale", "type": "double", "default": 0.0, "shape": None},
        {"name": "mirrors", "type": "boolean", "default": False, "shape": None},
    ),
    python_inputs=lambda stored: ["raw", *stored["arrays"]],
    with_finished_model=with_task_of_model,
    what_is_tuned="decoder",
    what_is_predicted="segmentations",
    dataset_keys="raw: IMAGES, labels: LABELS",
)


def _event_training(context: EventContext, device: "torch.device") -> "TrainingSetup":
    from voxmill.events.train import EventTrainingSetup

    return EventTrainingSetup(context, device)


def _predict_event_files(model: "SavedModel", device: "torch.device", arguments: "Namespace") -> list[Path]:
    from voxmill.events.apply import predict_files

    return predict_files(model, device, arguments)


def _event_python_model(model: "SavedModel", device: "torch.device") -> object:
    from voxmill.events.python_model import EventModel

    return EventModel(model, device)


EVENTS = Modality(
    name="events",
    experiment=EventExperiment,
    run=EventRun,
    planner=event_planner.EventPlanner,
    graph=EventGraph,
    context=EventContext,
    stages=(*event_stages.STAGES, *report_stages.STAGES),
    describe_datasets=event_planner.describe_events,
    training_setup=_event_training,
    predict_files=_predict_event_files,
    python_model=_event_python_model,
    python_parameters=(),
    python_inputs=lambda stored: list(stored["inputs"]),
    with_finished_model=None,
    what_is_tuned="calibration",
    what_is_predicted="predictions",
    dataset_keys="files: FILES",
)

MODALITIES = {modality.name: modality for modality in (IMAGES, EVENTS)}
"""By name. A config whose task cannot be told is checked against the first."""


def modality_of(task_kind: str) -> Modality:
    """Return the kind of data that a kind of task learns from."""
    return MODALITIES[task_class(task_kind).data]


def parse_experiment(settings: dict[str, Any]) -> Experiment:
    """Check the content of a config against the schema of its kind of data, and return it as an experiment."""
    default = next(iter(MODALITIES.values())).experiment
    task = settings.get("task")
    has_kind = isinstance(task, dict) and task.get("kind")
    # A misspelt `task` is better named as that than as missing.
    if not has_kind and settings.keys() - default.model_fields.keys():
        validate_config(default, settings)
    return validate_config(MODALITIES[task_class_in(settings).data].experiment, settings)


def load_plan(file: Path, job_id: str | None = None, with_runs: bool = True) -> Plan:
    """Read a stored plan, with all its runs, with only those of one job, or with none."""
    return Plan.load(file, MODALITIES, job_id, with_runs)


def config_schema() -> str:
    """Return the JSON Schema of a config for any kind of data."""
    return json_schema({name: modality.experiment for name, modality in MODALITIES.items()})
