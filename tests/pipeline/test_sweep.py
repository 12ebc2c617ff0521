import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.config.experiment import Halving
from voxmill.pipeline.halving import halving_rungs
from voxmill.pipeline.sweep import halton

RATES = {"training.optimizer.lr": {"min": "1e-4", "max": "1e-1", "log": True}}


def runs(project, **sweep):
    return list(project.change(sweep=None).change(sweep=sweep).plan().runs.values())


def test_variants_are_merged_in_and_combine_with_the_grid_and_the_seeds(project):
    variants = {
        "plain": {"model": {}, "training": {}},
        "described": {"task.lsds": {"sigma": 12}, "training": {"optimizer": {"lr": 0.01}}},
        "embedded": {"task": {"kind": "embedding"}},
    }
    found = runs(project, variants=variants, grid={"model.width": [2, 4]}, seeds=2)
    assert [run.name[:-9] for run in found[3:5]] == ["plain_width-4_seed-1", "described_width-2_seed-0"]
    assert len(found) == 12
    plain, described, embedded = (run.settings for run in found[::4])
    assert (plain.task.lsds, described.task.lsds.sigma, embedded.task.kind) == (None, 12, "embedding")
    assert (described.training.optimizer.lr, described.training.patch) == (0.01, [16, 16])
    assert (plain.model.depth, plain.training.iterations) == (2, 6)
    assert described.task.decoder == plain.task.decoder


def test_a_variant_or_a_seed_that_changes_nothing_is_the_run_that_was_there(project):
    (before,) = runs(project)
    assert runs(project, variants={"as_it_was": None}, seeds=2)[0].key == before.key


@pytest.mark.parametrize("order", [1, -1])
def test_a_section_and_a_setting_in_it_both_count(project, order):
    given = [("training.optimizer", "SGD"), ("training.optimizer.lr", 0.1), ("task.lsds", True), ("task.lsds.sigma", 9)]
    project.change(training={"optimizer": {"weight_decay": 0.5}})
    for sweep in ({"variants": {"a": dict(given[::order])}}, {"grid": {key: [own] for key, own in given[::order]}}):
        (settings,) = (run.settings for run in runs(project, **sweep))
        assert settings.training.optimizer.keyed() == {"kind": "SGD", "lr": 0.1, "weight_decay": 0.5}
        assert settings.task.lsds.sigma == 9


def test_samples_follow_their_seed_and_stay_when_more_are_drawn(project):
    def drawn(**more):
        return [tuple(run.swept.values()) for run in runs(project, ranges=RATES | widths, **more)]

    widths = {"model.width": {"min": 2, "max": 4}}
    eight = drawn()
    assert drawn(samples=12)[:8] == eight != drawn(sample_seed=1)
    assert sorted(int((math.log10(rate) + 4) / 3 * 8) for rate, _ in eight) == list(range(8))
    assert {width for _, width in eight} == {2, 3, 4}


@given(st.sampled_from([2, 3, 7]), st.integers(0, 99), st.integers(0, 99))
def test_samples_in_a_row_leave_no_part_empty(base, first, seed):
    assert sorted(int(halton(first + n, base, seed) * base**2) for n in range(base**2)) == list(range(base**2))


@given(st.integers(1, 1000), st.integers(1, 10**6), st.integers(2, 5), st.integers(1, 4))
def test_rungs_rise_and_narrow_down_to_the_finalists(points, iterations, factor, finalists):
    rungs = halving_rungs(points, iterations, Halving(factor=factor, finalists=finalists))
    assert all(a.iteration < b.iteration and a.keep > b.keep for a, b in itertools.pairwise(rungs))
    assert all(100 <= rung.iteration < iterations and finalists <= rung.keep < points for rung in rungs)
    assert [rung.keep for rung in rungs[-1:]] == [finalists] * (points > finalists and iterations >= 100 * factor)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"ranges": {"model.width": [2, 8]}}, "sweep.ranges.model.width: write DOTTED.KEY: {min"),
        ({"ranges": {"model.width": {"min": 8, "max": 2}}}, "2 is not above `min`"),
        ({"ranges": {"model.width": {"min": 2, "max": 4}}}, "only 3 different samples"),
        ({"ranges": {"model.widht": {"min": 2, "max": 40}}}, 'Did you mean "width"'),
        ({"ranges": {"training.clip": {"min": 0, "max": 1, "log": True}}}, "must be above 0"),
        ({"ranges": {"training.favour_rare": {"min": 0, "max": 2}}}, "training.favour_rare: 2.0 is not allowed"),
        ({"ranges": RATES, "grid": {"training.optimizer.lr": [1]}}, "is set by sweep.ranges too"),
        ({"grid": {"learning_rate": [1]}}, "Give its whole dotted key: training.optimizer.lr."),
        ({"grid": {"task.lsds": [False, True], "task.lsds.sigma": [12]}}, "task.lsds is switched off"),
        ({"variants": {"a": {"task.lsds": False}}, "grid": {"task.lsds.sigma": [12]}}, "it switches off what"),
        ({"samples": 4}, "no `ranges` to draw from"),
        ({"seeds": 2, "grid": {"training.seed": [1]}}, "is set by sweep.seeds too"),
        ({"variants": {"a": {"model": {"width": 2}}}, "grid": {"model.width": [4]}}, "is set by sweep.grid too"),
        ({"variants": {"a": {"name": "other"}}}, "belongs to the experiment"),
        ({"variants": {"a": {"task.kind": "embeding"}}}, "sweep.variants.a: task.kind: "),
        ({"variants": {"a": {}, "b": {"model.width": 4}}}, "are the same run"),
        ({"grid": {"training.iterations": [200, 400, 800]}, "halving": True}, "Give one training.iterations for all"),
        ({"ranges": RATES, "samples": 600, "seeds": 2}, "1,200 combinations"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(project, sweep, message):
    assert message in project.change(sweep=sweep).refusal()
