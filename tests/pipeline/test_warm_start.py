"""A job that is forked from the server behaves as one in a Python of its own does."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
from projects import wait_for

from voxmill.pipeline import warm_client, warm_start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs start warm only on Linux")

JOB = f"import os, sys, tempfile, time\nwarm = 'torch' in sys.modules\n{warm_client.JOB_SIGN.decode()}\n"


@pytest.fixture(scope="module")
def python():
    with warm_start.serving(sys.executable) as command:
        yield shlex.split(command)


@pytest.fixture
def start(python, tmp_path):
    def start(code, command=python, **variables):
        (tmp_path / "script.py").write_text(code)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, "script.py"], cwd=tmp_path, env=os.environ | variables, **streams)

    return start


def test_a_job_has_the_clients_streams_folder_and_environment(start, tmp_path):
    job = start(JOB + "print(warm, os.getcwd(), tempfile.gettempdir()); sys.exit('why')", TMPDIR=str(tmp_path))
    assert (job.communicate(), job.returncode) == ((f"True {tmp_path} {tmp_path}\n", "why\n"), 1)


@pytest.mark.parametrize(("code", "status"), [("pass", 0), ("sys.exit(143)", 143), ("1 / 0", 1), ("os.abort()", 137)])
def test_the_client_leaves_with_the_jobs_status(start, code, status):
    job = start(JOB + code)
    job.communicate()
    assert job.returncode == status


def test_nothing_of_one_job_reaches_the_next(start):
    start(JOB + "sys.left_behind = os.environ['LEFT_BEHIND'] = '1'").communicate()
    said, _ = start(JOB + "print(hasattr(sys, 'left_behind'), 'LEFT_BEHIND' in os.environ)").communicate()
    assert said == "False False\n"


def test_a_jobs_threads_and_exit_handlers_get_to_finish(start):
    code = (
        "import atexit, threading; atexit.register(print, 'handler'); threading.Timer(0.2, print, ['thread']).start()"
    )
    assert start(JOB + code).communicate()[0] == "thread\nhandler\n"


@pytest.mark.parametrize("threads", [1, 2])
def test_the_libraries_use_the_jobs_threads(start, threads):
    code = "import threadpoolctl; print({pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    assert start(JOB + code, OMP_NUM_THREADS=str(threads)).communicate()[0] == f"{{{threads}}}\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_client_stops_the_job(start, tmp_path, number):
    code = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: [open('stopped', 'w'), sys.exit(3)])\n"
    job = start(JOB + code + "open('started', 'w'); time.sleep(60)")
    wait_for((tmp_path / "started").exists)
    job.send_signal(number)
    job.communicate()
    assert (tmp_path / "stopped").exists()
    assert job.returncode == (3 if number == signal.SIGTERM else -number)


def test_the_server_asks_nothing_of_cuda_before_it_forks():
    """A build of torch without CUDA could not show that it was started, so the calls that would start it are noted."""
    code = """
import torch
calls = []
for name in ("_lazy_init", "init", "get_device_properties", "current_device"):
    setattr(torch.cuda, name, lambda *_, name=name: calls.append(name))
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
from voxmill.pipeline import warm_start
warm_start._import_everything()
print(calls)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_users_own_script_gets_a_fresh_python(start):
    assert start("import sys; print('numpy' in sys.modules, sys.prefix)").communicate()[0] == f"False {sys.prefix}\n"


def test_without_the_server_a_job_starts_cold(start, python):
    assert start(JOB + "print(warm)", [*python[:-1], "gone"]).communicate()[0] == "False\n"
