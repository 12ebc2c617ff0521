"""The progress of one call's jobs: a line for each stage, the jobs' own messages, and how far the long ones are."""

import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from voxmill.pipeline.folders import Paths
from voxmill.pipeline.jobs import Job
from voxmill.pipeline.relay import Message, RelayReader
from voxmill.terminal.screen import Activity, Screen, format_duration

SECONDS_BETWEEN_LOOKS = 0.5
# A stage that is not listed goes by its name.
STAGE_TITLES = {
    "prepare": "Preparing the data",
    "statistics": "Checking the labels",
    "configure": "Choosing settings",
    "targets": "Computing the targets",
    "sums": "Adding up the inputs",
    "centre": "Averaging the inputs",
    "preview": "Drawing samples",
    "train": "Training",
    "promote": "Choosing the runs that go on",
    "snapshots": "Drawing snapshots",
    "predict": "Predicting",
    "tune": "Tuning",
    "segment": "Segmenting",
    "adopt": "Copying the model",
    "assemble": "Making the ensemble",
    "review": "Reviewing the labels",
    "agglomerate": "Further thresholds",
    "discard": "Deleting predictions",
    "tabulate": "Writing tables",
    "export": "Exporting",
    "score": "Scoring",
    "report": "Writing the report",
}


@dataclass
class _StageProgress:
    """The jobs of one stage. In halving, each round of them counts as a stage of its own."""

    title: str
    left: set[str] = field(default_factory=set)
    done: int = 0
    running: int = 0
    earlier_seconds: float = 0
    busy_since: float = 0

    @property
    def seconds(self) -> float:
        """The time during which at least one of its jobs was running."""
        return self.earlier_seconds + (time.monotonic() - self.busy_since if self.running else 0)

    def count_running(self, change: int) -> None:
        """Note that so many more of its jobs are running, or fewer."""
        self.earlier_seconds = self.seconds
        self.busy_since = time.monotonic()
        self.running += change


@dataclass
class _RunningJob:
    job: Job
    reader: RelayReader
    progress: Message | None = None
    has_explained_failure: bool = False


class ProgressDisplay:
    """Shows the jobs that it is told of. Any thread may tell it, and one of its own reads what the jobs relay."""

    def __init__(self, paths: Paths, screen: Screen) -> None:
        self.paths = paths
        self.screen = screen
        self.stages: dict[str, _StageProgress] = {}
        self.running: dict[str, _RunningJob] = {}
        self.said: set[Message] = set()
        # A signal's handler may log while the main thread holds this.
        self.lock = threading.RLock()
        self.closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def is_expected(self, job: Job) -> bool:
        """Tell whether a job is among those that are known to be left."""
        with self.lock:
            return job.stage in self.stages and job.id in self.stages[job.stage].left

    def expect(self, jobs: Iterable[Job]) -> None:
        """Note jobs or bundles that are yet to run."""
        with self.lock:
            for job in jobs:
                stage = self.stages.setdefault(job.stage, _StageProgress(STAGE_TITLES.get(job.stage, job.stage)))
                stage.left.add(job.id)

    def job_started(self, job: Job) -> None:
        """Start listening to a job. On a cluster, it has only been submitted."""
        with self.lock:
            self.expect([job])
            self._stop_listening(job)
            self.stages[job.stage].count_running(1)
            self.running[job.id] = _RunningJob(job, RelayReader(self.paths.relay(job.id)))

    def job_finished(self, job: Job) -> None:
        """Show a job's last messages, and its stage's line if it was the last of those."""
        with self.lock:
            self._stop_listening(job)
            stage = self.stages[job.stage]
            stage.left.discard(job.id)
            stage.done += 1
            if not stage.left:
                del self.stages[job.stage]
                self.screen.show(self._activities())
                self.screen.say(f"{stage.title}: done in {format_duration(stage.seconds)}")

    def job_failed(self, job: Job) -> bool:
        """Show a job's last messages, and return whether they say why it failed. It may be started again."""
        with self.lock:
            return self._stop_listening(job)

    def say(self, text: str) -> None:
        """Show a line that stays."""
        with self.lock:
            self.screen.say(text)

    def close(self) -> None:
        """Show all messages that are left, and remove the bars."""
        with self.lock:
            if self.closed.is_set():
                return
            self.closed.set()
            for running in list(self.running.values()):
                self._stop_listening(running.job)
            self.screen.show({})
            shutil.rmtree(self.paths.relays, ignore_errors=True)

    def _follow(self) -> None:
        while not self.closed.wait(SECONDS_BETWEEN_LOOKS):
            with self.lock:
                for running in self.running.values():
                    self._listen(running)
                self.screen.show(self._activities())

    def _listen(self, running: _RunningJob) -> None:
        for message in running.reader.read():
            if message.total:
                running.progress = message if message.done < message.total else None
                continue
            running.has_explained_failure |= message.explains_failure
            # Several jobs of a run may say the same, as of the device that they use.
            if message not in self.said:
                self.said.add(message)
                self.screen.say(f"  {message.label}: {message.text}")

    def _stop_listening(self, job: Job) -> bool:
        running = self.running.pop(job.id, None)
        if not running:
            return False
        self.stages[job.stage].count_running(-1)
        self._listen(running)
        return running.has_explained_failure

    def _activities(self) -> dict[str, Activity]:
        """Return an activity for each job that tells its progress, and one for each stage with any other jobs left."""
        activities = {}
        for name, stage in self.stages.items():
            of_stage = [running for running in self.running.values() if running.job.stage == name]
            # There may be hundreds of shards, and their number says how far the stage is.
            telling = {
                running.job.id: running.progress for running in of_stage if running.progress and not running.job.shard
            }
            if of_stage and len(telling) < len(stage.left):
                total = stage.done + len(stage.left)
                count = f"{stage.done} of {total} jobs done, " if total > 1 else ""
                duration = format_duration(stage.seconds)
                activities[name] = Activity(f"{stage.title}: {count}{duration} so far", stage.done / total)
            for job_id, progress in telling.items():
                activities[job_id] = _job_activity(stage, name, progress)
        return activities


def _job_activity(stage: _StageProgress, stage_name: str, progress: Message) -> Activity:
    title = stage.title if progress.label == stage_name else f"{stage.title} {progress.label}"
    left = "" if progress.seconds_left is None else f", {format_duration(progress.seconds_left)} left"
    return Activity(f"{title}{left}: {progress.text}", progress.done / progress.total)
