"""The `voxmill` command: what Snakemake cannot do."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from voxmill import project
from voxmill.config.json_schema import json_schema
from voxmill.config.training import TrainingConfig
from voxmill.config.validation import S, validate_config
from voxmill.credentials import masked
from voxmill.errors import UserError, suggest
from voxmill.files import is_held
from voxmill.images.config import PredictionConfig
from voxmill.images.dataset_config import ImageDataset
from voxmill.pipeline.cleanup import experiments, find_unused, remove_unused, size_of
from voxmill.pipeline.folders import Paths
from voxmill.pipeline.plan import Plan
from voxmill.planner import make_plan, read_settings, summarise
from voxmill.report.status import status as progress
from voxmill.session import exit_with_message, format_outcome, lock_experiment
from voxmill.tasks import task_class
from voxmill.tracking.store import Store


def init(arguments: argparse.Namespace) -> None:
    """Write a new project: a config, the profiles and a Snakefile."""
    print(*project.create(arguments.folder), sep="\n")
    print(f"\nIn {arguments.folder}, run `snakemake --cores 2`. Then name your own data in {project.DEFAULT_CONFIG}.")


def check(arguments: argparse.Namespace) -> None:
    """Check a config and its files' headers, and list the datasets and runs that it would make."""
    print(summarise(make_plan(_files(arguments))))


def leaderboard(arguments: argparse.Namespace) -> None:
    """Print an experiment's runs, best first."""
    print(format_outcome(make_plan(_files(arguments)), arguments.files))


def status(arguments: argparse.Namespace) -> None:
    """Show each run's progress, its latest validation score, and the time that is left."""
    paths = Paths.of(read_settings(_files(arguments)))
    # A call removes all other plans when it starts, so its own is the oldest.
    plans = paths.stored_plans()
    plan = None
    # Another version of voxmill may have written it.
    with suppress(ValueError):
        plan = Plan.load(plans[0]) if plans and is_held(paths.lock) else None
    print(progress(plan or make_plan(_files(arguments))))


def clean(arguments: argparse.Namespace) -> None:
    """List the prepared data and targets that no experiment in the results folder uses any more."""
    plan = make_plan(_files(arguments))
    with ExitStack() as held:
        for paths in experiments(plan.paths.root) if arguments.remove else ():
            held.enter_context(lock_experiment(paths))
        sizes = {path: size_of(path) / 2**20 for path in find_unused(plan)}
        for path, mib in sizes.items():
            print(f"{mib:10,.1f} MiB  {path}")
            if arguments.remove:
                remove_unused(path)
    total = f"{sum(sizes.values()):,.1f} MiB"
    outcome = f"Removed {total}." if arguments.remove else f"{total} are unused. --remove deletes them."
    print(outcome if sizes else f"Nothing in {plan.paths.root} is unused.")


def predict(arguments: argparse.Namespace) -> None:
    """Apply a trained run to new data."""
    from voxmill.pipeline.runner import log_to
    from voxmill.training.devices import claimed_devices, use_device
    from voxmill.training.saved_model import load_model, model_file

    log_to([], "voxmill")
    file = model_file(arguments.run)
    device = _from_flags(TrainingConfig, device=arguments.device).device
    saved = load_model(file, arguments.trust_code)
    apply = {"images": _predict_images, "events": _predict_events}[task_class(saved["task"]["kind"]).data]
    with claimed_devices(device, 1) as (claimed,):
        written = apply(arguments, file, saved, use_device(claimed, None))
    print(f"Wrote {' and '.join(map(str, written))}")


def _predict_images(arguments: argparse.Namespace, file: Path, saved: dict[str, Any], device: Any) -> list[Path]:
    from voxmill.images import apply
    from voxmill.images.predict import ImagePredictor

    given = {name: getattr(arguments, name) for name in ("axes", "voxel_size", "unit")}
    dataset = _from_flags(ImageDataset, **given, split="predict", raw=arguments.input, arrays=dict(arguments.array))
    settings = _from_flags(PredictionConfig, block=arguments.block, precision=arguments.precision)
    options = apply.Options(settings.block, arguments.mirrors, arguments.zarr_format or 3, arguments.overwrite)
    return apply.apply(ImagePredictor(file, device, saved, settings.precision), dataset, arguments.output, options)


def _predict_events(arguments: argparse.Namespace, file: Path, saved: dict[str, Any], device: Any) -> list[Path]:
    from voxmill.events.apply import apply
    from voxmill.events.predict import EventPredictor

    for name in ("axes", "voxel_size", "unit", "mirrors", "zarr_format", "block", "precision"):
        if getattr(arguments, name):
            raise UserError(f"--{name.replace('_', '-')} is for images, and this model is for events. Leave it out.")
    predictor = EventPredictor(file, device, saved)
    return apply(predictor, arguments.input, dict(arguments.array), arguments.output, arguments.overwrite)


def _from_flags(section: type[S], **given: Any) -> S:
    try:
        return validate_config(section, given)
    except UserError as error:
        key, _, cause = str(error).partition(":")
        raise UserError(f"--{key.partition('[')[0].replace('_', '-')}:{cause}".replace("--raw", "INPUT")) from None


def _predict_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or its model.pt")
    sub.add_argument("input", metavar="INPUT", help="FILE, FILE/ARRAY, a folder, or a pattern in quotes")
    sub.add_argument(
        "output",
        type=Path,
        metavar="OUTPUT",
        help="ending in .zarr, .tif, .nii.gz, .h5, for tracks _RES; for events, .csv or .h5",
    )
    sub.add_argument("--axes", help="as stored, such as zyx or yxc")
    sub.add_argument("--voxel-size", nargs="+", metavar="LENGTH", help="in the stored order")
    sub.add_argument("--unit", help="such as nm")
    sub.add_argument("--array", nargs=2, action="append", default=[], metavar=("NAME", "FILE"), help="a further input")
    sub.add_argument("--mirrors", action="store_true", help="average over all mirror images")
    sub.add_argument("--precision", help="fp32, which is the default, bf16, fp16 or auto")
    sub.add_argument("--zarr-format", type=int, choices=(2, 3), help="2 for older viewers")
    sub.add_argument("--block", nargs="+", metavar="VOXELS", help="how many to predict at once")
    sub.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    sub.add_argument("--overwrite", action="store_true", help="replace voxmill's earlier results in OUTPUT")
    sub.add_argument("--trust-code", action="store_true", help="let a model that needs code of its own run it")


def schema(arguments: argparse.Namespace) -> None:
    """Print the config's JSON Schema, for completion in editors."""
    print(json_schema(), end="")


def set_aside(arguments: argparse.Namespace) -> None:
    """Move runs out of the way, so that the next call of snakemake trains them afresh."""
    paths = Paths.of(read_settings(_files(arguments)))
    present = sorted(folder.name for folder in paths.runs.glob("*/"))
    if not present:
        raise UserError(f"There are no runs in {paths.runs}.")
    named = [Path(run).name for run in arguments.run]
    for name in set(named) - set(present):
        raise UserError(f'There is no run "{name}" in {paths.runs}. {suggest(name, present)}')
    with lock_experiment(paths):
        for name in present if arguments.all else dict.fromkeys(named):
            print(f"{name} is now {paths.run(name).set_aside(paths.set_aside)}")


def sync(arguments: argparse.Namespace) -> None:
    """Copy to MLflow what it lacks, as after an outage or a change of `tracking.uri`."""
    _, whole = _sync(Store.of(read_settings(_files(arguments))), arguments.restore)
    if not whole:
        sys.exit(1)


def ui(arguments: argparse.Namespace) -> None:
    """Bring MLflow up to date and serve its UI on this machine."""
    from voxmill.tracking.store import serve

    store = Store.of(read_settings(_files(arguments)))
    experiment, _ = _sync(store)
    if store.is_server:
        print(f"This experiment is on a server, which has its own UI at {masked(store.uri)}.")
    else:
        serve(store, experiment, arguments.port)


def _files(arguments: argparse.Namespace) -> list[Path]:
    return arguments.files or [project.DEFAULT_CONFIG]


def _sync(store: Store, restore: bool = False) -> tuple[str, bool]:
    """The experiment's id in MLflow, and whether all its runs are there."""
    if not store.paths.root.is_dir():
        raise UserError(f"There are no results in {store.paths.root}. Run the experiment, or go to where it ran.")

    from voxmill.tracking.sync import ExperimentDeleted, Mirror, describe

    try:
        experiment, problems = Mirror(store, restore).sync()
    except ExperimentDeleted as error:
        experiment = error.experiment
        problems = [str(error)]
    except Exception as error:
        raise UserError(f"{describe(error)}. The runs are safe in {store.paths.runs}.", key="tracking.uri") from None
    for problem in problems:
        print(f"Not copied to MLflow: {problem}.", file=sys.stderr)
    return experiment, not problems


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="voxmill", epilog="An experiment runs with: snakemake --cores N --configfile FILE"
    )
    parser.add_argument("--version", action="version", version=metadata.version("voxmill"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, check, status, leaderboard, predict, set_aside, clean, sync, ui, schema):
        sub = commands.add_parser(command.__name__.replace("_", "-"), help=command.__doc__, description=command.__doc__)
        sub.set_defaults(command=command)
        if command is init:
            sub.add_argument("folder", type=Path, metavar="DIR")
        elif command is predict:
            _predict_arguments(sub)
        elif command is not schema:
            sub.add_argument("files", type=Path, nargs="*", metavar="FILE", help=f"default: {project.DEFAULT_CONFIG}")
        if command is set_aside:
            which = sub.add_mutually_exclusive_group(required=True)
            which.add_argument("--run", action="append", default=[], metavar="NAME", help="may be given several times")
            which.add_argument("--all", action="store_true")
        if command is clean:
            sub.add_argument("--remove", action="store_true", help="delete them")
        if command is sync:
            sub.add_argument("--restore", action="store_true", help="undo the experiment's deletion in MLflow")
        if command is ui:
            sub.add_argument("--port", type=int, default=5000)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        hint = " For several files, give a pattern in quotes." * (arguments.command is predict)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}.{hint}")
    with exit_with_message():
        arguments.command(arguments)
