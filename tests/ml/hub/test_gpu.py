"""Exporting a module that is being trained on a GPU, judged by the module itself."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

import ndspark as nd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_module_is_exported_from_there_and_stays_there(dtype):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(96, 3)]
    module = nn.Sequential(*layers).to("cuda", dtype, memory_format=torch.channels_last)
    batch = torch.randn(5, 3, 6, 8, device="cuda", dtype=dtype)
    module(batch).sum().backward()
    weights = copy.deepcopy(module.state_dict())
    random_state = torch.cuda.get_rng_state()

    with torch.autocast("cuda"):
        model = nd.export(nn.DataParallel(module), example=batch[:1], classes=["a", "b", "c"])

    assert all(layer.training for layer in module.modules())
    assert all(weight.grad.is_cuda for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    rows = batch.float().cpu().contiguous()
    (logits,) = ort.InferenceSession(model.SerializeToString()).run(None, {"input": rows.numpy()})
    np.testing.assert_allclose(logits, module.float().cpu().eval()(rows).detach(), atol=1e-5)
