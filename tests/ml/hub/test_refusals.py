"""Checkpoints, other libraries' models, speech and generation: each refusal's advice is run."""

import json
import os
import pickle
import re

import joblib
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import safetensors.torch
import skl2onnx
import timm
import torch
import transformers
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import ndspark as nd
from ndspark.compress import compress
from tests.ml.hub import checkpoints
from tests.ml.hub.server import REPO

ROWS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(source, **options):
    with pytest.raises(nd.UserError) as caught:
        nd.export(source, **options)
    return str(caught.value)


def quoted_call(message, start):
    """Return the call in a message that starts with this text, up to its closing bracket."""
    brackets = r"\([^()]*\)"
    for _ in range(2):  # Calls may be nested this deep.
        brackets = rf"\((?:[^()]|{brackets})*\)"
    return re.search(re.escape(start) + r"[\w.]*" + brackets, message)[0]


def answer(model):
    session = ort.InferenceSession(model.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: ROWS})[0]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


SAVERS = {
    "m.pt": (torch.save, "pickled torch checkpoint"),
    "m.pth": (lambda *a: torch.save(*a, _use_new_zipfile_serialization=False), "torch checkpoint"),
    "m.ckpt": (torch.save, "load_from_checkpoint"),
    "m.onnx": (torch.save, "pickled torch checkpoint"),
    "m.pkl": (lambda value, path: path.write_bytes(pickle.dumps(value)), "is a pickle"),
    "m.joblib": (lambda *a: joblib.dump(*a, compress=3), "is a pickle"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_pickle_is_recognised_and_never_opened(name, tmp_path, cli):
    save, cause = SAVERS[name]
    save(Trap(), tmp_path / name)
    assert cause in refusal(name)
    for outcome in (cli("inspect", name), cli("export", name, "--out", "out.onnx")):
        assert (outcome.code, cause in outcome.err) == (2, True)
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize(
    ("name", "save", "start"),
    [
        ("m.pt", lambda m, name: torch.save(m.state_dict(), name), "module.load_state_dict"),
        ("m.pt", torch.save, "module = torch.load"),
        ("m.safetensors", safetensors.torch.save_model, "safetensors.torch.load_model"),
    ],
)
def test_the_advice_for_a_checkpoint_restores_its_module(name, save, start):
    trained = torch.nn.Linear(3, 2)
    save(trained, name)
    names = {"module": torch.nn.Linear(3, 2), "torch": torch, "safetensors": safetensors}
    exec(quoted_call(refusal(name), start), names)
    assert torch.equal(names["module"].weight, trained.weight)


@pytest.mark.filterwarnings("ignore")
def test_the_advice_for_torchscript_gives_onnx_with_a_free_batch():
    trained = torch.nn.Linear(3, 2)
    torch.jit._script.script(trained).save("m.pt")
    names = {"torch": torch, "batch": torch.ones(1, 3)}
    exec(quoted_call(refusal("m.pt"), "module = torch.jit"), names)
    exec(quoted_call(refusal(names["module"]), "torch.onnx.export"), names)
    assert_allclose(answer(nd.export("model.onnx")), trained(torch.tensor(ROWS)).detach(), 0, 1e-6)


def test_the_advice_for_a_pickled_estimator_gives_onnx():
    trained = LinearRegression().fit(ROWS, ROWS[:, 0] - ROWS[:, 2])
    joblib.dump(trained, "m.joblib")
    message = refusal("m.joblib")
    names = {"joblib": joblib, "onnx": onnx, "skl2onnx": skl2onnx, "rows": ROWS}
    names["model"] = eval(quoted_call(message, "joblib.load"), names)
    exec(quoted_call(message, "onnx.save"), names)
    assert_allclose(answer(nd.export("model.onnx"))[:, 0], trained.predict(ROWS), atol=1e-5)


def test_the_advice_for_a_folder_of_pickled_weights_loads_them(tmp_path):
    sources = {
        "transformers": checkpoints.bert(tmp_path / "transformers"),
        "timm": checkpoints.timm_model(tmp_path / "timm", ["ant", "bee"]),
    }
    for library, trained in sources.items():
        os.remove(f"{library}/model.safetensors")
        torch.save(trained.state_dict(), f"{library}/pytorch_model.bin")
        call = quoted_call(refusal(library), f"{library}.")
        loaded = eval(call, {"transformers": transformers, "timm": timm})
        torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_state_dict_is_sent_to_its_module():
    assert "load_state_dict" in refusal(torch.nn.Linear(3, 2).state_dict(), example=ROWS)


@pytest.mark.parametrize(
    ("model_type", "architecture", "task"),
    [
        ("whisper", "WhisperForConditionalGeneration", None),
        ("wav2vec2", "Wav2Vec2ForCTC", "embed"),
        ("wav2vec2", "Wav2Vec2Model", None),
        ("vits", "VitsModel", None),
        ("t5", "T5ForConditionalGeneration", None),
        ("bart", "BartForConditionalGeneration", "language"),
        ("marian", "MarianMTModel", None),
        ("vision-encoder-decoder", "VisionEncoderDecoderModel", "embed"),
    ],
)
def test_speech_and_generation_are_refused_before_weights_are_fetched(
    model_type, architecture, task, hub
):
    config = {"model_type": model_type, "architectures": [architecture]}
    hub.push({"config.json": json.dumps(config).encode(), "model.safetensors": b"large"})
    message = refusal(f"hf:{REPO}", task=task)
    assert "Speech and generation are not supported" in message
    assert "--task" not in message
    assert hub.sent == ["config.json"]


def test_a_generator_in_memory_is_refused_even_as_an_embedder():
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.PegasusConfig(vocab_size=70, d_model=16, **layers)
    module = transformers.PegasusForConditionalGeneration(config)
    assert "not supported" in refusal(module)
    assert "not supported" in refusal(module, task="embed", preprocessor=checkpoints.tokenizer())


def test_compress_and_load_give_the_same_advice():
    module = torch.nn.Linear(3, 2)
    torch.save(module, "m.pt")
    for take in (nd.load, lambda model: compress(model, data=ROWS, keep=0.5)):
        for source in (module, "m.pt"):
            with pytest.raises(nd.UserError, match=r"nd\.export\(module"):
                take(source)
