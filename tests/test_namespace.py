"""What a built wheel and the checkout install, and the module names that stored data uses."""

import ast
import collections
import os
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

import ndspark as nd
from tests.servers import ROOT


def names(folder):
    packages = ("spark_ext", "ml", "compress", "jobs")
    return {str(p.relative_to(folder)) for name in packages for p in (folder / name).rglob("*.py")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder of an installed wheel, which was built from the sdist as pip would."""
    folder = tmp_path_factory.mktemp("wheel")
    (sdist,) = SdistBuilder(str(ROOT)).build(directory=str(folder))
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    (built,) = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def python(*arguments, path, cwd):
    """Run Python with only `path` and the dependencies. -S keeps the editable install out."""
    entries = os.pathsep.join(map(str, [*path, sysconfig.get_path("purelib")]))
    command, env = [sys.executable, "-S", *arguments], os.environ | {"PYTHONPATH": entries}
    child = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def test_the_wheel_holds_every_module_once(wheel):
    assert names(wheel / "ndspark") == names(ROOT)
    assert not names(wheel)
    assert (wheel / "ndspark/jobs/demo/fashion_resnet14.onnx").is_file()


def test_the_wheel_takes_only_the_top_level_name_that_stored_data_needs(wheel):
    installed = {path.name for path in wheel.iterdir() if path.suffix != ".dist-info"}
    assert installed - {"__pycache__"} == {"ndspark", "spark_ext.py"}


def test_threads_resolve_a_footers_class_path_with_nothing_imported(wheel, tmp_path):
    stored = nd.NDArrayType().jsonValue()
    assert stored["pyClass"] == "spark_ext.NDArrayType"
    code = f"""
from concurrent.futures import ThreadPoolExecutor
from pyspark.sql.types import UserDefinedType
found = list(ThreadPoolExecutor(4).map(UserDefinedType.fromJson, [{stored!r}] * 4))
import ndspark
assert all(type(udt) is ndspark.NDArrayType for udt in found)
"""
    python("-c", code, path=[wheel], cwd=tmp_path)


def test_an_installed_wheel_ships_itself_to_executors_with_the_stub(wheel, tmp_path):
    code = """
from ndspark.spark_ext.spark import ship
ship._ship_sources = lambda spark, sources: print(*sources)
ship.ship_package(None)
"""
    shipped = python("-c", code, path=[wheel], cwd=tmp_path).split()
    assert {"spark_ext.py", "ndspark/__init__.py", "ndspark/ml/inference.py"} <= set(shipped)


def test_the_submit_script_finds_its_own_package(wheel, tmp_path):
    for script in (ROOT / "jobs/submit.py", wheel / "ndspark/jobs/submit.py"):
        assert Path(python(script, "entrypoint", path=[], cwd=tmp_path).strip()) == script
    for module in ("ndspark.jobs.submit", "ndspark"):
        assert "submit.py" in python("-m", module, "entrypoint", path=[wheel], cwd=tmp_path)


VALUES = """
import pickle, sys
found = pickle.loads(open(sys.argv[1], "rb").read())
import numpy as np, ndspark as nd
assert found["values"] == [
    nd.Box2d(0, 1, 2, 3), nd.Point(1, 2), nd.Box3d(nd.Point(1, 2, 3), 4, 5, 6, 0.5),
    nd.Segment(2, 9), nd.NDArrayType(), nd.ImageType(), nd.MaskType(), nd.Box2dType(),
]
assert type(found["view"]) is type(nd.view(np.zeros(1))) and found["view"].tolist() == [0, 1, 2]
assert [mask.to_numpy().tolist() for mask in found["masks"]] == [[[1, 0], [0, 1]], [[1, 1], [0, 0]]]
assert found["image"].to_numpy().tolist() == [[[7, 7, 7]]]
assert type(found["video"]) is nd.Video and found["video"].uri == "s3://bucket/clip.mp4"
"""


@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("where", ["wheel", "editable", "root"])
def test_values_that_a_release_pickled_still_load(release, where, wheel, tmp_path):
    path = {"wheel": [wheel], "editable": [ROOT], "root": []}[where]
    sample = ROOT / f"tests/frozen/values_{release}.pickle"
    python("-c", VALUES, sample, path=path, cwd=ROOT if where == "root" else tmp_path)


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path in sorted(names(ROOT)):
        for node in ast.parse((ROOT / path).read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    assert "Reader" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
