"""The technique "resolution", on small networks as several exporters write them."""

import io
import re
from types import SimpleNamespace

import numpy as np
import onnx
import PIL.Image
import pytest

import ndspark as nd
from ndspark.compress import compress
from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.footprint import Site
from ndspark.compress.techniques.options import TechniqueOptions
from ndspark.compress.techniques.resolution import correction
from ndspark.compress.techniques.resolution.technique import Resolution
from ndspark.jobs.inspect_model import describe_with_card
from ndspark.ml import graph
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

ONLY = {"budget": "macs", "methods": ["resolution"]}
WEIGHTS = {"w0": (8, 3, 3, 3), "b0": (8,), "w1": (12, 8, 3, 3), "b1": (12,), "w2": (12, 5)}
STEM = "one = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, w0, b0)"
POOL = "pooled = GlobalAveragePool(b) flat = Flatten(pooled)"
HEAD = "logits = Gemm(flat, w2, b2)"


def network(given="float[N, 3, 32, 48] x", stem=STEM, pool=POOL, head=HEAD, **changes):
    output = changes.pop("output", "float[N, 5] logits")
    body = f"""{stem} a = Relu(one)
        two = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(a, w1, b1) b = Relu(two) {pool} {head}"""
    settings = {**WEIGHTS, "b2": (5,), **changes}
    for name, value in settings.items():
        if isinstance(value, list):
            settings[name] = np.array(value, np.int64)
    return zoo.build(f"net ({given}) => ({output}) {{ {body} }}", **settings)


def resized(pictures, height, width):
    """Resize each channel with Pillow's antialiased bicubic filter."""
    planes = pictures.astype(np.float32).reshape(-1, *pictures.shape[2:])
    small = [PIL.Image.fromarray(one).resize((width, height), PIL.Image.BICUBIC) for one in planes]
    return np.reshape(small, (*pictures.shape[:2], height, width))


def smooth(count, height=32, width=48, seed=0):
    return resized(zoo.normal(count, 3, 3, 4, seed=seed), height, width)


def chosen(result):
    """Return the size and the crop that the report names."""
    (site,) = [one for one in result.report["sites"] if one["technique"] == "resolution"]
    sizes = [tuple(map(int, one)) for one in re.findall(r"(\d+)×(\d+)", site["choice"])]
    return sizes[0], sizes[-1]


def inner(model, name, feeds):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.output.add(name=name)
    return zoo.run(copy, feeds)[-1]


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


EXPORTS = {
    "plain": ({}, None),
    "an old opset with a fixed batch and a fixed kernel": (
        {
            "given": "float[1, 3, 32, 48] x",
            "output": "float[1, 5] logits",
            "pool": "pooled = AveragePool<kernel_shape=[8, 12]>(b) flat = Reshape(pooled, row)",
            "row": [1, 12],
            "opset": 9,
        },
        None,
    ),
    "constant reshapes": (
        {
            "pool": "tokens = Reshape(b, joined) flat = ReduceMean<axes=[2], keepdims=0>(tokens)",
            "joined": [-1, 12, 96],
        },
        None,
    ),
    "a gate, and no head": (
        {
            "pool": f"mean = GlobalAveragePool(b) gate = Sigmoid(mean) c = Mul(b, gate) "
            f"{POOL.replace('(b)', '(c)')}",
            "head": "embedding = Identity(flat)",
            "output": "float[N, 12] embedding",
        },
        None,
    ),
    "keras": (
        {
            "given": "uint8[N, 32, 48, 3] x",
            "stem": """f = Cast<to=1>(x) scaled = Div(f, top) padded = Pad(scaled, same)
                t = Transpose<perm=[0, 3, 1, 2]>(padded) one = Conv<strides=[2, 2]>(t, w0, b0)""",
            "pool": """last = Transpose<perm=[0, 2, 3, 1]>(b)
                flat = ReduceMean<axes=[1, 2], keepdims=0>(last)""",
            "top": np.array(64, np.float32),
            "same": [0, 0, 0, 0, 0, 1, 1, 0],
        },
        lambda x: channels_last(np.clip(128 + 60 * x, 0, 255).astype(np.uint8)),
    ),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_any_export_takes_the_same_inputs_and_shrinks_them_inside(export):
    changes, convert = EXPORTS[export]
    model, rows = network(**changes), (convert or np.asarray)(smooth(96))
    result = zoo.even_if_failed(model, keep=0.45, data=rows, held_out=32, **ONLY)
    assert result.model.graph.input == model.graph.input
    assert result.model.graph.output == model.graph.output
    onnx.checker.check_model(result.model, full_check=True)
    (height, width), _ = chosen(result)
    assert 0.2 < height * width / (32 * 48) <= 0.45 and height % 2 == width % 2 == 0
    assert inner(result.model, "one", {"x": rows[:1]}).shape[2:] == (height // 2, width // 2)
    new = (convert or np.asarray)(smooth(12, seed=1))
    found, expected = (
        np.concatenate([zoo.run(one, {"x": row[None]})[0] for row in new])
        for one in (result.model, model)
    )
    # The error is small beside what tells the rows apart.
    assert zoo.relative_error(found - expected.mean(0), expected - expected.mean(0)) < 0.35


def test_the_resize_is_pillows_and_the_refit_beats_a_bare_resize():
    model, new = network(), smooth(64, seed=1)
    result = zoo.even_if_failed(model, keep=0.2, data=smooth(300), **ONLY)
    size, (height, width) = chosen(result)

    def shrunk(x):
        top, left = (32 - height) // 2, (48 - width) // 2
        return resized(x[:, :, top : top + height, left : left + width], *size)

    free, noise = network("float[N, 3, H, W] x"), zoo.normal(2, 3, 32, 48)
    found, expected = inner(result.model, "b", {"x": noise}), inner(free, "b", {"x": shrunk(noise)})
    np.testing.assert_allclose(found, expected, atol=1e-4)
    (full,), (bare,) = zoo.run(model, {"x": new}), zoo.run(free, {"x": shrunk(new)})
    (refitted,) = zoo.run(result.model, {"x": new})
    assert zoo.relative_error(refitted, full) < 0.7 * zoo.relative_error(bare, full)


def test_free_sizes_shrink_in_proportion_and_small_pictures_stay_whole():
    model = network("float[N, 3, H, W] x")
    result = zoo.even_if_failed(model, keep=0.26, data=smooth(96), held_out=32, **ONLY)
    assert chosen(result) == ((16, 24), (32, 48))
    for given, computed in {(96, 40): (48, 20), (16, 24): (16, 24), (7, 9): (7, 9)}.items():
        one = inner(result.model, "one", {"x": smooth(1, *given)})
        assert one.shape[2:] == tuple(-(-side // 2) for side in computed)


def test_it_joins_pruning_and_int8_by_default_and_a_result_compresses_again():
    model, rows = network(**EXPORTS["constant reshapes"][0]), smooth(128)
    first = zoo.even_if_failed(model, keep=0.04, budget="macs", data=rows, held_out=32, int8=True)
    assert len({one["technique"] for one in first.report["sites"] if one["choice"]}) > 2
    assert chosen(first)[0] < (32, 48)
    once = zoo.even_if_failed(model, keep=0.6, data=rows, held_out=32, **ONLY)
    twice = zoo.even_if_failed(once.model, keep=0.6, data=rows, held_out=32, **ONLY)
    assert chosen(twice)[0] < chosen(once)[0]
    (expected,) = zoo.run(model, {"x": rows})
    for result in (first, twice):
        assert zoo.relative_error(zoo.run(result.model, {"x": rows})[0], expected) < 0.3


def test_no_size_is_offered_at_which_a_pool_would_miss_an_edge():
    pool = "c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b) " + POOL.replace("(b)", "(c)")
    result = zoo.even_if_failed(network(pool=pool), keep=0.8, data=smooth(48), **ONLY)
    assert chosen(result)[0] == (16, 24)  # At 24×36, the pool would get a map of 6×9.


def test_with_distillation_nothing_is_cropped_and_a_loss_counts_less():
    site = Site("resolution", "x", (), detail=SimpleNamespace(size=(32, 32)))
    whole, cropped = ((16, 16), (32, 32)), ((16, 16), (22, 22))
    curve = SensitivityCurve({whole: 0.4, cropped: 0.3}, {}, {})
    for rows, expected in {0: (cropped, 0.3), 1500: (whole, 0.2)}.items():
        _, option = Resolution(TechniqueOptions(distill=rows)).options(site, curve, None)
        assert option[:2] == expected


def test_a_skipped_head_keeps_its_weights():
    model = network()
    result = zoo.even_if_failed(model, keep=0.5, data=smooth(96), skip=["logits"], **ONLY)
    np.testing.assert_array_equal(zoo.stored(result.model)["w2"], zoo.stored(model)["w2"])


REFUSED = {
    "flattens a feature map": {"pool": "flat = Flatten(b)", "w2": (12 * 96, 5)},
    "has a value for each position": {
        "pool": "",
        "head": "logits = Identity(b)",
        "output": "float[N, 12, 8, 12] logits",
    },
    "has attention": {
        "pool": """t = Transpose<perm=[0, 1, 3, 2]>(b) scores = MatMul(b, t)
            flat = ReduceMean<axes=[2, 3], keepdims=0>(scores)"""
    },
    "its Add node 'c' needs feature maps of their present size": {
        "pool": f"c = Add(b, places) {POOL.replace('(b)', '(c)')}",
        "places": (12, 8, 12),
    },
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_networks_are_refused_by_name_with_the_reason(reason):
    with pytest.raises(UserError, match=f"resolution cannot be applied.*{reason}"):
        compress(network(**REFUSED[reason]), keep=0.5, data=smooth(40), **ONLY)


def test_by_default_the_report_says_why_a_signal_keeps_its_length():
    model = zoo.build(
        f"""net (float[N, 3, 64] x) => (float[N, 5] logits) {{
            one = Conv(x, w) b = Relu(one) {POOL} logits = Gemm(flat, w2) }}""",
        w=(12, 3, 5),
        w2=(12, 5),
    )
    result = zoo.even_if_failed(model, keep=0.7, budget="macs", data=zoo.normal(64, 3, 64))
    assert "no convolution over a picture's height and width" in str(result.report["left"])


def test_the_head_is_the_ridge_regression_around_the_matched_moments():
    random = np.random.default_rng(0)
    small, weight = random.normal(1, 2, (20, 7)), random.normal(size=(3, 7))
    full = small @ random.normal(size=(7, 7)) + 3
    *_, matched, ridge = correction.fit_corrections(small, full, may_shift=True, may_mix=True)
    fitted, shift = ridge.fold_into(weight)
    np.testing.assert_allclose(small @ fitted.T + shift, ridge.apply(small) @ weight.T)
    start, x = weight * matched.scale, small - small.mean(0)
    errors = (full - full.mean(0)) @ weight.T - x @ start.T
    change = np.linalg.solve(x.T @ x + small.var(0).sum() * np.eye(7), x.T @ errors)
    np.testing.assert_allclose(fitted, start + change.T, rtol=1e-9)
    np.testing.assert_allclose((small @ fitted.T + shift).mean(0), (full @ weight.T).mean(0))


def test_every_correction_restores_the_mean_which_a_softmax_would_not_miss():
    full = np.abs(zoo.normal(20, 7)).astype(np.float64)
    small = 1.5 * full + 0.1 * zoo.normal(20, 7, seed=1)
    for one in correction.fit_corrections(small, full, may_shift=True, may_mix=True):
        np.testing.assert_allclose(one.apply(small).mean(0), full.mean(0), rtol=1e-9)


PREP = ImagePrep(
    "shortest", (56, 0), "bicubic", (32, 48), mean=(0.5,) * 3, std=(0.25,) * 3, input="x"
)


def photos(count, height=90, width=120):
    pixels = channels_last(np.clip(128 + 50 * smooth(count, height, width), 0, 255))
    return [PIL.Image.fromarray(one.astype(np.uint8)) for one in pixels]


def file_of(photo, kind="PNG"):
    stream = io.BytesIO()
    photo.save(stream, kind, quality=95)
    return stream.getvalue()


def prepared(pictures):
    return np.stack([PREP.prepare(one)["x"] for one in pictures])


@pytest.fixture(scope="module")
def carded():
    """Return a classifier with a card, and the result of compressing it."""
    model = network()
    Card("classify", image=PREP).write(model)
    return model, zoo.even_if_failed(model, keep=0.3, data=prepared(photos(96)), **ONLY)


def fed_shape(model):
    feeder = ModelOutline(model).make_feeder(["image"], ScoringOptions())
    return feeder.batches({"image": photos(1)})[0].feeds["x"].shape[2:]


def test_load_decodes_straight_to_the_smaller_size_and_takes_the_same_arrays(carded):
    original, result = carded
    assert Card.of(result.model) == Card.of(original)
    assert fed_shape(result.model) == chosen(result)[0] and fed_shape(original) == (32, 48)
    pictures = [*photos(4), *photos(2, 200, 70), *photos(2, 12, 14)]
    (expected,) = zoo.run(result.model, {"x": prepared(pictures)})
    loaded = nd.load(result.model, outputs=["logits"])
    np.testing.assert_allclose(np.stack(loaded(pictures)["logits"]), expected, atol=0.03)
    np.testing.assert_allclose(np.stack(loaded(prepared(pictures))["logits"]), expected, atol=1e-5)
    with pytest.raises(UserError, match="32, 48"):
        loaded(smooth(2, 20, 20))


def test_a_large_jpeg_is_decoded_at_a_fraction_of_its_size_to_nearly_the_same_pixels(carded):
    _, result = carded
    (photo,) = photos(1, 600, 803)
    feeder = ModelOutline(result.model).make_feeder(["image"], ScoringOptions())
    (batch,) = feeder.batches({"image": [file_of(photo, "JPEG")]})
    assert batch.facts[0].size[0] <= 150
    expected = inner(result.model, "picture/resized", {"x": prepared([photo])})
    assert zoo.relative_error(batch.feeds["x"], expected) < 0.04
    facts, _ = describe_with_card(result.model)
    assert facts["preprocessing"]["decoded_size"] == list(expected.shape[2:])


def test_preprocessing_that_is_included_comes_before_the_resize():
    pre = graph.image.preprocess((32, 48), mean=0.5, std=0.25)
    pixels = np.stack(photos(64, 40, 50))
    options = {"keep": 0.3, "data": pixels, "pre": pre, "include_pre": True, **ONLY}
    result = zoo.even_if_failed(network(), **options)
    (expected,) = zoo.run(graph.merge(pre, network()), {"image": pixels})
    assert zoo.relative_error(zoo.run(result.model, {"image": pixels})[0], expected) < 0.1


def test_a_model_merged_with_one_that_reads_the_full_picture_is_fed_that(carded):
    original, result = carded
    after = zoo.build("s (float[N, 5] logits) => (float[N, 5] p) { p = Softmax(logits) }")
    assert fed_shape(graph.merge(result.model, after)) == chosen(result)[0]
    both = onnx.ModelProto.FromString(result.model.SerializeToString())
    both.graph.node.append(onnx.helper.make_node("Relu", ["x"], ["seen"]))
    both.graph.output.add(name="seen", type=original.graph.input[0].type)
    assert fed_shape(both) == (32, 48)


def test_predict_and_compare_decode_straight_to_the_smaller_size(spark, carded):
    original, result = carded
    pictures = photos(6)
    df = spark.createDataFrame([(file_of(one),) for one in pictures], "image binary").coalesce(1)
    found = [row.logits for row in nd.predict(df, result.model, outputs=["logits"]).collect()]
    (expected,) = zoo.run(result.model, {"x": prepared(pictures)})
    np.testing.assert_allclose(found, expected, atol=0.03)
    agreement = expected.argmax(1) == zoo.run(original, {"x": prepared(pictures)})[0].argmax(1)
    compared = nd.compare(df, original, result.model)
    assert compared.report["metrics"]["agreement"]["candidate"] == pytest.approx(agreement.mean())
