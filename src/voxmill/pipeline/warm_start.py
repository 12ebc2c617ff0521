"""Local jobs start warm: each is forked from one process that has imported the libraries already.

Importing torch and the rest takes longer than most jobs do. Snakemake still schedules each job and starts a process
for it, but that process is `warm_client.py`. It hands its script, environment and streams to this server, and leaves
with the job's status. Whatever the server cannot take, the client runs in a Python of its own.
"""

import atexit
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from voxmill.cpu_tuning import tune_for_cpu
from voxmill.pipeline import warm_client

# Jobs import these only as they go. torch's optimizers import its compiler.
LIBRARIES = (
    "matplotlib.backends.backend_agg",
    "scipy.ndimage",
    "skimage.measure",
    "skimage.segmentation",
    "snakemake.iocontainers",
    "snakemake.logging",
    "torch._dynamo",
)
# No job imports the modules whose names start with these.
NOT_FOR_JOBS = ("voxmill.tracking.", "voxmill.pyfunc", "voxmill.cli", "voxmill.viewing")
# A process that has started threads or CUDA cannot be forked safely. With these, importing starts neither.
WHILE_IMPORTING = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


@contextmanager
def serving(python: str) -> Iterator[str]:
    """Run the server, and yield the shell command to use in place of `python`. That is `python` if there is none."""
    # Only its owner can enter the folder, and so reach the socket.
    with tempfile.TemporaryDirectory(prefix="voxmill-") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder, "socket"))
        # macOS's system libraries do not survive a fork.
        if sys.platform != "linux" or not _listen(listener, address):
            yield shlex.quote(python)
            return
        command = [python, "-P", "-m", __name__, str(listener.fileno())]
        variables = os.environ | WHILE_IMPORTING
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables):
            # Clients queue while the server imports. If it dies, they are refused, and start cold.
            listener.close()
            yield shlex.join([python, "-I", "-S", warm_client.__file__, address])


def _listen(listener: socket.socket, address: str) -> bool:
    """Try to listen at a path. It may be too long for a socket, or on a file system that has none."""
    try:
        listener.bind(address)
    except OSError:
        return False
    listener.listen(socket.SOMAXCONN)
    return True


def _serve(listener: socket.socket) -> None:
    """Fork a job for each client, until standard input closes, as it also does when Snakemake is killed."""
    # Ctrl-C reaches the whole process group, and is for the jobs to handle.
    usual_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_for_cpu()
    _import_everything()
    if sys.modules["torch"].cuda.is_initialized():
        # No forked job could use a GPU. Without the server, all start cold.
        return
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGINT, usual_handler)
                _become_job(connection)
        _collect_ended_jobs(os.WNOHANG)
    listener.close()
    _collect_ended_jobs(0)


def _import_everything() -> None:
    # Imports make many objects and no garbage, and a search for some would copy the server's memory into each job.
    gc.disable()
    modules = [module.name for module in pkgutil.walk_packages([str(Path(__file__).parents[1])], "voxmill.")]
    for name in [*modules, *LIBRARIES]:
        if not name.startswith(NOT_FOR_JOBS) and name != __spec__.name:
            importlib.import_module(name)
    _prepare_numba()
    gc.freeze()
    gc.enable()


def _prepare_numba() -> None:
    """Fill numba's tables, which it would do at the first call of a compiled loop in each job."""
    from numba.core.registry import cpu_target

    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()


def _collect_ended_jobs(options: int) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass


def _become_job(connection: socket.socket) -> NoReturn:
    """Take the client's place, run its script, and tell it the status."""
    status = 1
    try:
        connection.sendall(warm_client.encode_number(os.getpid()))
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        with connection.makefile("rb") as request:
            script, folder, environment = marshal.load(request)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        # The server has remembered its own temporary folder, and its libraries' exit handlers are its own to run.
        tempfile.tempdir = None
        atexit._clear()
        _use_threads(int(environment.get("OMP_NUM_THREADS", 1)))
        threading.Thread(target=_end_with_client, args=[connection], daemon=True).start()
        status = _run_script(script)
        connection.sendall(warm_client.encode_number(status))
    finally:
        # Taking all those libraries apart again would take as long as a short job.
        os._exit(status)


def _use_threads(threads: int) -> None:
    """Give the libraries the job's number of threads, which they would have read from its environment."""
    import zarr
    from threadpoolctl import threadpool_limits

    if threads > 1:
        threadpool_limits(threads)
    zarr.config.set({"threading.max_workers": int(os.environ.get("ZARR_THREADING__MAX_WORKERS", threads + 1))})


def _end_with_client(connection: socket.socket) -> None:
    """Stop the job if its client is killed, since Snakemake then takes the job for ended."""
    with suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _run_script(script: str) -> int:
    """Run a script as Python would, and return its exit status."""
    sys.argv = [script]
    status = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
        status = 1 if isinstance(request.code, str) else request.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    # The user's own code may count on these, as to finish writing its files.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
