"""Download the Hadoop connector for Google Cloud Storage.

Only its shaded jar runs in Spark, and Spark's `--packages` cannot name that one.
"""

import hashlib
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import site

_VERSION = "4.0.4"
NAME = f"gcs-connector-{_VERSION}-shaded.jar"
_SHA256 = "dfb5832738686436e597026a8e4bab01aa22e75ebfb15d37d096981f6599d73c"
_CENTRAL = "https://repo1.maven.org/maven2"


def fetch(settings: Mapping[str, str]) -> str:
    """Return the jar's path, downloading it if need be, or "" if the site has its own.

    The jar is kept among those that Spark itself has fetched.
    """
    if "spark.hadoop.fs.gs.impl" in settings or "gcs-connector" in settings.get(site.JARS, ""):
        return ""
    path = site.ivy_home(settings) / "jars" / NAME
    if not path.exists():
        mirrors = [url.strip() for url in settings.get("spark.jars.repositories", "").split(",")]
        files.write_bytes(path, _download([*filter(None, mirrors), _CENTRAL]))
    return str(path)


def _download(repositories: list[str]) -> bytes:
    """Return the jar from the first Maven repository that has it with the right checksum."""
    for root in repositories:
        url = f"{root.rstrip('/')}/com/google/cloud/bigdataoss/gcs-connector/{_VERSION}/{NAME}"
        try:
            with urllib.request.urlopen(url, timeout=30) as reply:
                data = bytes(reply.read())
        except (OSError, ValueError, HTTPException) as error:
            cause = str(error)
            continue
        if hashlib.sha256(data).hexdigest() == _SHA256:
            return data
        cause = "it has another checksum"
    raise UserError(
        f"cannot fetch {NAME} from Maven Central: {cause}. For a mirror, set "
        "spark.jars.repositories, or else name a copy in spark.jars."
    )
