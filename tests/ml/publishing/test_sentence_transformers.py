"""Folders for sentence-transformers: what its ONNX backend makes of them, and reading them back."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

import ndspark as nd
from ndspark.compress import compress
from ndspark.ml.hub.card import Card
from tests.ml.feeding import models
from tests.ml.hub import checkpoints
from tests.servers import ROOT

BACKEND = ROOT / ".venv/onnx-backend/bin/python"
FORMAT = "sentence-transformers"
WORDS = [*models.sentences(20), " W1 w2 ", "w3 [PAD] w4\n"]
RANDOM = np.random.default_rng(0)
SENTENCES = [" ".join(RANDOM.choice([*"abcdefg", "cat"], size)) for size in range(40)]

pytestmark = pytest.mark.filterwarnings("ignore:Texts cut", "ignore:.*each row runs alone")


def with_text(model, **changes):
    card = Card.of(model)
    replace(card, text=replace(card.text, **changes)).write(model)
    return model


def cleaned():
    """Its tokeniser sees each space and each capital, so the card's own steps matter."""
    model = models.text("embed")
    tokenizer = Tokenizer.from_str(Card.of(model).text.tokenizer)
    tokenizer.normalizer = normalizers.Replace("\n", " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer.add_special_tokens(["[CLS]"])
    return with_text(model, tokenizer=tokenizer.to_str(), lower=True, strip=True, cut_side="left")


def bare(nodes, inputs="int64[N,T] input_ids", outputs="float[N,5] embedding"):
    """Return an embedder whose only input is `input_ids`, so that it cannot ignore padding."""
    model = models.parsed(f"({inputs}) => ({outputs}) {{ {nodes} }}", table=models.TABLE)
    Card.of(models.text("embed")).write(model)
    return with_text(model, pads={"input_ids": 0})


MEAN = """last_hidden_state = Gather(table, input_ids)
    embedding = ReduceMean<axes = [1], keepdims = 0>(last_hidden_state)"""
IN_A_BRANCH = """size = Size(input_ids) few = Constant<value_int = 4>() is_long = Greater(size, few)
    states = If(is_long) <
        then_branch = long () => (float[N,T,5] plain) { plain = Gather(table, input_ids) },
        else_branch = short () => (float[N,T,5] same) { same = Gather(table, input_ids) }>
    embedding = ReduceMean<axes = [1], keepdims = 0>(states)"""
IGNORES_MASK = "ones = Equal(input_ids, input_ids) real = Cast<to = 1>(ones)"
ACROSS_ROWS = """ids = Cast<to = 1>(input_ids) top = ReduceMax(ids) raised = Add(ids, top)
    mask = Cast<to = 1>(attention_mask) real = Mul(raised, mask)"""
BY_HAND = {
    "old card": lambda: with_text(models.text("embed"), prompt="w7 "),
    "no limit": lambda: with_text(models.text("embed"), limit=None),
    "cleaned": cleaned,
    "never padded": lambda: with_text(models.text("embed", weight=IGNORES_MASK), never_pad=True),
    "rows affect each other": lambda: models.text("embed", weight=ACROSS_ROWS),
    "one row": lambda: models.text("embed", shape="1,T"),
    "no mask": lambda: bare(MEAN),
    "a branch reads a weight": lambda: bare(IN_A_BRANCH),
    "loose types": lambda: bare(
        MEAN, "int32[N,T] input_ids", "float[N,?] embedding, float[N,T,5] last_hidden_state"
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model with a prompt, a limit, mean pooling, a Dense layer and normalising."""
    folder = tmp_path_factory.mktemp("source")
    library = checkpoints.sentence_model(folder)
    library.prompts["query"] = "the cat: "
    library.similarity_fn_name = "dot"
    library.save(str(folder / "model"), create_model_card=False)
    return library, nd.export(folder / "model")


@pytest.fixture(scope="module")
def embedders(source):
    """Each model with its texts, by a name."""
    _, exported = source
    data = {"data": {"text": SENTENCES}, "rows": 24, "held_out": 8}
    return {
        "float": (exported, SENTENCES),
        "cut and int8": (compress(exported, keep=0.9, int8=True, **data).model, SENTENCES),
        **{name: (make(), WORDS) for name, make in BY_HAND.items()},
    }


@pytest.fixture(scope="module")
def folders(embedders, tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    return {
        name: nd.save(model, root / name, format=FORMAT) for name, (model, _) in embedders.items()
    }


@pytest.fixture(scope="module")
def from_backend(embedders, folders, tmp_path_factory):
    """What the backend gives for each folder. One process opens all, since it is slow to start."""
    assert BACKEND.exists(), "Run `make tools`, which installs the ONNX backend."
    jobs, results = (tmp_path_factory.mktemp("backend") / name for name in ("jobs", "results"))
    jobs.write_text(json.dumps({folders[name]: texts for name, (_, texts) in embedders.items()}))
    script = Path(__file__).with_name("with_onnx_backend.py")
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([BACKEND, script, jobs, results], env=variables, check=True)
    found = json.loads(results.read_text())
    return {name: found[folder] for name, folder in folders.items()}


@pytest.mark.parametrize("name", ["float", "cut and int8", *BY_HAND])
def test_the_backend_gives_ndsparks_embeddings(name, embedders, from_backend):
    model, texts = embedders[name]
    expected = np.stack(nd.load(model)(texts)["embedding"])
    np.testing.assert_allclose(from_backend[name]["embeddings"], expected, atol=1e-5)
    assert from_backend[name]["width"] == expected.shape[1]


def test_the_backend_gives_the_sources_embeddings_prompts_and_similarity(source, from_backend):
    library, _ = source
    found = from_backend["float"]
    np.testing.assert_allclose(found["embeddings"], library.encode(SENTENCES), atol=1e-5)
    np.testing.assert_allclose(found["queries"], library.encode_query(SENTENCES), atol=1e-5)
    assert found["similarity"] == "dot"
    # An old card has only the default prompt, which a query must not lose.
    assert from_backend["old card"]["queries"] == from_backend["old card"]["embeddings"]


def test_only_a_model_that_needs_it_runs_row_by_row(folders):
    def loops(folder):
        graph = onnx.load(f"{folder}/onnx/model.onnx", load_external_data=False).graph
        return any(node.op_type == "Loop" for node in graph.node)

    batched = {name for name, folder in folders.items() if not loops(folder)}
    assert batched == {"float", "cut and int8", "old card", "no limit", "cleaned"}


def test_a_folder_is_written_and_read_back_with_no_extra(embedders, tmp_path, cli, monkeypatch):
    for library in ("torch", "transformers", "sentence_transformers"):
        monkeypatch.setitem(sys.modules, library, None)
    model, _ = embedders["cut and int8"]
    onnx.save(model, tmp_path / "small.onnx")
    folder = tmp_path / "folder"
    facts = cli("export", tmp_path / "small.onnx", "--out", folder, "--format", FORMAT, "--json")
    assert facts.json["out"] == str(folder)
    read = nd.export(folder)
    assert Card.of(read) == Card.of(model) and read.graph.node == model.graph.node
    expected, found = (np.stack(nd.load(one)(SENTENCES)["embedding"]) for one in (model, folder))
    np.testing.assert_array_equal(found, expected)


def test_a_folder_that_was_edited_is_read_as_it_now_is(source, tmp_path):
    library, exported = source
    folder = Path(nd.save(exported, tmp_path / "folder", format=FORMAT))
    settings = folder / "config_sentence_transformers.json"
    edited = json.loads(settings.read_text()) | {"default_prompt_name": "query"}
    settings.write_text(json.dumps(edited))
    found = np.stack(nd.load(folder)(SENTENCES)["embedding"])
    np.testing.assert_allclose(found, library.encode_query(SENTENCES), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (models.text("classify"), "has the task 'classify'"),
        (models.detector(), "takes photos"),
        (models.text(None), "lacks a task or a tokeniser"),
        (models.text("embed", shape="N,12"), r"any size and length.*\[N, 12\]"),
    ],
)
def test_what_is_no_text_embedder_is_refused(model, cause, tmp_path):
    with pytest.raises(nd.UserError, match=cause):
        nd.save(model, tmp_path / "folder", format=FORMAT)
    assert not list(tmp_path.iterdir())
