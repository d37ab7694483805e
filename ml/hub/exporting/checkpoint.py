"""A model's folder: which library saved it, and whether it loads without running its code."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ndspark.ml.graph.model.other_formats import EXPORT_MODULE
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.model_files import find_graph, is_model_weights
from ndspark.spark_ext.errors import UserError

# The end of each message that refuses a model because it needs code of its own.
NO_CODE = "and ndspark runs no code that comes with a model"
_NO_PICKLES = "ndspark does not unpickle .bin, .pt or .pth files, as that can run code."
SENTENCE_SETTINGS = "config_sentence_transformers.json"
_OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"
_TORCH_LAYERS = "torch.nn."
# The sentence-transformers modules that have weights, by the end of their class path.
_MODULES_WITH_WEIGHTS = (".Dense", ".LayerNorm", ".Transformer", ".WeightedLayerPooling")


@dataclass(frozen=True)
class Checkpoint:
    """A local folder with a model's files. `name` is what messages call the model.

    A preprocessor may have one of the other fields in place of files: a transformers tokeniser,
    an object that prepares pictures, or the card of an exported model.
    """

    folder: Path
    name: str = ""
    tokenizer: Any = None
    image_transform: Any = None
    card: Card | None = None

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
    def has_weights(self) -> bool:
        """Whether the folder has safetensors other than those of the layers after an encoder."""
        return any(map(is_model_weights, self._paths))

    @property
    def _paths(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]

    @property
    def modules(self) -> list[dict[str, Any]]:
        """The `type` and the `path` of each module of a sentence-transformers model."""
        return list(self.read("modules.json"))

    @property
    def encoder(self) -> "Checkpoint":
        """The folder of the transformers model, which sentence-transformers may keep apart."""
        if not self.modules:
            return self
        first = self.modules[0]
        if not first["type"].endswith(".Transformer"):
            raise UserError(
                f"its first module is {first['type']}, and ndspark needs a Transformer."
            )
        return Checkpoint(self._module_folder(first["path"]), self.name)

    @property
    def is_sentence_embedder(self) -> bool:
        """Whether sentence-transformers saved the model as a SentenceTransformer."""
        model_type = self.read(SENTENCE_SETTINGS).get("model_type")
        return bool(self.modules) and model_type in (None, "SentenceTransformer")

    @property
    def is_reranker(self) -> bool:
        """Whether sentence-transformers saved the model as a CrossEncoder."""
        if self.read(SENTENCE_SETTINGS).get("model_type") == "CrossEncoder":
            return True
        # Its older versions left only a mark in the classifier's own settings.
        config = self.read()
        is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
        is_marked = "sentence_transformers" in config or config.get(_OLD_ACTIVATION_KEY)
        return bool(is_classifier and is_marked and not self.modules)

    @property
    def activation(self) -> str | None:
        """The class path of the function that a CrossEncoder names for its scores, if any."""
        config = self.encoder.read()
        path = (
            self.read(SENTENCE_SETTINGS).get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get(_OLD_ACTIVATION_KEY)
        )
        if path and not path.startswith(_TORCH_LAYERS):
            raise UserError(f"it names the activation {path}, {NO_CODE}.")
        return path or None

    @property
    def graph(self) -> Path | None:
        """The folder's ONNX file, if it has one and has no safetensors to export from."""
        name = find_graph(self._paths)
        return self.folder / name if name else None

    @property
    def library(self) -> str:
        """The library that saved the model: "sentence_transformers", "timm" or "transformers"."""
        if self.is_reranker or self.is_sentence_embedder:
            return "sentence_transformers"
        if len(self.modules) > 1:
            model_type = self.read(SENTENCE_SETTINGS)["model_type"]
            raise UserError(f"it is a {model_type}, which fits none of ndspark's tasks.")
        return "timm" if "architecture" in self.read() else "transformers"

    def check(self) -> None:
        """Raise a `UserError` if loading would need a pickle, foreign code or a base model."""
        if self.has("adapter_config.json"):
            raise UserError("it is an adapter. Merge it into its base model, and save that.")
        if not self.has("config.json", "modules.json"):
            raise UserError(
                "it has no config.json. Expected what transformers, sentence-transformers or "
                "timm saves, or a model.onnx. For a checkpoint of your own, load it into its torch "
                f"module and run {EXPORT_MODULE}. For a TensorFlow SavedModel, run "
                "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx."
            )
        if not self.has_weights:
            raise UserError(
                f"it has no weights in safetensors. {self._pickle_advice} If it has several ONNX "
                "files, pass one of them as the model, and this as its --preprocessor."
            )
        for index in self.folder.rglob("*.safetensors.index.json"):
            for shard in self.read(str(index)).get("weight_map", {}).values():
                if not shard.endswith(".safetensors"):
                    raise UserError(
                        f"{index.name} names the weights {shard!r}. {self._pickle_advice}"
                    )
        self.check_modules(self.modules)

    @property
    def _pickle_advice(self) -> str:
        """Show the call with which the model's own library loads its pickled weights."""
        is_on_hub = self.name.startswith("hf:")
        name, revision = self.name, ""
        if is_on_hub:
            name, _, revision = name.removeprefix("hf:").removeprefix("//").partition("@")
        arguments = f"{name!r}, revision={revision!r}" if revision else repr(name)
        if self.library == "timm":
            place = f"hf-hub:{self.name.removeprefix('hf:')}" if is_on_hub else f"local-dir:{name}"
            call = f"timm.create_model({place!r}, pretrained=True)"
        elif self.library == "sentence_transformers":
            kind = "CrossEncoder" if self.is_reranker else "SentenceTransformer"
            call = f"sentence_transformers.{kind}({arguments})"
        else:
            # The file chose this text, and a user may run it. So it must be a plain name.
            saved = str(next(iter(self.read().get("architectures") or ()), ""))
            kind = saved if saved.isidentifier() else "AutoModel"
            call = f"transformers.{kind}.from_pretrained({arguments})"
        return f"{_NO_PICKLES} If you trust them, run nd.export({call})."

    def check_modules(self, modules: Iterable[dict[str, Any]]) -> None:
        """Raise a `UserError` if one of these `modules` would need a pickle or foreign code."""
        for module in modules:
            self._check_module(module["type"], module["path"])

    def _module_folder(self, path: str) -> Path:
        if not (self.folder / path).resolve().is_relative_to(self.folder.resolve()):
            raise UserError(f"its modules.json names a folder outside it: {path!r}.")
        return self.folder / path

    def _check_module(self, class_path: str, path: str) -> None:
        """Check one module of a sentence-transformers model, whose files are under `path`."""
        if not class_path.startswith("sentence_transformers."):
            raise UserError(f"its modules.json names the class {class_path}, {NO_CODE}.")
        module = Checkpoint(self._module_folder(path))
        # A Dense module imports its activation by the name in its settings.
        activation = module.read().get("activation_function", "")
        if (
            class_path.endswith(".Dense")
            and activation
            and not activation.startswith(_TORCH_LAYERS)
        ):
            raise UserError(f"its module {path} names the activation {activation}, {NO_CODE}.")
        has_weights = any(module.folder.glob("*.safetensors"))
        if class_path.endswith(_MODULES_WITH_WEIGHTS) and not has_weights:
            raise UserError(
                f"its module {path or class_path} has no weights in safetensors. "
                + self._pickle_advice
            )
