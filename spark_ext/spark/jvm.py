"""Launch Spark's JVM, with the settings that cannot change later, and stop its work."""

import os
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import site

_STOP_SECONDS = 8  # Docker kills a container 10 s after it asks it to stop.


def is_local_master(master: str) -> bool:
    """Tell whether a master runs its tasks inside the driver's JVM, as `local-cluster` does not."""
    return master.partition("[")[0] == "local"


def launch(jar_settings: dict[str, str], user_settings: dict[str, str]) -> None:
    """Start the JVM, but no session yet."""
    _check_java()
    site_settings = site.read_before_launch()
    configured = site_settings | user_settings
    settings = site.merge_settings(jar_settings, site_settings, user_settings)
    # Given now, these would replace the site's values, with which they are to be joined later.
    for name in ("spark.sql.extensions", site.REDACTION):
        settings.pop(name, None)
    master = configured.get("spark.master", "local")
    if master.startswith("local") and "spark.driver.host" not in configured:
        # No other machine needs to reach the driver, so it listens on loopback only.
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    packages = settings.get(site.PACKAGES, "")
    with (
        _environment(_launch_variables(master, settings)),
        _download_lock(packages, site.ivy_home(configured)),
    ):
        try:
            SparkContext._ensure_initialized(conf=SparkConf().setAll(list(settings.items())))
        except PySparkRuntimeError as error:
            if error.getCondition() != "JAVA_GATEWAY_EXITED" or not packages:
                raise
            raise UserError(
                f"Spark did not start, and its output says why. It had to fetch {packages} from "
                "Maven Central: for a mirror, set spark.jars.repositories."
            ) from None


def stop_work() -> None:
    """End Spark's tasks, and the JVM if this process launched it. A signal handler may call it."""
    if process := _own_process():
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    elif context := SparkContext._active_spark_context:
        # This thread's connection to the JVM may be in the middle of a call.
        canceller = threading.Thread(target=context.cancelAllJobs, daemon=True)
        canceller.start()
        canceller.join(_STOP_SECONDS)


def has_exited() -> bool:
    """Tell whether this process launched a JVM that has since ended."""
    process = _own_process()
    return process is not None and process.poll() is not None


def _own_process() -> subprocess.Popen | None:
    """Return the JVM's process, or None if there is none yet or spark-submit launched it."""
    return getattr(SparkContext._gateway, "proc", None)


def _launch_variables(master: str, settings: dict[str, str]) -> dict[str, str]:
    """Return the environment variables to launch the JVM with."""
    variables = {}
    if is_local_master(master):
        # This is only a default: spark.driver.memory wins over it, wherever that is set.
        variables["SPARK_DRIVER_MEMORY"] = os.environ.get("SPARK_DRIVER_MEMORY") or _default_heap()
    if arguments := shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", "")):
        # The options there win over our settings, so repeat ours as options, which come later.
        *options, program = arguments
        for flag, name in site.SETTING_BY_FLAG.items():
            if name in settings:
                options += [flag, settings[name]]
        variables["PYSPARK_SUBMIT_ARGS"] = shlex.join([*options, program])
    return variables


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the block."""
    old = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(old)


@contextmanager
def _download_lock(packages: str, ivy_home: Path) -> Iterator[None]:
    """Let one process at a time download jars: two at once corrupt each other's files."""
    coordinates = [package.split(":") for package in packages.split(",") if package.count(":") == 2]
    jars = [f"{group}_{artifact}-{version}.jar" for group, artifact, version in coordinates]
    if all((ivy_home / "jars" / jar).exists() for jar in jars):
        yield
        return
    ivy_home.mkdir(parents=True, exist_ok=True)
    with files.locked(ivy_home):
        yield


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on the PATH"
        raise UserError(f"Spark needs Java 17 or later, and there is no java {where}.")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', banner)  # Java 8 calls itself 1.8.
    if not version or int(version[1]) < 17:
        problem = f"is Java {version[1]}" if version else "does not run"
        raise UserError(f"Spark needs Java 17 or later, and {java} {problem}.")


def _default_heap() -> str:
    """Return a heap for local tasks, which share it: a quarter of the memory, from 1 to 4 GB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container may have a lower limit.
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return f"{min(max(memory // 4 // 2**20, 1024), 4096)}m"
