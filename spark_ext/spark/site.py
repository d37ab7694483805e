"""Read the settings of the site, and merge ndspark's with them.

The site is the Spark installation as its administrator set it up: spark-defaults.conf,
core-site.xml, and the options of spark-submit. The user's settings are those passed to `session`.
"""

import os
import re
import shlex
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from pyspark.find_spark_home import _find_spark_home

JARS = "spark.jars"
PACKAGES = "spark.jars.packages"
EXCLUDES = "spark.jars.excludes"
REDACTION = "spark.redaction.regex"  # Spark hides the settings that match this in its UI and logs.
# The options of spark-submit that stand for a setting.
SETTING_BY_FLAG = {
    "--jars": JARS,
    "--packages": PACKAGES,
    "--exclude-packages": EXCLUDES,
    "--master": "spark.master",
}
# For these settings, the values of the site, the user and ndspark are joined, by this separator.
_SEPARATORS = {
    JARS: ",",
    PACKAGES: ",",
    EXCLUDES: ",",
    "spark.sql.extensions": ",",
    "spark.driver.defaultJavaOptions": " ",
    REDACTION: "|",
}
# The settings of core-site.xml that concern the stores' connectors.
_STORE_SETTINGS = r"^(fs\.(s3a?|gs|azure|AbstractFileSystem\.gs)|google\.cloud\.auth)\."


def read_before_launch() -> dict[str, str]:
    """Return what spark-submit will find in its defaults and in PYSPARK_SUBMIT_ARGS."""
    words = []
    for word in shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", "")):
        words += word.split("=", 1) if word.startswith("--") else [word]
    options = list(pairwise(words))  # Every flag is among these, paired with its value.
    folder = os.environ.get("SPARK_CONF_DIR") or f"{_find_spark_home()}/conf"
    defaults_file = dict(options).get("--properties-file", f"{folder}/spark-defaults.conf")
    settings = _read_properties(Path(defaults_file))
    for flag, text in options:
        if flag in ("--conf", "-c"):
            name, _, value = text.partition("=")
            settings[name] = value
    by_flag = {SETTING_BY_FLAG[flag]: text for flag, text in options if flag in SETTING_BY_FLAG}
    return settings | by_flag


def read_from_jvm(jvm: Any) -> dict[str, str]:
    """Return a launched JVM's Spark settings, and those of core-site.xml that concern stores."""
    hadoop = jvm.org.apache.hadoop.conf.Configuration()
    settings = {}
    for name in hadoop.getValByRegex(_STORE_SETTINGS):
        # Hadoop's built-in defaults are no choice of the site's, so ours may replace them.
        if any(source != "core-default.xml" for source in hadoop.getPropertySources(name) or ()):
            settings[f"spark.hadoop.{name}"] = hadoop.get(name)
    # `getAll` gives Scala tuples of a name and a value.
    return settings | {pair._1(): pair._2() for pair in jvm.org.apache.spark.SparkConf().getAll()}


def ivy_home(settings: Mapping[str, str]) -> Path:
    """Return where Spark keeps the jars that it fetches. The default is Spark's own."""
    return Path(settings.get("spark.jars.ivy", "~/.ivy2.5.2")).expanduser()


def merge_settings(
    ours: Mapping[str, str], site: Mapping[str, str], user: Mapping[str, str]
) -> dict:
    """Return the settings to give Spark: the user's, and ours where nobody has made one.

    A setting that is a list, such as the jars, gets the items of all three.
    """
    merged = {name: value for name, value in ours.items() if name not in site} | dict(user)
    for name in _SEPARATORS:
        if name in ours or name in user:
            values = [source[name] for source in (site, user, ours) if source.get(name)]
            merged[name] = _join(name, values)
    return merged


def _join(name: str, values: list[str]) -> str:
    """Join a setting's values without repeats. Of two versions of a package, the first is kept."""
    separator = _SEPARATORS[name]
    if separator == ",":
        items = [item.strip() for value in values for item in value.split(",")]
    elif separator == "|":  # The groups keep one pattern's flags from applying to the next.
        items = [f"(?:{value})" for value in values]
    else:
        items = values
    distinct: dict[str, str] = {}
    for item in filter(None, items):
        distinct.setdefault(_unversioned(item) if name == PACKAGES else item, item)
    return separator.join(distinct.values())


def _unversioned(package: str) -> str:
    """Turn `io.delta:delta-spark_4.0_2.13:4.4.1` into `io.delta:delta-spark`."""
    return re.sub(r"(_[\d.]+)*:[^:]*$", "", package)


def _read_properties(path: Path) -> dict[str, str]:
    """Parse a Java properties file. A missing one is empty."""
    text = path.read_text("utf-8", "replace") if path.is_file() else ""
    without_comments = re.sub(r"(?m)^\s*[#!].*", "", text)
    without_continuations = re.sub(r"\\\n\s*", "", without_comments)
    properties = {}
    for line in without_continuations.splitlines():
        # A name ends at "=", ":" or a space. In a value, a backslash escapes the next character.
        if match := re.match(r"\s*([^\s=:]+)\s*[=:]?\s*(.*)", line):
            properties[match[1]] = re.sub(r"\\(.)", r"\1", match[2]).strip()
    return properties
