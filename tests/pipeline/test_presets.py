"""Which preset an experiment gets, what the gpu preset sets, and that the choice outlasts the machine."""

import math
import os
import re
import sys

import h5py
import pytest
import torch
from projects import call, with_what_it_builds_on

from voxmill import gpus
from voxmill.config.validation import with_derived
from voxmill.errors import UserError
from voxmill.events.config import FAMILIES, EventModelConfig
from voxmill.events.readings import ImageReading
from voxmill.events.sizing import event_mib
from voxmill.images.autoconfig import derive_settings
from voxmill.models.levels import Levels
from voxmill.models.unet import UNet
from voxmill.pipeline import presets
from voxmill.pipeline.presets import Execution
from voxmill.planner import make_plan, read_settings, summarise
from voxmill.project import ROOT

AUTO = {"preset": None, "device": "auto"}
CLUSTER = Execution(on_cluster=True)
USABLE = gpus.GpuProbe([0], "")


@pytest.fixture
def machine(monkeypatch):
    """Set what trying this machine's GPUs gives, or `None` for a machine without any. Returns a list of the tries."""

    def install(probe):
        tries = []
        monkeypatch.setattr(presets, "has_signs_of_gpu", lambda: probe is not None)
        monkeypatch.setattr(presets, "probe_in_subprocess", lambda: tries.append(probe) or probe)
        return tries

    return install


def plan_on(project, execution):
    return make_plan([project.config], execution=execution)


def only_run(plan):
    (run,) = plan.runs.values()
    return run


def empty_arrays(name, shape):
    with h5py.File(f"empty-{name}.h5", "w") as file:
        file.attrs["name"] = name
        for array in ("raw", "labels"):
            file.create_dataset(array, shape, "u1", chunks=True)
    return {array: f"empty-{name}.h5/{array}" for array in ("raw", "labels")}


def minimal(project, shape, **training):
    """A config with no settings, on empty arrays of that shape, which take no space."""
    project.change(datasets=None, task=None, model=None, training=None)
    datasets = {split: {"split": split} | empty_arrays(split, shape) for split in ("train", "validation")}
    return project.change(datasets=datasets, task={"kind": "affinities"}, training={"preset": "gpu"} | training)


def with_sizes(project):
    run = only_run(project.plan())
    derived = derive_settings(run.settings, [item for _, item in run.items("train")])
    return with_derived(run.settings, {name: derivation.value for name, derivation in derived.items()})


@pytest.mark.parametrize(
    ("probe", "execution", "device", "said"),
    [
        (None, Execution(), "auto", "cpu: this machine has no GPU"),
        (USABLE, Execution(), "auto", "gpu: this machine has a GPU"),
        (gpus.GpuProbe([], "the driver is too old"), Execution(), "auto", "cpu: the driver is too old"),
        (USABLE, Execution(), "cpu", "cpu: training.device is cpu"),
        (None, Execution(), "cuda", "gpu: training.device is cuda"),
        (None, CLUSTER, "auto", "gpu: training will ask the cluster"),
        (None, CLUSTER, "cpu", "cpu: training.device is cpu"),
    ],
)
def test_auto_is_gpu_where_the_jobs_will_get_one(project, machine, probe, execution, device, said):
    machine(probe)
    plan = plan_on(project.change(training=AUTO | {"device": device}), execution)
    assert only_run(plan).settings.training.preset == said[:3]
    assert f"training.preset is {said}" in summarise(plan)


def test_the_probe_runs_torch_in_another_process(project, tmp_path):
    """The driver's program is enough of a sign. With the cards hidden by a name that none has, none can be usable."""
    program = tmp_path / "bin/nvidia-smi"
    program.parent.mkdir()
    program.touch(0o755)
    project.change(training=AUTO)
    code = "import sys; from voxmill.cli import main; main(['check', 'experiment.yaml']); print('torch' in sys.modules)"
    path = os.pathsep.join([str(program.parent), os.environ["PATH"]])
    said = call([sys.executable, "-c", code], project.folder, PATH=path, CUDA_VISIBLE_DEVICES="GPU-none").stdout
    assert f"training.preset is cpu: torch {torch.__version__} " in said
    assert said.endswith("False\n")


def test_the_cpu_preset_is_the_run_that_there_was_without_presets(project):
    assert (
        project.change(training={"preset": None}).plan().jobs == project.change(training={"preset": "cpu"}).plan().jobs
    )


def test_adding_a_card_retrains_nothing(finished, machine):
    tries = machine(USABLE)
    plan = finished.change(training=AUTO).plan()
    assert plan.report.id in plan.done
    assert "Write `training: {preset: gpu}`" in plan.preset_note
    assert not tries
    assert only_run(finished.change(training={"preset": "gpu"}).plan()).name != finished.run.name


def test_runs_from_before_presets_are_for_the_cpu(finished):
    (finished.results / "tiny/preset.txt").unlink()
    config = finished.run / "config.yaml"
    config.write_text(config.read_text().replace("  preset: cpu\n", ""))
    assert only_run(plan_on(finished.change(training=AUTO), CLUSTER)).name == finished.run.name


@pytest.mark.parametrize("kind", ["project", "events"])
def test_results_of_a_gpu_are_whole_on_a_laptop(request, machine, kind, monkeypatch):
    project = request.getfixturevalue(kind)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    machine(USABLE)
    project.change(training=AUTO).run_stages()
    assert project.leaderboard[0]["state"] == "scored"
    machine(None)
    for device in ("auto", "cpu"):
        plan = project.change(training={"device": device}).plan()
        assert plan.report.id in plan.done
        assert re.match(r"training.preset is gpu: .*preset.txt.* Write `training: {preset: cpu}`", plan.preset_note)


def test_nothing_before_training_fixes_the_choice(project, machine):
    project.change(training=AUTO).run_all_before_training()
    machine(USABLE)
    assert project.plan().settings.training.preset == "gpu"


def test_a_dry_run_knows_its_executor_and_fixes_nothing(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.change(training=AUTO)
    on_slurm = project.snakemake("--profile", str(ROOT / "profiles/slurm"), "--dry-run").stdout
    assert on_slurm.count("training.preset is gpu: training will ask the cluster for a GPU") == 1
    assert "training.preset is cpu: this machine has no GPU" in project.snakemake("--jobs", "3", "--dry-run").stdout


def test_fine_tuning_gets_the_network_that_the_weights_fit(finished, machine):
    machine(USABLE)
    finished.change(name="next", training=AUTO | {"init_from": "tiny"})
    assert finished.plan().settings.training.preset == "gpu"
    for source in ("tiny", str(finished.run / "checkpoints/4.pt")):
        plan = finished.change(model={"depth": None}, training={"init_from": source}).plan()
        assert plan.preset_note.startswith("training.preset is cpu: the run of training.init_from")


def test_a_preset_cannot_be_swept(project):
    refusal = project.change(sweep={"grid": {"training.preset": ["cpu", "gpu"]}}).refusal()
    assert "training.preset belongs to the experiment" in refusal


@pytest.mark.parametrize(
    ("shape", "budget", "width", "depth", "patch", "batch", "iterations"),
    [
        ([480, 480, 480], None, 32, 4, [128] * 3, 2, 50_000),
        ([480, 480, 480], 2000, 16, 4, [96] * 3, 2, 50_000),
        ([480, 480, 480], 20_000, 32, 4, [128] * 3, 2, 50_000),
        ([8000, 8000], None, 32, 5, [256, 256], 32, 25_000),
        ([100, 100], None, 32, 5, [112, 112], 4, 2000),
    ],
)
def test_the_sizes_for_images(project, shape, budget, width, depth, patch, batch, iterations):
    """If these change, users' runs on GPUs change under the same keys: raise `DERIVATION_VERSION`."""
    settings = with_sizes(minimal(project, shape, budget_mib=budget))
    training = settings.training
    assert (settings.model.width, settings.model.depth) == (width, depth)
    assert (training.patch, training.batch_size, training.iterations) == (patch, batch, iterations)
    assert (training.precision, settings.prediction.precision, training.keep_last) == ("auto", "auto", 3)


def test_what_the_user_gives_stands_even_if_it_is_the_default_for_a_cpu(project):
    given = {"iterations": 2000, "precision": "fp32", "budget_mib": 80, "validate_every": 100, "patch": [36, 36, 36]}
    settings = with_sizes(minimal(project, [200, 200, 200], **given))
    assert settings.training.model_dump().items() >= given.items()
    assert settings.model.depth == 3, "a fourth level would need sides that are multiples of 8"


def test_so_does_what_a_sweep_gives_and_all_its_runs_train_equally_long(project):
    small = {"datasets": {"train": empty_arrays("small", [64, 64])}, "training": {"precision": "fp32"}}
    plan = minimal(project, [2000, 2000]).change(sweep={"variants": {"small": small, "large": None}}).plan()
    found = [(run.settings.training.precision, run.until) for run in plan.runs.values()]
    assert found == [("fp32", 10_000), ("auto", 10_000)]


def test_a_users_own_model_stays_in_float32(project):
    settings = only_run(minimal(project, [64, 64]).with_own_code().plan()).settings
    assert (settings.training.precision, settings.training.budget_mib) == ("fp32", 6000)


def held_mib(network, *inputs):
    held = {}

    def hold(tensor):
        held[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
        network(*inputs)
    return sum(held.values()) / 2**20


def test_bf16_nearly_doubles_what_fits_the_budget(project):
    project = minimal(project, [2000, 2000], budget_mib=100).change(model={"width": 32})
    settings = with_sizes(project)
    training = settings.training
    network = UNet(1, 4, 32, Levels.of([1, 1], settings.model.pooling))
    assert 40 < held_mib(network, torch.zeros(training.batch_size, 1, *training.patch)) < 100
    in_float32 = with_sizes(project.change(training={"precision": "fp32"})).training
    assert math.prod(training.patch) > 1.5 * math.prod(in_float32.patch)


@pytest.mark.parametrize(("count", "batch", "iterations"), [(500, 64, 2000), (200_000, 256, 31_000)])
def test_the_sizes_for_events(events, count, batch, iterations):
    heads = {"energy": {"kind": "regression", "column": "energy"}}
    events.change(datasets=None, task=None, model=None, training=None)
    events.change(datasets={"a": {"toy": {"events": count}}}, task={"kind": "events", "heads": heads})
    settings = only_run(plan_on(events, CLUSTER)).settings
    assert (settings.model.width, settings.training.precision) == (32, "auto")
    assert (settings.training.batch_size, settings.training.iterations) == (batch, iterations)


@pytest.mark.parametrize("shape", [(1, 64, 64), (4, 16, 16, 16)])
@pytest.mark.slow
def test_an_event_takes_no_more_memory_than_is_reckoned(shape):
    reading = ImageReading("x", shape, "first")
    model = EventModelConfig(width=32, features=256)
    reckoned = 64 * event_mib({"x": reading}, model, 2)
    assert 0.25 * reckoned < held_mib(FAMILIES["cnn"].build(model, [reading], 1), torch.zeros(64, *shape)) < reckoned


@pytest.mark.parametrize("file", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda file: file.stem)
def test_the_examples_are_the_same_on_any_machine(file):
    assert read_settings(with_what_it_builds_on(file)).training.preset == "cpu"


@pytest.mark.parametrize(("budget", "most_gb"), [(None, 24), (40_000, 48)])
@pytest.mark.slow
def test_a_cluster_is_asked_for_the_memory_of_the_host(project, budget, most_gb):
    project = minimal(project, [1024, 1024, 1024], budget_mib=budget)
    training = with_sizes(project).training
    voxels = training.batch_size * math.prod(training.patch)
    request = next(job.resources for job in project.plan().jobs.values() if job.stage == "train")
    # The cache of data, and two batches of six channels for each of seven workers.
    assert 4096 + 7 * 2 * voxels * (16 + 2 * 6) / 2**20 < request.mem_mb < most_gb * 1000
    assert 1 < 60 * request.minutes / (training.iterations * voxels / 3e7) < 12


def test_the_conda_environment_suits_the_jobs(project, machine):
    with_conda = Execution(on_cluster=True, uses_conda=True)
    assert plan_on(project, with_conda).settings.environment == "cpu"
    project.change(training=AUTO)
    assert (project.plan().settings.environment, plan_on(project, with_conda).settings.environment) == ("cpu", "cuda")
    machine(USABLE)
    assert project.plan().settings.environment == "cuda"
    with pytest.raises(UserError, match=r"environment: the jobs would ask the cluster for a GPU, .* `cpu`"):
        plan_on(project.change(environment="cpu"), with_conda)
