"""Pack the running ndspark as a wheel, and pin what it needs, for an environment built elsewhere.

An MLflow model is loaded by ndspark's own code, and ndspark is not on a package index.
"""

import base64
import hashlib
import zipfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import ndspark
from ndspark.spark_ext.spark import ship

_WHEEL_HEADERS = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pinned_dependencies() -> list[str]:
    """Return each dependency of the core, at the version that is installed here."""
    pins = []
    for requirement in _core_requirements():
        marker = f"; {requirement.marker}" if requirement.marker else ""
        # Another package may stand in for it, as onnxruntime-gpu does. The wheel still asks for it.
        with suppress(metadata.PackageNotFoundError):
            pins.append(f"{requirement.name}=={metadata.version(requirement.name)}{marker}")
    return pins


def write(folder: Path) -> Path:
    """Write a wheel of ndspark's Python files into a new folder, and return its path."""
    name = f"ndspark-{ndspark.__version__}"
    headers = ["Metadata-Version: 2.1", "Name: ndspark", f"Version: {ndspark.__version__}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in _core_requirements()]
    contents = {
        **ship.package_sources(),
        f"{name}.dist-info/METADATA": "\n".join([*headers, ""]).encode(),
        f"{name}.dist-info/WHEEL": _WHEEL_HEADERS,
    }
    record = f"{name}.dist-info/RECORD"
    lines = [f"{path},sha256={_digest(data)},{len(data)}" for path, data in contents.items()]
    contents[record] = "\n".join([*lines, f"{record},,", ""]).encode()

    folder.mkdir()
    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in contents.items():
            archive.writestr(path, data)
    return wheel


def _core_requirements() -> list[Requirement]:
    requirements = map(Requirement, metadata.requires("ndspark") or ())
    return [one for one in requirements if "extra" not in str(one.marker)]


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
