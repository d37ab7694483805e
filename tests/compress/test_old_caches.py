"""Caches that releases wrote may be measured again, but are never misread.

Each release wrote its folder with `compress("model.onnx", keep=0.5, data=rows, cache=FOLDER)`.
"""

import json
import shutil

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.analysis.cache import MeasurementCache
from tests.servers import ROOT

FROZEN = ROOT / "tests/frozen/compress_cache_v1"


def compressed(cache):
    return compress(FROZEN / "model.onnx", keep=0.5, data=np.load(FROZEN / "rows.npy"), cache=cache)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_an_old_cache_opens_and_changes_no_result(release, tmp_path):
    folder = shutil.copytree(FROZEN / release, tmp_path / "cache")
    entries = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert entries and all(MeasurementCache(folder).get(name) is not None for name in entries)
    result = compressed(folder)
    assert result.report["measurements"]["cached"] == 0  # Losses are now estimated differently.
    assert result.model == compressed(None).model
    assert {name: (folder / name).read_bytes() for name in entries} == entries


def test_an_entry_of_a_newer_version_is_measured_again(tmp_path):
    first = compressed(tmp_path).report["measurements"]
    for path in tmp_path.glob("site-*"):
        path.write_text(json.dumps({"version": 2, "value": {}}))
    assert compressed(tmp_path).report["measurements"] == first
