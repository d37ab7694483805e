"""Start and stop the processes that tests and benchmarks run against, all on loopback."""

import os
import random
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools" / "bin"  # `make tools` fills it


def free_ports(count):
    """Return the first of `count` free ports in a row, with those 10000 higher free as well."""
    while True:
        first = random.SystemRandom().randrange(10000, 20000)
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                for offset in (0, 10000):
                    held.enter_context(socket.socket()).bind(("127.0.0.1", port + offset))
            return first


def wait_for(condition, process=None, seconds=120):
    """Return the first true value of `condition()`. Fail if `process` ends before that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, f"{process.args} ended early"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def kill_tree(pid):
    """Kill a process that we started, and its descendants, with no chance to clean up."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def running(command, log, cwd=None, **variables):
    """Run a command for the length of a `with`, its output in the file `log`."""
    env = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    env |= {name: str(value) for name, value in variables.items()}
    with open(log, "w") as output:
        process = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()
