"""Text models and a photo model with cards, rows for them, and their logits as NumPy gives them.

The cards are written as plain JSON, and the expected tokens and pixels are known from how the rows
are made. So the expected logits owe nothing to ndspark, tokenizers or onnxruntime.
"""

import io
import json
from dataclasses import dataclass

import numpy as np
import onnx
import PIL.Image

ROWS = 200
WIDTH = 64  # of the hidden layers
CLASSES = ["red", "green", "blue"]

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "cat", "play", "cafe", "##s", "##ing", "!"]
TOKENS_OF_WORD = {
    "The": ["the"],
    "cats": ["cat", "##s"],
    "PLAYING!": ["play", "##ing", "!"],
    "café": ["cafe"],
    "東京": ["[UNK]", "[UNK]"],
}
TOKEN_LIMIT = 12

PHOTO_SIDE = 8  # after resizing
CROP_SIDE = 6
MEAN = [0.4, 0.5, 0.6]
STD = [0.2, 0.25, 0.3]


@dataclass
class ClassifierCase:
    """A model, the cells of its input column, and what scoring them must give."""

    name: str
    model: onnx.ModelProto
    cells: list
    logits: np.ndarray
    rows_cut: int = 0


def text_classifier():
    """Return a model that averages its tokens' embeddings, with BERT's kind of tokeniser."""
    rng = np.random.default_rng(1)
    table = rng.normal(size=(len(TOKENS), WIDTH))
    texts = []
    features = []
    rows_cut = 0
    for _ in range(ROWS):
        words = rng.choice(list(TOKENS_OF_WORD), size=rng.integers(0, 9))
        tokens = [token for word in words for token in TOKENS_OF_WORD[word]]
        kept = ["[CLS]", *tokens[: TOKEN_LIMIT - 2], "[SEP]"]
        rows_cut += len(tokens) > TOKEN_LIMIT - 2
        texts.append(" ".join(words))
        features.append(table[[TOKENS.index(token) for token in kept]].mean(axis=0))

    inputs = "int64[N,T] input_ids, int64[N,T] attention_mask"
    nodes = """
        embedded = Gather(table, input_ids)
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        mask = Cast<to = 1>(attention_mask)
        weights = Unsqueeze(mask, two)
        masked = Mul(embedded, weights)
        total = ReduceSum<keepdims = 0>(masked, one)
        count = ReduceSum<keepdims = 0>(weights, one)
        features = Div(total, count)"""
    model, logits = _classifier(inputs, nodes, {"table": table}, np.array(features))
    _add_card(model, text=_text_preprocessing())
    return ClassifierCase("texts", model, texts, logits, rows_cut)


def photo_classifier():
    """Return a model of one convolution, whose rows are PNG files of several sizes."""
    rng = np.random.default_rng(2)
    pixels = rng.integers(0, 256, (ROWS, PHOTO_SIDE, PHOTO_SIDE, 3), np.uint8)
    files = []
    for photo in pixels:
        # Each pixel becomes a block, which resizing by the nearest pixel undoes exactly.
        enlarged = photo.repeat(rng.integers(1, 5), axis=0).repeat(rng.integers(1, 5), axis=1)
        file = io.BytesIO()
        PIL.Image.fromarray(enlarged).save(file, "PNG")
        files.append(file.getvalue())

    margin = (PHOTO_SIDE - CROP_SIDE) // 2
    crops = (pixels[:, margin:-margin, margin:-margin] / 255 - MEAN) / STD
    kernel = rng.normal(size=(WIDTH, 3, 1, 1))
    convolved = np.einsum("nhwc,oc->nhwo", crops, kernel[:, :, 0, 0])
    features = np.maximum(convolved, 0).mean(axis=(1, 2))

    inputs = f"float[N,3,{CROP_SIDE},{CROP_SIDE}] pixel_values"
    nodes = """
        convolved = Conv(pixel_values, kernel)
        rectified = Relu(convolved)
        pooled = GlobalAveragePool(rectified)
        features = Flatten(pooled)"""
    model, logits = _classifier(inputs, nodes, {"kernel": kernel}, features)
    resize = {"rule": "exact", "size": [PHOTO_SIDE] * 2, "resample": "nearest"}
    _add_card(model, image={**resize, "crop": [CROP_SIDE] * 2, "mean": MEAN, "std": STD})
    return ClassifierCase("photos", model, files, logits)


def tagger():
    """Return a model that tags the token "cat" as a pet, "cafe" as a place, and no others."""
    tags = {"cat": 1, "cafe": 2}
    table = np.eye(3, dtype="float32")[[tags.get(token, 0) for token in TOKENS]]
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        tagger (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,3] logits) {
            logits = Gather(table, input_ids)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    _add_card(model, task="tokens", classes=["O", "B-PET", "B-PLACE"], text=_text_preprocessing())
    return model


def as_embedder(classifier):
    """Return a copy of the text classifier that gives its logits as an embedding."""
    model = onnx.ModelProto.FromString(classifier.SerializeToString())
    model.graph.node[-1].output[0] = model.graph.output[0].name = "embedding"
    del model.metadata_props[:]
    _add_card(model, task="embed", classes=None, text=_text_preprocessing())
    return model


def count_weights(model):
    return sum(np.prod(tensor.dims) for tensor in model.graph.initializer)


def _classifier(inputs, nodes, weights, features):
    """Add two layers to the nodes that compute `features`, and return the model and its logits.

    Most weights are in a layer of rank 4, so the model can be halved with no loss.
    """
    rng = np.random.default_rng(3)
    hidden = rng.normal(size=(WIDTH, 4)) @ rng.normal(size=(4, WIDTH)) / WIDTH
    head = rng.normal(size=(WIDTH, len(CLASSES)))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        classifier ({inputs}) => (float[N,{len(CLASSES)}] logits) {{
            {nodes}
            mixed = MatMul(features, hidden)
            activated = Tanh(mixed)
            logits = MatMul(activated, head)
        }}"""
    )
    for name, value in {**weights, "hidden": hidden, "head": head}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype("float32"), name))
    return model, np.tanh(features @ hidden) @ head


def _add_card(model, **fields):
    card = {"version": 1, "task": "classify", "classes": CLASSES, **fields}
    model.metadata_props.add(key="ndspark.card", value=json.dumps(card))


def _text_preprocessing():
    pads = {"input_ids": TOKENS.index("[PAD]"), "attention_mask": 0}
    return {"tokenizer": _tokenizer_json(), "pads": pads, "limit": TOKEN_LIMIT}


def _tokenizer_json():
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": None,
                "lowercase": True,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "BertProcessing",
                "cls": ["[CLS]", vocabulary["[CLS]"]],
                "sep": ["[SEP]", vocabulary["[SEP]"]],
            },
            "model": {
                "type": "WordPiece",
                "vocab": vocabulary,
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        }
    )
