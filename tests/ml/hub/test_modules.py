"""Plain torch modules: the export gives what the module gives, and leaves the module alone."""

import copy
import random
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import pytorch_lightning as lightning
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils import prune
from torchvision import transforms
from torchvision.models import ResNet18_Weights
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.transforms import v2

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import module_copy
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import TEXTS, VOCABULARY, photo, run

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)


def run_arrays(model, **inputs):
    session = ort.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


class Trained(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten()]
        self.net = nn.Sequential(*layers, nn.Linear(4 * 4 * 6, 3))
        self.lock = threading.Lock()

    def forward(self, pixels):
        return self.net(pixels.to(self.device, self.dtype))


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_a_module_in_training_is_exported_as_it_is_now_and_left_so():
    module = Trained()
    net = module.net
    net(torch.randn(5, 3, 6, 8)).sum().backward()
    expected = copy.deepcopy(net).bfloat16().float().eval()
    module.to(torch.bfloat16).net = torch.compile(net)
    net[0].eval()
    weights = copy.deepcopy(module.state_dict())
    before = [layer.training for layer in module.modules()], random_states()
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    model = nd.export(
        nn.DataParallel(module),
        preprocessor=transform,
        example=np.zeros((1, 3, 6, 8)),
        classes={"bee": 1, "ant": 0, "cow": 2},
    )

    assert ([layer.training for layer in module.modules()], random_states()) == before
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is not None for weight in net.parameters())
    card = Card.of(model)
    assert (card.task_name, card.classes) == ("classify", ("ant", "bee", "cow"))
    photos = [photo(6, 8), photo(30, 17), photo(9, 50)]
    pixels = torch.stack([transform(one.resize((8, 6), 2)) for one in photos])
    assert_allclose(run(model, photos)["logits"], expected(pixels).detach(), atol=1e-5)


def test_a_copy_keeps_tied_and_computed_weights_and_shares_no_memory():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    module[1].weight = module[0].weight
    prune.l1_unstructured(module[2], "weight", 0.5)
    copied = module_copy.for_export(module)
    rows = torch.randn(4, 3)
    expected = module(rows)
    for weight in module.parameters():
        weight.data.zero_()
    assert copied[0].weight is copied[1].weight
    assert torch.equal(copied(rows), expected)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(len(VOCABULARY), 4)
        self.head = nn.Linear(4, 2)

    def forward(self, ids, mask, labels=None, scale=1.0):
        features = (self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        scores = self.head(features) * scale
        return {"loss": scores.sum(), "features": features, "scores": scores}


def test_an_example_frees_the_batch_and_the_length_of_token_ids():
    module = Bag()
    ones = torch.ones(1, 6, dtype=torch.int64)
    example = {"mask": ones, "ids": ones, "labels": ones[:, 0], "scale": 2.0}
    model = nd.export(module, example=example)
    assert Card.of(model) is None
    ids = np.random.default_rng(0).integers(0, 20, (7, 11))
    expected = module(torch.tensor(ids), torch.tensor(ids % 2), scale=2.0)
    found = run_arrays(model, ids=ids, mask=ids % 2)
    assert list(found) == ["features", "scores"]
    for name, values in found.items():
        assert_allclose(values, expected[name].detach(), atol=1e-6)


def test_a_tokeniser_feeds_a_module_and_the_classes_choose_its_output():
    module, tokenizer = Bag(), checkpoints.tokenizer(model_max_length=12, truncation_side="left")
    model = nd.export(module, preprocessor=tokenizer, classes=["no", "yes"], task="multi_label")
    assert tokenizer.backend_tokenizer.truncation is None
    assert Card.of(model).problem == "multi_label"
    tokens = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = module(tokens.input_ids, tokens.attention_mask)["scores"]
    assert_allclose(run(model, TEXTS)["logits"], expected.detach(), atol=1e-6)


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("width", [1, 3])
def test_a_squeezed_output_keeps_its_rows_and_its_scores(width):
    module, rows = Squeezed(4, width), torch.randn(5, 4)
    model = nd.export(module, example=rows, task="regression")
    expected = module(rows).detach().reshape(5, width)
    for count in (1, 5):
        found = run_arrays(model, x=rows[:count].numpy())["logits"]
        assert_allclose(found, expected[:count], atol=1e-6, strict=True)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x):
        return self.lstm(nn.utils.rnn.pack_sequence(list(x)))[1][0][0]


class SevenWhenTraced(nn.Module):
    def forward(self, x):
        return x * 7 if torch.compiler.is_exporting() else x * 2


def test_a_wrong_trace_is_refused_even_on_an_example_of_zeros():
    with pytest.raises(nd.UserError, match="differ from the source's"):
        nd.export(SevenWhenTraced(), example=torch.zeros(1, 3))


IDS = torch.ones(2, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (nn.Linear(3, 2), {}, "nothing says what it takes"),
        (nn.Linear(3, 2), {"example": torch.ones(3)}, r"has input \[3\].*on the first axis"),
        (GeneralizedRCNN(*[nn.Identity()] * 4), {}, "detectors are not supported"),
        (Packed(), {"example": torch.ones(1, 4, 3)}, "does not pack them"),
        (nn.Linear(3, 2), {"example": "a text"}, "pass the tokeniser"),
        (nn.Linear(3, 2), {"preprocessor": abs}, "whose steps ndspark cannot store"),
        (nn.LazyLinear(2), {"example": torch.ones(1, 3)}, "call it once"),
        (Bag(), {"example": (IDS, IDS[:1])}, "the same number of rows"),
        (Bag(), {"example": (IDS, IDS), "task": "classify"}, "needs one output with 2 axes"),
        (Trained(), {"preprocessor": v2.Compose([v2.ToImage()])}, "as example="),
    ],
)
def test_a_module_that_cannot_be_called_gets_the_way_out(module, options, cause):
    with pytest.raises(nd.UserError, match=cause):
        nd.export(module, **options)


def graph(shape="n, 3, h, w", classes=3):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 13]> g (float[{shape}] x) => (float[n,{classes}] y)'
        "{y = ReduceMean<axes = [2, 3], keepdims = 0>(x)}"
    )


TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
TRANSFORMS = [
    ResNet18_Weights.DEFAULT.transforms(),
    v2.Compose([v2.Resize((20, 30)), v2.ToImage(), TO_FLOAT, v2.Normalize(MEAN, STD)]),
    v2.Compose([v2.Resize(30, 3), v2.CenterCrop(27), v2.PILToTensor(), v2.ToDtype(torch.float32)]),
    transforms.Compose([transforms.Resize(20), transforms.ToTensor()]),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_torchvision_transform_is_stored_exactly(transform):
    prep = Card.of(nd.export(graph(), preprocessor=transform)).image
    for size in np.random.default_rng(0).integers(15, 120, (8, 2)).tolist():
        assert_allclose(prep.prepare(photo(*size))["x"], transform(photo(*size)), atol=1e-5)


@pytest.mark.parametrize(
    ("preprocessor", "cause"),
    [
        (v2.Compose([v2.RandomHorizontalFlip(0.01), v2.ToImage()]), "step RandomHorizontalFlip"),
        (v2.Compose([v2.CenterCrop(50), v2.Resize(20), v2.ToImage()]), "cannot reproduce"),
        ({"input_size": (3, 8, 8)}, "lacks mean and std"),
        ({"input_size": (8, 8, 3), "mean": 0, "std": 1}, r"expected \(channels, height, width"),
        ({"input_size": (3, 8, 8), "mean": 0, "std": 0}, "image.std"),
        ({"size": 8}, "no key of a data config named 'size'"),
    ],
)
def test_preprocessing_that_a_card_cannot_hold_is_refused(preprocessor, cause):
    with pytest.raises(nd.UserError, match=cause):
        nd.export(graph(), preprocessor=preprocessor)


def test_grey_photos_reach_a_graph_that_has_no_axis_for_channels():
    source = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 13]> g (float[n,5,7] x) => (float[n,35] y)'
        "{y = Flatten(x)}"
    )
    model = nd.export(source, preprocessor={"input_size": (1, 5, 7), "mean": 0, "std": 1 / 255})
    grey = photo(5, 7).convert("L")
    assert_allclose(nd.load(model)(grey).y[0], np.ravel(grey), atol=1e-4)


@pytest.mark.parametrize("classes", [list("abc"), np.array([*"abc"]), {2: "c", 0: "a", 1: "b"}])
def test_classes_make_onnx_a_classifier_and_leave_the_original_alone(classes):
    source = graph()
    model = nd.export(source, classes=classes)
    assert Card.of(model) == Card("classify", ("a", "b", "c"))
    assert source == graph()
    assert Card.of(nd.export(model, classes=range(3))).classes == ("0", "1", "2")
    assert Card.of(model).classes == ("a", "b", "c")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": ["a", "b"]}, "has 2 names, and the model scores 3"),
        ({"classes": "abc"}, "expected a list of names"),
        ({"classes": {"a", "b", "c"}}, "expected a list of names"),
        ({"classes": list("abc"), "task": "embed"}, "has no classes to name"),
        ({"example": np.ones((1, 3))}, "example is for tracing a torch module"),
    ],
)
def test_options_that_do_not_fit_a_graph_are_refused(options, cause):
    with pytest.raises(nd.UserError, match=cause):
        nd.export(graph(), **options)
