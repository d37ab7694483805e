"""Distillation on a GPU, judged by onnxruntime on the CPU."""

import numpy as np
import pytest
import torch

from ndspark.compress import compress
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.recover.distill.torch_module import TorchModule, as_tensor
from tests.compress import zoo
from tests.compress.recover.test_torch_module import CASES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_every_operator_gives_what_onnxruntime_does_and_the_gradient_of_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    feeds = {"x": zoo.normal(2, 4, 7, 6)}
    for text, opset, constants in CASES:
        graph = f"g (float[N, 4, 7, 6] x) => (y) {{ h = Mul(x, w) {text} }}"
        model = zoo.build(graph, opset, w=1 + zoo.normal(6, seed=3), **constants)
        (expected,) = zoo.run(model, feeds)
        gradients = []
        for device in ("cpu", "cuda"):
            module = TorchModule(flatten(model), ["w"], ["y"], device)
            actual = module(feeds)["y"]
            weight = module.parameters["w"]
            loss = (actual * as_tensor(zoo.normal(*expected.shape), device)).sum()
            (loss + weight[0]).backward()  # The weight gives a gradient even where y has none.
            gradients.append(weight.grad.cpu())
        np.testing.assert_allclose(
            actual.detach().cpu(), expected, rtol=2e-5, atol=2e-6, err_msg=text
        )
        np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-4, err_msg=text)


def images():
    rows = zoo.normal(500, 3, 16, 16)
    rows *= np.random.default_rng(0).uniform(0, 2, (500, 3, 1, 1)).astype("f4")
    return zoo.resnet(), rows[:400], {"x": rows[400:]}


def texts():
    ids = np.random.default_rng(1).integers(1, 100, (200, 7))
    return zoo.transformer(), zoo.sentences(300), {"ids": ids, "attention_mask": np.ones_like(ids)}


@pytest.mark.parametrize(("make_case", "keep"), [(images, 0.08), (texts, 0.12)])
def test_arrays_are_trained_there_in_float_and_through_int8(make_case, keep):
    model, data, new = make_case()
    asked = {"keep": keep, "int8": True, "data": data, "rows": 64, "held_out": 64}
    torch.cuda.reset_peak_memory_stats()
    idle = torch.cuda.memory_allocated()
    results = [compress(model, distill=rows, **asked) for rows in (0, 3200)]
    assert torch.cuda.max_memory_allocated() > idle
    phases = results[1].report["distillation"]["phases"]
    assert [phase["precision"] for phase in phases] == ["float", "int8"]
    (expected,) = zoo.run(model, new)
    before, after = (zoo.relative_error(zoo.run(one.model, new)[0], expected) for one in results)
    assert after < 0.95 * before
