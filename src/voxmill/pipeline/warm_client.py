"""What Snakemake calls in place of Python while the server of `warm_start.py` runs: `warm_client.py SOCKET ARGS...`.

It must start in milliseconds, so it imports nothing of voxmill, and little else.
"""

import marshal
import os
import signal
import socket
import sys

# Only a script with this in it is voxmill's. Those of the user's own rules get a fresh Python.
JOB_SIGN = b"from voxmill.job import run_snakemake_job"
# Ctrl-C is not among these. It reaches the job directly, and a second one would not let a trainer save its work.
FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
NUMBER_BYTES = 4


def encode_number(number: int) -> bytes:
    """Return a process id or an exit status as the server sends it."""
    return number.to_bytes(NUMBER_BYTES, signed=True)


def _receive_number(connection: socket.socket) -> int | None:
    """Return the next number from the server, or `None` if it is gone."""
    try:
        message = connection.recv(NUMBER_BYTES, socket.MSG_WAITALL)
    except OSError:
        return None
    return int.from_bytes(message, signed=True) if message else None


def _is_job(arguments: list[str]) -> bool:
    if len(arguments) != 1 or not arguments[0].endswith(".py"):
        return False
    with open(arguments[0], "rb") as script:  # noqa: PTH123 (pathlib is slow to import)
        return JOB_SIGN in script.read()


def _run_warm(address: str, script: str) -> int | None:
    """Let the server run a script, and return its exit status. Return `None` if the server has not taken it."""
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(address):
            return None
        job = _receive_number(connection)
        if job is None:
            return None
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in FORWARDED_SIGNALS:
            signal.signal(number, lambda number, _: os.kill(job, number))
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(marshal.dumps((script, os.getcwd(), dict(os.environ))))  # noqa: PTH109
        status = _receive_number(connection)
    if status is None:
        print(f"The job's process ({job}) was stopped, ran out of memory, or crashed.", file=sys.stderr)
        return 128 + signal.SIGKILL
    return status


def main(address: str, *arguments: str) -> None:
    """Run a job's script in the server, and anything else in a fresh Python."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _run_warm(address, arguments[0]) if _is_job(list(arguments)) else None
    if status is None:
        os.execv(sys.executable, [sys.executable, *arguments])
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
