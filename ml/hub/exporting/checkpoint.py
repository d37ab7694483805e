"""A model's folder: which library saved it, and whether it loads without running its code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ndspark.ml.hub.origins import GRAPHS
from ndspark.spark_ext.errors import UserError

# The end of each message that refuses a model because it needs code of its own.
NO_CODE = "and ndspark runs no code that comes with a model"
_NO_PICKLES = (
    "ndspark does not unpickle .bin, .pt or .pth files, as that can run code. "
    "If you trust them, load the model yourself and save it as safetensors."
)
# The sentence-transformers modules that have weights, by the end of their class path.
_MODULES_WITH_WEIGHTS = (".Dense", ".LayerNorm", ".Transformer", ".WeightedLayerPooling")


class ExportWarning(UserWarning):
    """A warning about an export. It is shown, while other libraries' warnings are silenced."""


@dataclass(frozen=True)
class Checkpoint:
    """A local folder with a model's files. `name` is what messages call the model."""

    folder: Path
    name: str = ""

    def has(self, *names: str) -> bool:
        """Return whether the folder has any of these files."""
        return any((self.folder / name).exists() for name in names)

    def read(self, name: str = "config.json") -> Any:
        """Return a JSON file's content, or an empty dict if there is no such file."""
        if not self.has(name):
            return {}
        try:
            return json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise UserError(f"its {name} is not JSON ({error}).") from None

    @property
    def graph(self) -> Path | None:
        """The folder's ONNX file, if it has one and has no safetensors to export from."""
        if any(self.folder.rglob("*.safetensors")):
            return None
        return next((self.folder / name for name in GRAPHS if self.has(name)), None)

    @property
    def library(self) -> str:
        """The library that saved the model: "sentence_transformers", "timm" or "transformers"."""
        model_type = self.read("config_sentence_transformers.json").get("model_type")
        modules = self.read("modules.json")
        if modules and model_type in (None, "SentenceTransformer"):
            return "sentence_transformers"
        # A CrossEncoder with a single module is an ordinary transformers classifier.
        if len(modules) > 1:
            raise UserError(f"it is a {model_type}, which fits none of ndspark's tasks.")
        return "timm" if "architecture" in self.read() else "transformers"

    def check(self) -> None:
        """Raise a `UserError` if loading would need a pickle, foreign code or a base model."""
        if self.has("adapter_config.json"):
            raise UserError("it is an adapter. Merge it into its base model, and save that.")
        if not self.has("config.json", "modules.json"):
            raise UserError(
                "it has no config.json. Expected what transformers, sentence-transformers or "
                "timm saves, or a model.onnx."
            )
        if not any(self.folder.rglob("*.safetensors")):
            raise UserError(f"it has no weights in safetensors. {_NO_PICKLES}")
        for index in self.folder.rglob("*.safetensors.index.json"):
            for shard in self.read(str(index)).get("weight_map", {}).values():
                if not shard.endswith(".safetensors"):
                    raise UserError(f"{index.name} names the weights {shard!r}. {_NO_PICKLES}")
        for module in self.read("modules.json"):
            self._check_module(module["type"], module["path"])

    def _check_module(self, class_path: str, path: str) -> None:
        """Check one module of a sentence-transformers model, whose files are under `path`."""
        if not class_path.startswith("sentence_transformers."):
            raise UserError(f"its modules.json names the class {class_path}, {NO_CODE}.")
        if not (self.folder / path).resolve().is_relative_to(self.folder.resolve()):
            raise UserError(f"its modules.json names a folder outside it: {path!r}.")
        module = Checkpoint(self.folder / path)
        # A Dense module imports its activation by the name in its settings.
        activation = module.read().get("activation_function", "")
        if class_path.endswith(".Dense") and activation and not activation.startswith("torch.nn."):
            raise UserError(f"its module {path} names the activation {activation}, {NO_CODE}.")
        has_weights = any(module.folder.glob("*.safetensors"))
        if class_path.endswith(_MODULES_WITH_WEIGHTS) and not has_weights:
            raise UserError(
                f"its module {path or class_path} has no weights in safetensors. {_NO_PICKLES}"
            )
