"""Starts and inspects the tests' own processes."""

import os
import select
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TERMINATE_TIMEOUT_SECONDS = 40
POLL_SECONDS = 0.05
LOOPBACK_ADDRESS = "0100007F"  # 127.0.0.1, as /proc/net/tcp writes it.
TCP_LISTEN_STATE = "0A"


def get_python_path():
    """Return a PYTHONPATH with which a child process imports the same modules as this one."""
    return os.pathsep.join(map(os.path.abspath, [ROOT, *sys.path]))


@contextmanager
def start_python(*arguments, **variables):
    """Run Python with piped text I/O and extra environment `variables`. Terminate it on exit."""
    defaults = {
        "PYTHONPATH": get_python_path(),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | defaults | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        process.terminate()  # A launcher forwards SIGTERM to its ranks.
        with suppress(subprocess.TimeoutExpired):
            process.wait(TERMINATE_TIMEOUT_SECONDS)
        process.kill()


def start_torchrun(process_count, *arguments, **variables):
    """Like `start_python`, for a torchrun job whose ranks run on this machine."""
    options = ("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={process_count}")
    return start_python("-m", "torch.distributed.run", *options, *arguments, **variables)


def read_line(process, timeout_seconds=120):
    """The process must wait for input after each line, because `select` misses buffered lines."""
    readable, _, _ = select.select([process.stdout], [], [], timeout_seconds)
    assert readable, f"the process printed nothing in {timeout_seconds} s"
    return process.stdout.readline()


def is_running(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        stat_line = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
    fields_after_name = stat_line.rpartition(")")[2].split()
    return fields_after_name[0] != "Z"


def get_open_files(pid):
    targets = []
    for descriptor_path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):  # The descriptor may have been closed meanwhile.
            targets.append(os.readlink(descriptor_path))
    return targets


def get_listening_addresses(pid):
    """Return the IP addresses of the process's TCP listeners, in the format of LOOPBACK_ADDRESS."""
    open_files = get_open_files(pid)
    addresses = set()
    for table_path in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table_path.read_text().splitlines()[1:]:
            fields = line.split()
            local_address = fields[1].partition(":")[0]
            state = fields[3]
            inode = fields[9]
            if state == TCP_LISTEN_STATE and f"socket:[{inode}]" in open_files:
                addresses.add(local_address)
    return addresses


def wait_until(condition, timeout_seconds):
    """Poll `condition` until it is true or the timeout expires, and return its final value."""
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return condition()
