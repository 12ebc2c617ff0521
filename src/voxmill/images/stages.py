"""The stages of an experiment on images, in their order. `ImageGraph` says which jobs each has, and what they need.

Planning imports this module, so each stage imports the code that does its work only when it runs.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from voxmill.images import estimates
from voxmill.pipeline.context import centre
from voxmill.pipeline.stage import Stage, stage
from voxmill.report.stages import draw_snapshots

if TYPE_CHECKING:
    from voxmill.images.context import ImageContext
    from voxmill.images.planner import ImageGraph


@stage(version=1, estimate=estimates.prepare)
def prepare(context: "ImageContext") -> list[Path]:
    """Copy one array of a dataset into chunked OME-Zarr, on the experiment's grid."""
    from voxmill.images.prepare import prepare

    return context.make_shared(prepare)


@stage(version=6, estimate=estimates.statistics)
def statistics(context: "ImageContext") -> list[Path]:
    """Check the labels of one dataset, and count them and its intensities."""
    from voxmill.images.statistics import statistics

    return context.make_shared(statistics)


@stage(version=1)
def configure(context: "ImageContext") -> list[Path]:
    """Derive the normalisation, and each setting that the config leaves `auto`, from those statistics."""
    from voxmill.images.configure import configure

    return context.make_shared(configure)


@stage(version=2, estimate=estimates.targets)
def targets(context: "ImageContext") -> list[Path]:
    """Compute the task's targets for one dataset."""
    from voxmill.images.dataset import targets

    return context.make_shared(targets)


@stage(version=1, estimate=estimates.sums)
def sums(context: "ImageContext") -> list[Path]:
    """Add up the images of one dataset, for a run that subtracts their mean."""
    from voxmill.images.statistics import sums

    return context.make_shared(sums)


@stage(version=1, on_request=True, after_divergence=True)
def preview(context: "ImageContext") -> list[Path]:
    """Draw a run's first samples as the network will get them."""
    from voxmill.images.plots import preview

    return preview(context)


@stage(version=3, estimate=estimates.train, gpus="all", after_divergence=True)
def train(context: "ImageContext") -> list[Path]:
    """Bring a run to its iteration, from its newest checkpoint if it has one."""
    from voxmill.training.job import train_run

    return train_run(context)


@stage(version=1, after_divergence=True)
def snapshots(context: "ImageContext") -> list[Path]:
    """Draw a run's snapshots."""
    from voxmill.images.plots import drawing

    return draw_snapshots(context, drawing)


@stage(version=1, estimate=estimates.predict, gpus="one", outdates=("segment", "export"))
def predict(context: "ImageContext") -> list[Path]:
    """Apply a run's best weights to one dataset."""
    from voxmill.images.predict import predict_dataset
    from voxmill.training.saved_model import SavedModel

    model = SavedModel.load_in_experiment(context.folder.model_file, context.run)
    dataset = context.dataset
    settings = context.run.settings
    predict_dataset(
        model,
        context.prepared,
        dataset,
        context.folder,
        context.phases,
        settings.prediction,
        settings.training.device,
        context.threads,
    )
    context.deliver({context.phases.draft: context.folder.predictions(dataset.name)})
    return [context.folder.result(dataset.name, item.name, "prediction") for item in dataset.items]


@stage(version=2, estimate=estimates.tune)
def tune(context: "ImageContext") -> list[Path]:
    """Choose the settings of a run's decoder on the validation data, and store them in its model."""
    from voxmill.images.tune import tune_decoder
    from voxmill.training.saved_model import SavedModel

    model = SavedModel.load(context.folder.model_file, trust_code=True)
    # Scores are of the model that they were taken with.
    context.folder.metrics_file.unlink(missing_ok=True)
    tune_decoder(model, context.settings.task, context.prepared, context.folder).save()
    context.folder.update_config(context.settings, "task")
    return [context.folder.decoder_file]


@stage(version=1, estimate=estimates.segment, outdates=("export",))
def segment(context: "ImageContext") -> list[Path]:
    """Decode one dataset's prediction with the tuned settings."""
    from voxmill.images.segment import segment_dataset

    settings = context.settings
    drafts = segment_dataset(settings.task, context.dataset, context.folder, context.phases, settings.prediction)
    return context.deliver(drafts)


@stage(version=2, estimate=estimates.score)
def score(context: "ImageContext") -> list[Path]:
    """Score a run on every labelled dataset that it did not train on, and draw each of its results."""
    from voxmill.images.score import score_results
    from voxmill.report.verdict import check_learning

    outcome = score_results(context.settings.task, context.prepared, context.folder, context.phases)
    check_learning(context, outcome)
    context.folder.update_config(context.settings, "datasets")
    context.phases.discard()
    return outcome.files


def _add_export_jobs(graph: "ImageGraph") -> list[str]:
    jobs = []
    for name, segmented in graph.segmented.items():
        if formats := graph.run.exports(graph.run.datasets[name]):
            jobs.append(graph.add_for_run(export, needs=[segmented], depends_on=[segmented, formats], dataset=name))
    return jobs


@stage(version=1, estimate=estimates.export, add_jobs=_add_export_jobs)
def export(context: "ImageContext") -> list[Path]:
    """Write one dataset's results in the formats that were asked for."""
    from voxmill.images.results import export

    return export(context)


STAGES: tuple[Stage, ...] = (
    prepare,
    statistics,
    configure,
    targets,
    sums,
    centre,
    preview,
    train,
    snapshots,
    predict,
    tune,
    segment,
    score,
    export,
)
