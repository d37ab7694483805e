"""The way in from Keras: its own ONNX export, and then a card."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ndspark as nd
from tests.ml.hub.checkpoints import photo

NAMES = ["ant", "bee", "cow"]


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((8, 12, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 3)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(3, activation="softmax")]
    return keras.Sequential(layers)


def test_photos_reach_a_model_with_its_channels_last(classifier, tmp_path):
    photos = [photo(8, 12), photo(40, 25), photo(19, 70)]
    expected = classifier(np.stack([one.resize((12, 8), 2) for one in photos])).numpy()
    classifier.export(tmp_path / "model.onnx", format="onnx")
    pixels = {"input_size": (3, 8, 12), "mean": 0, "std": 1 / 255}
    model = nd.export(tmp_path / "model.onnx", classes=NAMES, preprocessor=pixels)

    answers = nd.load(model)(photos)
    assert list(answers["prediction"]) == [NAMES[index] for index in expected.argmax(1)]
    assert_allclose(answers["confidence"], expected.max(1), atol=1e-5)


def test_a_keras_model_or_file_is_shown_that_way(classifier, tmp_path):
    paths = [tmp_path / name for name in ("m.keras", "m.h5", "m.weights.h5")]
    classifier.save(paths[0])
    classifier.save(paths[1])
    classifier.save_weights(paths[2])
    for source in (classifier, *paths):
        with pytest.raises(nd.UserError, match=r'Keras.*model.export\("model.onnx", format="onnx"'):
            nd.export(source, classes=NAMES, example=np.ones((1, 8, 12, 3)))
