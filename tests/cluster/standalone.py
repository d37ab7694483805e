"""A real standalone cluster on loopback, whose workers have neither our source nor our files."""

import contextlib
import io
import json
import multiprocessing
import os
import site
import subprocess
import sysconfig
import urllib.request
import venv
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from tests.servers import ROOT, free_ports, kill_tree, running, wait_for

# Besides Java, those that choose kernels: other kernels round otherwise than the local run's.
KEPT = ("JAVA_HOME", "OPENBLAS_", "NPY_", "MKL_", "ONEDNN_", "ATEN_")


@dataclass
class Cluster:
    master: str
    ui: str
    pid: int
    logs: Path
    python: Path  # has the dependencies alone
    private: Path  # a folder that only drivers see

    def state(self):
        with (
            contextlib.suppress(OSError, json.JSONDecodeError),
            urllib.request.urlopen(f"{self.ui}/json/") as page,
        ):
            return json.load(page)
        return {}

    def busy_executors(self):
        """Return the executors that have a Python worker running on a core at this moment."""
        busy = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() == "running" and "pyspark.daemon" in process.cmdline():
                    busy.append(next(p for p in process.parents() if p.name() == "java"))
        return busy


def kill_executor(executor):
    """Kill an executor, and delete its copies of the jars, which its worker would keep.

    The jars for S3 take 700 MB, and each executor that replaces a dead one copies them again.
    """
    folder = Path(executor.cwd())
    kill_tree(executor.pid)
    for jar in folder.glob("*.jar"):
        jar.unlink()


def bare_python(folder):
    """Make an interpreter that sees our site-packages, but not the `.pth` that adds the source."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "bin" / "python"
    probe = subprocess.run([python, "-Ic", "import pyspark, ndspark"], capture_output=True)
    assert b"No module named 'ndspark'" in probe.stderr
    return python


@contextlib.contextmanager
def standalone(folder, cores=1):
    port, python, private = free_ports(4), bare_python(folder / "python"), folder / "private"
    private.mkdir()
    # In a mount namespace of its own, the cluster finds the private folder empty.
    hidden = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', private]
    command = [*hidden, "env", "-i", f"PATH={os.environ['PATH']}", f"PYSPARK_PYTHON={python}"]
    command += [f"{name}={value}" for name, value in os.environ.items() if name.startswith(KEPT)]
    command += [f"MASTER_PORT={port}", f"UI_PORT={port + 1}", f"WORKER_CORES={cores}"]
    command += [ROOT / "cluster" / "local.sh", folder / "logs"]
    with running(command, folder / "local.log", cwd=folder) as process:
        urls = f"spark://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        cluster = Cluster(*urls, process.pid, folder / "logs", python, private)
        wait_for(lambda: cluster.state().get("aliveworkers") == 2, process)
        yield cluster


@contextlib.contextmanager
def other_process(log, **variables):
    """Yield `submit(function, *arguments)` for one new process, which may hold its own session."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _log_to, (log,)) as pool:
        with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
            pid = pool.submit(os.getpid).result()
        try:
            yield pool.submit
        finally:
            kill_tree(pid)


def _log_to(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)


def start_session(master, conf, **options):
    from ndspark.spark_ext import session

    session(master, conf, **options)


def job(*arguments):
    """Run `ndspark ARGUMENTS --json` in this process, and return what it prints."""
    from ndspark.jobs.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main([*map(str, arguments), "--json"])
        except SystemExit as stop:
            assert stop.code == 0, f"{arguments} failed: see the driver's log"
    return json.loads(out.getvalue())
