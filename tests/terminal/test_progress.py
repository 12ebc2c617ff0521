import fcntl
import io
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from projects import wait_for

from voxmill.pipeline import relay
from voxmill.pipeline.runner import log, log_to
from voxmill.project import SNAKEFILE
from voxmill.terminal import screen
from voxmill.terminal.progress import ProgressDisplay


@pytest.fixture
def listening(finished, monkeypatch):
    """Returns a function that starts a job of a stage in a display, and the display with its stream."""
    monkeypatch.setenv(relay.RELAY_VARIABLE, "")
    monkeypatch.setattr(relay, "SHORTEST_INTERVAL", 0)
    monkeypatch.setattr(screen, "SHORTEST_INTERVAL", 0)
    plan = finished.plan()
    stream = io.StringIO()
    display = ProgressDisplay(plan.paths, screen.open_screen(stream))

    def start(stage):
        job = next(job for job in plan.jobs.values() if job.stage == stage)
        display.job_started(job)
        relay.connect(plan.paths.relay(job.id))
        log_to([], job.label)
        return job

    yield start, display, stream
    display.close()
    os.environ.pop(relay.RELAY_VARIABLE, None)
    log_to([], "")


def test_a_jobs_messages_come_once_as_text_and_before_its_stages_line(listening, capsys):
    start, display, stream = listening
    job = start("train")
    for _ in range(2):
        log.warning("a\x1b[2J\nb")
    log.debug("hidden")
    display.job_finished(job)
    said = re.sub(r"Training: .* so far\n", "", stream.getvalue())
    assert re.fullmatch(rf"  {job.run}: a\\x1b\[2J\nb\nTraining: done in \d+ s\n", said)
    assert not capsys.readouterr().err


def test_a_failure_counts_as_explained_only_with_an_error(listening):
    start, display, _ = listening
    job = start("train")
    log.warning("this is odd")
    assert not display.job_failed(job)
    start("train")
    log.error("this is wrong")
    assert display.job_failed(job)


def test_tuning_tells_how_far_it_is(listening, finished):
    start, _, _ = listening
    finished.change(task={"decoder": {"short_bias": [0.4, 0.5, 0.6]}})
    job = start("tune")
    finished.run_stages(until="tune")
    relayed = finished.plan().paths.relay(job.id).read_text()
    assert "validation part 1 of 1, decoder setting 3" in relayed


def test_progress_reaches_a_pipe_as_lines(listening):
    start, _, stream = listening
    job = start("tune")
    meter = relay.ProgressMeter(10)
    for done in (1, 2):
        meter.update(done, f"part {done} of 10")
    wait_for(lambda: re.search(rf"^Tuning {job.run}, \d+ s left: part 2 of 10$", stream.getvalue(), re.MULTILINE), 10)


def test_an_error_is_heard_though_the_relay_cannot_be_written(listening, capsys, monkeypatch):
    monkeypatch.setenv(relay.RELAY_VARIABLE, "no such folder/relay")
    log_to([], "run")
    log.error("the disk is full")
    assert capsys.readouterr().err == "run: the disk is full\n"


@pytest.mark.slow
def test_a_terminal_gets_a_bar_for_each_run(project):
    project.change(sweep={"seeds": 2}, training={"iterations": 600, "validate_every": 200})
    project.run_all_before_training()
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
    written = b""
    with subprocess.Popen(project.command("train"), stdout=writer, stderr=writer, env=os.environ | {"TERM": "xterm"}):
        os.close(writer)
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                written += chunk
    os.close(reader)
    text = written.decode()
    for run in project.runs:
        assert re.search(rf"\r *\d+% \|.{{10}}\| Training {run.name}, .* left: iteration \d+ of 600, loss", text)
    assert "Training: done in" in text


@pytest.mark.slow
def test_snakemakes_account_comes_back_on_request_and_its_commands_still_speak(project):
    assert "Job stats" in project.snakemake("--dry-run").stdout
    assert "digraph" in project.snakemake("--rulegraph").stdout
    said = project.snakemake("statistics", "--verbose").stdout
    assert "localrule measure_dataset:" in said
    assert ": done in " not in said
    assert "iteration 6 of 6" in project.snakemake("train", "--verbose").stdout


@pytest.mark.slow
def test_the_users_own_rule_is_announced_and_its_failure_shown(project):
    snakefile = project.folder / "Snakefile"
    snakefile.write_text(f'include: {SNAKEFILE!r}\nrule mine:\n    output: "mine.txt"\n    shell: "exit 3"\n')
    said = project.snakemake("mine", snakefile=snakefile, check=False).stdout
    assert "localrule mine:" in said
    assert "exit status 3" in said


@pytest.mark.slow
def test_a_job_that_dies_without_a_word_is_named(project):
    project.with_own_code()
    with (project.folder / "nets.py").open("a") as file:
        file.write("\nimport os\nos.kill(os.getpid(), 9)\n")
    project.run_all_before_training()
    done = project.snakemake("train", check=False)
    assert done.returncode != 0
    assert done.stdout.count("Error in rule train_run") == 1
