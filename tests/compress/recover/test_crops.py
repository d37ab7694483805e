"""Refitting on cropped and mirrored copies of pictures."""

import numpy as np
import pytest
from scipy import ndimage

from ndspark.compress.data import crops
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.prepare import flatten
from tests.compress import zoo


def pictures(count, seed=0, side=16):
    """Return smooth random pictures, whose crops look like other such pictures."""
    noise = zoo.normal(count, 3, side, side, seed=seed)
    return 4 * ndimage.gaussian_filter(noise, (0, 0, 1.5, 1.5), mode="wrap")


def wide_network():
    """Its last convolution has 288 unknowns for each output, and 16 positions in a picture."""
    graph = """g (float[N, 3, 16, 16] x) => (float[N, 8, 4, 4] y) {
        a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, u) b = Relu(a)
        y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(b, v) }"""
    return zoo.build(graph, u=zoo.normal(32, 3, 3, 3) / 5, v=zoo.normal(8, 32, 3, 3, seed=1) / 17)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_crop_is_an_enlarged_part_of_its_picture(dtype):
    """Each pixel holds its own coordinates, so a crop shows where it was read."""
    coordinates = np.tile(5 * np.indices((21, 41)), (50, 1, 1, 1)).astype(dtype)
    cropped = crops.crop_images(coordinates, np.random.default_rng(0))
    assert cropped.dtype == dtype
    tolerance = 1 if dtype == np.uint8 else 1e-4
    for down, across in cropped.astype(float):
        expected = np.meshgrid(
            np.linspace(down[0, 0], down[-1, 0], 21),
            np.linspace(across[0, 0], across[0, -1], 41),
            indexing="ij",
        )
        np.testing.assert_allclose([down, across], expected, atol=tolerance)
    shares = np.ptp(cropped, axis=(2, 3)) / [100, 200]
    assert 0.74 <= shares.min() < 0.8 and 0.95 < shares.max() <= 1


@pytest.mark.parametrize(("rows", "copies"), [(90, 0), (89, 1), (45, 1), (44, 2), (1, 2)])
def test_only_layers_with_under_five_samples_for_each_unknown_ask_for_copies(rows, copies):
    network = flatten(wide_network())
    costs = Costs.measure(network, {"x": pictures(1)})
    assert crops.copies_needed(find_layers(network), costs, rows) == copies


def test_a_fit_on_few_pictures_does_better_on_new_ones_with_crops(monkeypatch):
    model, new = wide_network(), {"x": pictures(200, seed=1)}

    def error():
        options = {"keep": 0.6, "methods": ["prune"], "rows": 12, "held_out": 8}
        result = zoo.even_if_failed(model, data=pictures(20), **options)
        return zoo.relative_error(zoo.run(result.model, new)[0], zoo.run(model, new)[0])

    with_crops = error()
    monkeypatch.setattr(crops, "_MOST_COPIES", 0)
    assert with_crops < 0.9 * error()
