"""Where a model's files come from: the Hugging Face hub, a folder, an ONNX file or MLflow.

Each origin can name its revision, which is the key of the cache of exports, and fetches its files
only when asked. It fetches settings and weights alone: never code, and never a pickle.
"""

import glob
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pyarrow import fs

from ndspark.ml.hub import model_files
from ndspark.ml.hub.library_messages import first_line, redacted_logs
from ndspark.ml.hub.manifest import SentenceFolderOrigin
from ndspark.ml.hub.mlflow_origin import ONLY_ONNX_FROM_MLFLOW, MlflowOrigin
from ndspark.ml.hub.model_files import GRAPHS
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_MODEL_MARKERS = (*model_files.CONFIGS, "MLmodel", *GRAPHS)  # A model's folder has one.
_MLFLOW_SCHEMES = ("models:/", "runs:/")
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.@-]*")  # ORG/NAME, or ORG/NAME@REVISION
_COMMIT_HASH = re.compile("[0-9a-f]{40}")


class Origin(Protocol):
    """A place that holds a model's files. `name` is what the user called it."""

    name: str

    @property
    def revision(self) -> str:
        """A text that changes whenever the model does."""

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        """Put the files, or links to them, into an empty folder.

        With `weights=False` the caller needs only the settings, so the weights may be left out.
        """


def find(source: object) -> Origin | None:
    """Return the origin that `source` names, or None if it is an ONNX model, its bytes or file."""
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.fspath(source)
    if name.startswith("hf:"):
        return HubOrigin(name)
    if name.startswith(_MLFLOW_SCHEMES):
        return MlflowOrigin(name)
    if name.endswith(".onnx") and files.is_remote(name):
        return None
    file_type = files.info(name).type
    if file_type == fs.FileType.Directory:
        written_here = SentenceFolderOrigin(name)
        return written_here if written_here.is_unchanged() else FolderOrigin(name)
    if file_type == fs.FileType.NotFound and _looks_like_hub_name(name):
        raise UserError(f"{name} does not exist. For a model on the hub, write hf:{name}.")
    return None


def _looks_like_hub_name(name: str) -> bool:
    """Return whether a missing path has the form ORG/NAME, where ORG is not a local folder."""
    if not _HUB_NAME.fullmatch(name) or name.endswith(".onnx"):
        return False
    return not files.exists(name.partition("/")[0])


def names_model(name: str) -> bool:
    """Return whether `name` is a hub name, an MLflow URI or a model's folder."""
    if name.startswith(("hf:", *_MLFLOW_SCHEMES)):
        return True
    if files.info(name).type != fs.FileType.Directory:
        return False
    if files.exists(files.join(name, "_delta_log")):  # A Delta table, whatever else it holds.
        return False
    return any(files.exists(files.join(name, marker)) for marker in _MODEL_MARKERS)


class OnnxFile:
    """The `Origin` of one ONNX file, such as an export whose preprocessing is reused."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def revision(self) -> str:
        return model_files.sha256(self.name)

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        (folder / GRAPHS[0]).write_bytes(files.read_bytes(self.name))


class FolderOrigin:
    """The `Origin` of a folder that a library saved, on disk or in an object store."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def _listing(self) -> dict[str, fs.FileInfo]:
        """The folder's files, by their paths within it."""
        return {
            name: info
            for name, info in files.walk(self.name).items()
            if info.is_file and not model_files.matches(name, model_files.IGNORED)
        }

    @property
    def _graph(self) -> str | None:
        """The path of the ONNX file that stands for the model, if one does."""
        return model_files.find_graph(GRAPHS if "MLmodel" in self._listing else self._listing)

    def _model_files(self, weights: bool) -> list[str]:
        """Return the paths of the files to fetch, other than a graph's external data."""
        patterns: tuple[str, ...] = model_files.SETTINGS
        if "MLmodel" in self._listing:
            if GRAPHS[0] not in self._listing:
                raise UserError(f"{self.name} holds no ONNX, {ONLY_ONNX_FROM_MLFLOW}")
            patterns = (GRAPHS[0],)
        elif weights:
            patterns += (glob.escape(self._graph),) if self._graph else model_files.WEIGHTS
        return [name for name in self._listing if model_files.matches(name, patterns)]

    def _data_files(self, folder: str) -> list[str]:
        """Return the paths of the external data that the graph, as it is in `folder`, names."""
        if self._graph is None:
            return []
        named = model_files.data_files(self._graph, files.join(folder, self._graph))
        return [name for name in named if name in self._listing]

    @cached_property
    def revision(self) -> str:
        names = self._model_files(weights=True)
        if files.is_remote(self.name):
            # Reading remote files would download them, which the cache is there to avoid. Without
            # reading a graph, any file may hold its external data.
            infos = [self._listing[name] for name in (self._listing if self._graph else names)]
            return str([(info.path, info.size, info.mtime_ns) for info in infos])
        names += self._data_files(self.name)
        return str([(name, model_files.sha256(self._listing[name].path)) for name in names])

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        names = self._model_files(weights)
        for name in names:
            self._fetch_file(name, folder)
        if any(name.endswith(".onnx") for name in names):
            for name in set(self._data_files(str(folder))) - set(names):
                self._fetch_file(name, folder)

    def _fetch_file(self, name: str, folder: Path) -> None:
        source, target = self._listing[name].path, folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if files.is_remote(self.name):
            fs.copy_files(source, str(target), source_filesystem=files.filesystem(self.name)[0])
        else:
            target.symlink_to(source)


class HubOrigin:
    """The `Origin` of "hf:ORG/NAME[@REVISION]". It uses the hub client's cache and settings."""

    def __init__(self, name: str) -> None:
        self.name = name
        reference = name.removeprefix("hf:").removeprefix("//")
        self._repo, _, self._requested_revision = reference.partition("@")

    @cached_property
    def commit(self) -> str:
        """The hash of the commit that the requested branch or tag stands for."""
        if _COMMIT_HASH.fullmatch(self._requested_revision):
            return self._requested_revision
        # The client names a snapshot's folder after its commit.
        snapshot = self._download(self._requested_revision or None, ["config.json"], quiet=True)
        return snapshot.name

    @property
    def revision(self) -> str:
        return f"hf:{self._repo}@{self.commit}"

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        patterns = model_files.SETTINGS + (model_files.WEIGHTS if weights else ())
        snapshot = self._download(self.commit, patterns)
        if weights and not any(map(model_files.is_model_weights, files.walk(snapshot))):
            self._download(self.commit, GRAPHS)
            if graph := model_files.find_graph(files.walk(snapshot)):
                data_files = model_files.data_files(graph, str(snapshot / graph))
                self._download(self.commit, [graph, *map(glob.escape, data_files)])
        FolderOrigin(str(snapshot)).fetch(folder, weights=weights)

    def has_only_onnx(self) -> bool:
        """Say whether an ONNX file stands for the model. Nothing is downloaded to find out."""
        from huggingface_hub import list_repo_files

        try:
            with redacted_logs():
                names = list_repo_files(self._repo, revision=self.commit)
        except Exception:  # The hub cannot be reached, so only the cached files count.
            names = list(files.walk(self._download(self.commit, ["config.json"], quiet=True)))
        return model_files.find_graph(names) is not None

    def _download(self, revision: str | None, patterns: Sequence[str], quiet: bool = False) -> Path:
        """Download the matching files into the client's cache, and return their folder there."""
        from huggingface_hub import constants, errors, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        show_progress = not quiet and sys.stderr.isatty()
        try:
            with redacted_logs(), nullcontext() if show_progress else disable_progress_bars():
                snapshot = snapshot_download(
                    self._repo,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns=list(model_files.IGNORED),
                )
            return Path(snapshot)
        except errors.HFValidationError:
            cause = "it is not a hub name. Write hf:ORG/NAME or hf:ORG/NAME@REVISION"
        except errors.GatedRepoError:
            cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"it has no branch, tag or commit named {revision!r}"
        except errors.RepositoryNotFoundError:
            cause = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"
        except Exception as error:  # The client's HTTP library has exceptions of its own.
            cause = _explain_failed_request(error, constants.ENDPOINT)
        raise UserError(f"cannot get {self.name}: {cause}.")


def _explain_failed_request(error: BaseException, endpoint: str) -> str:
    """Say why a request to the hub failed, and what the user can do."""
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
