"""Recognise a model that is not ONNX, and say how to bring it in.

A file is known by its first bytes, the names in its archive or its suffix. None is ever unpickled.
"""

import io
import zipfile
from collections.abc import Mapping
from contextlib import suppress

_ZIP = b"PK\x03\x04"
_HDF5 = b"\x89HDF"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # one for each protocol
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")  # joblib may compress its pickle.

NEVER_UNPICKLED = "ndspark does not unpickle it, as that can run code"
EXPORT_MODULE = "nd.export(module, example=batch)"
_EXPORT_SCRIPT = (
    'torch.onnx.export(module, (batch,), "model.onnx", dynamo=False, input_names=["x"], '
    'dynamic_axes={"x": [0]})'
)
_EXPORT_KERAS = (
    'model.export("model.onnx", format="onnx"), once the model has been called, and then '
    'nd.export("model.onnx", classes=names)'
)
_EXPORT_ESTIMATOR = 'onnx.save(skl2onnx.to_onnx(model, rows.astype("float32")), "model.onnx")'


def libraries_of(value: object) -> set[str]:
    """Name the packages that define an object's class and its bases, without importing any."""
    return {str(base.__module__).partition(".")[0] for base in type(value).__mro__}


def _has_base(value: object, library: str, name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] == library
        for base in type(value).__mro__
    )


def _is_keras(value: object) -> bool:
    return bool(libraries_of(value) & {"keras", "tf_keras"})


def is_exportable(value: object) -> bool:
    """Say whether `nd.export` can trace an object: a torch module, or a pipeline that holds one."""
    if _is_keras(value) or _has_base(value, "torch", "ScriptModule"):  # Both may be modules too.
        return False
    return _has_base(value, "torch", "Module") or _has_base(value, "transformers", "Pipeline")


def explain_object(value: object) -> str:
    """Return the message for an object that was given in place of an ONNX model."""
    found = f"expected an ONNX model or its path, found {type(value).__name__}"
    if is_exportable(value):
        return (
            f"{found}. Export it first, with model = nd.export(module), and pass that. A plain "
            "torch module also needs preprocessor= or example= there."
        )
    if _is_keras(value):
        return f"{found}, a Keras model. Convert it with {_EXPORT_KERAS}."
    if _has_base(value, "torch", "ScriptModule"):
        return f"{found}, which is TorchScript. Convert it with {_EXPORT_SCRIPT}."
    if "sklearn" in libraries_of(value):
        return f"{found}, a scikit-learn model. Convert it with {_EXPORT_ESTIMATOR}."
    if isinstance(value, Mapping):
        return (
            f"{found}. A state dict holds only weights. Build its module, call "
            f"module.load_state_dict(weights), and then {EXPORT_MODULE}."
        )
    return f"{found}."


def explain_file(name: str, data: bytes) -> str | None:
    """Return the message for a file that holds a model in another format, or else None."""
    members = _archive_members(data)
    if "model.weights.h5" in members or data.startswith(_HDF5):
        load = f"model = keras.saving.load_model({name!r})"
        if name.endswith(".weights.h5"):
            load = f"model.load_weights({name!r}) on the model that you build"
        return f"{name} is a Keras file. If you trust it, run {load}, then {_EXPORT_KERAS}."
    if "constants.pkl" in members:
        return (
            f"{name} is TorchScript, and {NEVER_UNPICKLED}. If you trust it, run "
            f"module = torch.jit._serialization.load({name!r}), which older versions of torch "
            f"call torch.jit.load, and then {_EXPORT_SCRIPT}."
        )
    if "archive_format" in members:
        return (
            f"{name} is a program of torch.export, and {NEVER_UNPICKLED}. If you trust it, run "
            f'torch.onnx.export(torch.export.load({name!r}), f="model.onnx").'
        )
    if data[8:10] == b'{"' and int.from_bytes(data[:8], "little") < len(data):
        return (
            f"{name} holds only weights. If a config.json lies beside it, name their folder. "
            f"Otherwise build its module, and run safetensors.torch.load_model(module, {name!r}), "
            f"then {EXPORT_MODULE}."
        )
    is_pickle = data.startswith(_PICKLES)
    if "data.pkl" in members or (is_pickle and name.lower().endswith(_TORCH_SUFFIXES)):
        return (
            f"{name} is a pickled torch checkpoint, and {NEVER_UNPICKLED}. If you trust it, "
            f"{_load_checkpoint(name)}, and then run {EXPORT_MODULE}."
        )
    if is_pickle or name.lower().endswith(_PICKLE_SUFFIXES):
        return (
            f"{name} is a pickle, and {NEVER_UNPICKLED}. If you trust it, load it with "
            f"joblib.load({name!r}). Then run {EXPORT_MODULE} for a torch module, or "
            f"{_EXPORT_ESTIMATOR} for a scikit-learn model."
        )
    return None


def _load_checkpoint(name: str) -> str:
    if name.lower().endswith(".ckpt"):
        return f"load it with module = YourLightningModule.load_from_checkpoint({name!r})"
    return (
        f"build its module and call module.load_state_dict(torch.load({name!r})), or if it holds "
        f"a whole module, use module = torch.load({name!r}, weights_only=False)"
    )


def _archive_members(data: bytes) -> set[str]:
    """Return the names of the files in a zip archive, without their folders."""
    if data.startswith(_ZIP):
        with (
            suppress(zipfile.BadZipFile, ValueError, NotImplementedError),
            zipfile.ZipFile(io.BytesIO(data)) as archive,
        ):
            return {path.rpartition("/")[2] for path in archive.namelist()}
    return set()
