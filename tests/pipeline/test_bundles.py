"""The number of jobs follows the amount of work, and not the number of datasets or files."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from projects import write_h5

from voxmill.config.experiment import Jobs
from voxmill.images import prepare as images_prepare
from voxmill.images.phantom import tissue
from voxmill.job import run_job
from voxmill.pipeline.jobs import BUNDLE_SHARE, Job, bundle_jobs
from voxmill.pipeline.stage import ResourceEstimate
from voxmill.planner import pending_jobs
from voxmill.session import Session


def scheduled(project):
    return Counter(job.stage for job in pending_jobs(project.plan()))


def test_twenty_crops_are_as_many_jobs_as_one(project):
    with_one = scheduled(project)
    for seed in range(2, 21):
        raw, labels = tissue((45, 80), seed)
        write_h5(f"{seed}.h5", raw=raw, labels=labels)
        crop = {"raw": f"{seed}.h5/raw", "labels": f"{seed}.h5/labels", "voxel_size": [4, 4]}
        project.change(datasets={f"crop{seed}": crop})
    assert len(project.plan().jobs) > 160
    assert scheduled(project) == with_one
    assert with_one.total() < 20


def test_small_files_of_events_are_summed_together(project):
    (project.folder / "events").mkdir()
    for seed in range(100):
        rng = np.random.default_rng(seed)
        write_h5(f"events/{seed}.h5", x=rng.random((20, 6, 6)), y=np.rec.fromarrays([rng.random(20)], names="energy"))
    task = {"kind": "events", "heads": {"e": {"kind": "regression", "column": "energy"}}}
    project.change(datasets=None, task=None, model=None, training=None)
    project.change(datasets={"a": {"files": "events"}}, task=task)
    assert scheduled(project)["sums"] == 1
    assert scheduled(project.change(jobs={"minutes": 0}))["sums"] == 100


def test_a_member_that_fails_costs_the_others_nothing(project, capsys):
    write_h5("halves.h5", labels=np.full((45, 80), 0.5))
    project.change(datasets={"a": {"split": "test", "raw": "test.h5", "labels": "halves.h5", "voxel_size": [4, 4]}})
    session = Session.begin([project.config], {})
    plan = session.plan
    (bad,) = (job.id for job in plan.jobs.values() if (job.dataset, job.role) == ("a", "labels"))
    bundle = plan.bundles[plan.scheduled_as(bad)]
    assert bundle.members[-1] != bad
    with pytest.raises(SystemExit):
        run_job(session.plan_file, bundle.id)
    assert "datasets.a.labels" in capsys.readouterr().err
    assert "which is no id" in plan.paths.logged_error(bad)
    assert not plan.paths.marker(bundle.id).exists()
    assert project.plan().done == [member for member in bundle.members if member != bad]


def test_a_second_attempt_does_only_the_members_that_crashed(project, monkeypatch):
    session = Session.begin([project.config], {})
    bundle = next(iter(session.plan.bundles.values()))
    calls, prepare = [], images_prepare.prepare

    def crashing_at_first(context, result):
        calls.append(context.job.id)
        if len(calls) == 1:
            raise RuntimeError
        prepare(context, result)

    monkeypatch.setattr(images_prepare, "prepare", crashing_at_first)
    with pytest.raises(SystemExit):
        run_job(session.plan_file, bundle.id)
    logs = [session.plan.paths.log(member).read_text() for member in bundle.members[1:]]
    run_job(session.plan_file, bundle.id)
    assert calls == [*bundle.members, bundle.members[0]]
    assert logs == [session.plan.paths.log(member).read_text() for member in bundle.members[1:]]


def test_no_run_waits_for_the_jobs_of_another(project):
    plan = project.change(sweep={"grid": {"task.lsds.sigma": [8, 12]}}).plan()
    for bundle in plan.bundles.values():
        if bundle.stage in ("configure", "targets"):
            assert len({plan.jobs[member].run for member in bundle.members}) == 1
    assert scheduled(project)["targets"] == 2


@given(st.data())
def test_bundles_are_short_and_make_no_cycle(data):
    jobs = {}
    for number in range(data.draw(st.integers(1, 25))):
        needs = data.draw(st.lists(st.sampled_from(list(jobs)), max_size=3, unique=True)) if jobs else []
        estimate = ResourceEstimate(data.draw(st.sampled_from([0, 0.1, 0.4, 3])))
        job = Job(data.draw(st.sampled_from("ab")), str(number), needs, estimates=[estimate])
        jobs[job.id] = job
    bundles = bundle_jobs(jobs, set(jobs), Jobs())
    members = [member for bundle in bundles.values() for member in bundle.members]
    assert len(members) == len(set(members))
    for bundle in bundles.values():
        assert sum(estimate.minutes for estimate in bundle.estimates) <= BUNDLE_SHARE * Jobs().minutes
    waiting = [*bundles.values(), *(job for job in jobs.values() if job.id not in members)]
    done = set()
    while ready := [job for job in waiting if done.issuperset(job.needs)]:
        done.update(name for job in ready for name in job.members or [job.id])
        waiting = [job for job in waiting if job not in ready]
    assert done == set(jobs)
