"""Where a model's files come from: the hub, a folder or MLflow.

Each origin says cheaply which revision it stands for, and fetches its files only when asked.
What it fetches is data alone, so a loader that reads it finds no code to run and no pickle.
"""

import fnmatch
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pyarrow import fs

from ndspark.ml.graph.model import loading
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, require

SETTINGS = ("*.json", "*.txt", "*.model", "*.spm")
WEIGHTS = ("*.safetensors",)
GRAPHS = ("model.onnx", "onnx/model.onnx")  # where a repository without weights keeps its ONNX
_GRAPH_FILES = tuple(f"{name}*" for name in GRAPHS)  # with their external data
_MARKS = ("config.json", "modules.json", "MLmodel", *GRAPHS)  # a model's folder has one of these
_MLFLOW = ("models:/", "runs:/")
_OTHERS = (".*", "checkpoint-*/*", "coreml/*", "openvino/*", "original/*", "consolidated*")


class Origin(Protocol):
    name: str

    @property
    def revision(self) -> str:
        """A text that changes whenever the model does."""

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        """Put the files, or links to them, into an empty folder."""


def find(source: object) -> Origin | None:
    """Return the origin that `source` names, or None for what ONNX loads by itself."""
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.fspath(source)
    if name.startswith("hf:"):
        return Hub(name)
    if name.startswith(_MLFLOW):
        return Registry(name)
    if name.endswith(".onnx") and files.is_remote(name):
        return None
    kind = files.info(name).type
    if kind == fs.FileType.NotFound and re.fullmatch(r"\w[\w-]*/\w[\w.@-]*", name):
        if not name.endswith(".onnx") and not files.exists(name.partition("/")[0]):
            raise UserError(f"{name} does not exist. For a model on the hub, write hf:{name}.")
        return None
    return Folder(name) if kind == fs.FileType.Directory else None


def names_model(name: str) -> bool:
    """Tell a hub name, an MLflow URI or a model's folder from a table or a file."""
    if name.startswith(("hf:", *_MLFLOW)):
        return True
    if files.info(name).type != fs.FileType.Directory:
        return False
    found = (mark for mark in ("_delta_log", *_MARKS) if files.exists(files.join(name, mark)))
    return next(found, None) in _MARKS


def _digest(location: str) -> str:
    with files.open_file(location) as file:
        digest = hashlib.sha256()
        while chunk := file.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class OnnxFile:
    """One ONNX file."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def revision(self) -> str:
        return _digest(self.name)

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        (folder / GRAPHS[0]).write_bytes(files.read_bytes(self.name))


class Folder:
    """A folder that a library saved, on disk or on S3."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _files(self, weights: bool) -> dict[str, fs.FileInfo]:
        found = {
            name: info
            for name, info in files.walk(self.name).items()
            if info.is_file and not _matches(name, _OTHERS)
        }
        if "MLmodel" in found:
            wanted: tuple[str, ...] = _GRAPH_FILES
        elif any(_matches(name, WEIGHTS) for name in found):
            wanted = SETTINGS + WEIGHTS * weights
        else:
            wanted = SETTINGS + _GRAPH_FILES * weights
        return {name: info for name, info in found.items() if _matches(name, wanted)}

    @cached_property
    def revision(self) -> str:
        if files.is_remote(self.name):  # reading it all would cost what the cache saves
            return str([(i.path, i.size, i.mtime_ns) for i in self._files(True).values()])
        return str([(name, _digest(info.path)) for name, info in self._files(True).items()])

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        for name, info in self._files(weights).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if files.is_remote(self.name):
                system = files.filesystem(self.name)[0]
                fs.copy_files(info.path, str(folder / name), source_filesystem=system)
            else:
                (folder / name).symlink_to(info.path)


class Hub:
    """A repository of the Hugging Face hub, through its client's own cache and settings."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._repo, _, self._wanted = name.removeprefix("hf:").removeprefix("//").partition("@")

    @cached_property
    def commit(self) -> str:
        if re.fullmatch("[0-9a-f]{40}", self._wanted):
            return self._wanted
        return self._download(self._wanted or None, ["config.json"]).name

    @property
    def revision(self) -> str:
        return f"hf:{self._repo}@{self.commit}"

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        snapshot = self._download(self.commit, SETTINGS + WEIGHTS * weights)
        if weights and not any(snapshot.rglob(WEIGHTS[0])):
            self._download(self.commit, SETTINGS + _GRAPH_FILES)
        Folder(str(snapshot)).fetch(folder, weights=weights)

    def _download(self, revision: str | None, patterns: Sequence[str]) -> Path:
        from huggingface_hub import constants, errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        watched = len(patterns) > 1 and sys.stderr.isatty()
        try:
            with nullcontext() if watched else disable_progress_bars():
                return Path(
                    snapshot_download(
                        self._repo,
                        revision=revision,
                        allow_patterns=list(patterns),
                        ignore_patterns=list(_OTHERS),
                    )
                )
        except errors.HFValidationError:
            cause = "it is not a hub name. Write hf:ORG/NAME or hf:ORG/NAME@REVISION"
        except errors.GatedRepoError:
            cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"it has no branch, tag or commit named {revision!r}"
        except errors.RepositoryNotFoundError:
            cause = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"
        except Exception as error:  # the client's transport has exceptions of its own
            cause = _unreachable(error, constants.ENDPOINT)
        raise UserError(f"cannot get {self.name}: {cause}.")


def _unreachable(error: BaseException, endpoint: str) -> str:
    error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return (
            f"the hub has no such model, or refuses it (HTTP {status}). "
            "Check the name, or set HF_TOKEN if it is private"
        )
    return (
        f"the hub at {endpoint} cannot be reached ({first_line(error)}), and the model is not in "
        "its cache. Check the network and HF_ENDPOINT, or pass a folder that holds the model"
    )


def first_line(error: BaseException) -> str:
    """Return the start of another library's message, which may run to pages."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().splitlines()
    return (lines[0][:240] if lines else type(error).__name__).rstrip(". ")


class Registry:
    """An ONNX model that MLflow holds. Its files are downloaded, and never loaded by MLflow."""

    def __init__(self, name: str) -> None:
        self.name = name

    @contextmanager
    def _mlflow(self) -> Iterator[Any]:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = require("mlflow", "mlflow")
        try:
            yield mlflow
        except UserError:
            raise
        except Exception as error:  # each of its stores has exceptions of its own
            raise UserError(
                f"cannot get {self.name} from MLflow: {first_line(error)}. "
                "Check the name and MLFLOW_TRACKING_URI."
            ) from None

    @cached_property
    def _logged(self) -> Any:
        with self._mlflow() as mlflow:
            logged = mlflow.models.Model.load(self.name)
        if "onnx" not in logged.flavors:
            raise UserError(
                f"{self.name} holds no ONNX, only {', '.join(logged.flavors)}, and ndspark "
                "unpickles nothing. Log the model with mlflow.onnx.log_model."
            )
        return logged

    @property
    def revision(self) -> str:
        if self.name.endswith(".onnx"):  # a bare artifact can be logged again under its name
            with tempfile.TemporaryDirectory() as folder:
                self.fetch(Path(folder))
                return _digest(f"{folder}/{GRAPHS[0]}")
        return f"mlflow:{self._logged.model_uuid}:{self._logged.utc_time_created}"

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        inner = "" if self.name.endswith(".onnx") else self._logged.flavors["onnx"]["data"]
        with self._mlflow() as mlflow, tempfile.TemporaryDirectory() as scratch:
            path = Path(mlflow.artifacts.download_artifacts(self.name, dst_path=scratch), inner)
            if not path.resolve().is_relative_to(Path(scratch).resolve()):
                raise UserError(f"{self.name} names a file outside itself: {inner!r}.")
            loading.save_model(loading.load_model(path), folder / GRAPHS[0])
