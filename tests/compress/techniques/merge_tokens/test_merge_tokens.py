import functools
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph import example, probing, structure
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.techniques.base import Pick, WorkingModel
from ndspark.compress.techniques.merge_tokens.technique import MergeTokens
from ndspark.compress.techniques.options import TechniqueOptions
from ndspark.ml.graph.running import axes
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.graph.structure.test_exported import export
from tests.compress.techniques.merge_tokens.encoders import Encoder, padded, texts

TECHNIQUE = MergeTokens(TechniqueOptions())
SHARES = {0: 0.75, 1: 0.5}
SAMPLE = padded(texts([70, 40]))


def working_model(model, batch=SAMPLE, *, narrow=True):
    network = prepare(model)
    row = {name: array[:1] for name, array in batch.items()}
    batches = example.varied_batches(row, network.input_ports)
    probes = probing.probe_shapes(network, row, batches)
    if narrow and structure.narrow_sequences(network.model, probing.shapes_by_tensor(probes)):
        network = replace(network)
        probes = probing.probe_shapes(network, row, batches)
    costs = Costs.from_shapes(network, probes[0])
    return WorkingModel(network, find_layers(network), {}, costs, probes, row, [batch])


def merged(working, shares=SHARES, rule="attention", network=None):
    sites, skipped = TECHNIQUE.sites(working)
    assert not skipped
    picks = [Pick(sites[block], (share,), {"rule": rule}) for block, share in shares.items()]
    shaped = TECHNIQUE.after_cuts(network or working.network, picks, None)
    model = TECHNIQUE.finish(shaped, picks, None).to_model()
    onnx.checker.check_model(model, full_check=True)
    return model


def reasons(working):
    sites, skipped = TECHNIQUE.sites(working)
    assert not sites
    return " ".join(one.reason for one in skipped)


@pytest.mark.parametrize(
    ("encoder", "rule"),
    [
        (Encoder(), "attention"),
        (Encoder(masking="filled", ending="first", pre_norm=True), "novelty"),
        (Encoder(ending="first", opset=11), "attention"),
        (Encoder("flattened", ending="last"), "novelty"),
        (Encoder("einsum", pre_norm=True, opset=20), "attention"),
        (Encoder("fused", ending="first", opset=23), "attention"),
        (Encoder("onnxruntime"), "novelty"),
        (Encoder(masking="biased", ending="first"), "novelty"),
        (Encoder(masking="biased mask", opset=11), "attention"),
    ],
    ids=str,
)
def test_each_row_of_a_padded_batch_gives_what_numpy_gives_for_it_alone(encoder, rule):
    sample = padded(texts([70, 40]), left=encoder.ending == "last")
    model = merged(working_model(encoder.model(), sample), rule=rule)
    assert not axes.analyse(model)["out"].mixed_by
    assert not axes.analyse(model)["out"].alone
    long_rows = texts([130, 33, 32, 2, *np.random.default_rng(1).integers(34, 130, 3)], seed=1)
    sides = {"first": [False], "last": [True], "mean": [False, True]}[encoder.ending]
    for rows in (long_rows, texts([20, 7])):
        expected = [encoder.expected(row, SHARES, rule) for row in rows]
        for left in sides:
            (found,) = zoo.run(model, padded(rows, left=left, extra=5))
            np.testing.assert_allclose(found, expected, atol=5e-5)
    whole = encoder.expected(long_rows[0], {}, rule)
    assert zoo.relative_error(encoder.expected(long_rows[0], SHARES, rule), whole) > 1e-3


def test_plain_onnxruntime_opens_the_result_without_a_warning(capfd):
    model = merged(working_model(Encoder().model()))
    capfd.readouterr()
    onnxruntime.InferenceSession(model.SerializeToString())
    assert not capfd.readouterr().err


def test_a_merged_model_has_no_more_layers_than_the_original():
    working = working_model(Encoder().model())
    assert len(find_layers(prepare(merged(working)))) == len(working.layers)


def test_an_empty_row_and_equal_tokens_upset_nothing():
    model = Encoder().model()
    places = next(one for one in model.graph.initializer if one.name == "places")
    places.raw_data = bytes(len(places.raw_data))
    batch = padded([np.tile([5, 9], 45), np.array([], np.int64), np.full(60, 3)])
    found, expected = zoo.run(merged(working_model(model)), batch), zoo.run(model, batch)
    np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize("left", [False, True])
def test_rows_that_come_padded(left):
    encoder, rows = Encoder(), texts([20, 50])
    batch = padded(rows, left=left, extra=30)
    (found,) = zoo.run(merged(working_model(encoder.model(), batch)), batch)
    expected = [encoder.expected(row, SHARES, "attention") for row in rows]
    np.testing.assert_allclose(found, expected, atol=5e-5)


def test_a_sample_with_no_padding_still_gives_a_model_that_masks_it():
    encoder, rows = Encoder(), texts([90, 50])
    model = merged(working_model(encoder.model(), padded(texts([60, 60]))))
    expected = [encoder.expected(row, SHARES, "attention") for row in rows]
    np.testing.assert_allclose(zoo.run(model, padded(rows))[0], expected, atol=5e-5)


@pytest.mark.parametrize(
    ("encoder", "reason"),
    [
        (Encoder(ending="tokens"), "'out' has values for each token"),
        (Encoder(masking="causal"), "causal"),
        (Encoder(masking="windowed", ending="first"), "windows"),
        (Encoder(masking="biased window"), "windows"),
        (Encoder("rotary"), "rotary"),
        (Encoder(masking="softened"), "depend on the padding"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_gets_its_reason(encoder, reason):
    assert reason in reasons(working_model(encoder.model()))


def test_a_mask_that_was_misread_is_caught_by_the_trial_merge():
    working = working_model(Encoder(masking="wide").model())
    assert "a trial merge" in reasons(replace(working, batches=[padded(texts([150, 40]))]))


def test_short_rows_and_merged_models_get_their_reasons():
    assert "rows are short" in reasons(working_model(Encoder().model(), padded(texts([33, 12]))))
    assert "merged already" in reasons(working_model(merged(working_model(Encoder().model()))))


@pytest.mark.parametrize("dropped", [0, 2])
def test_merging_after_a_branch_was_pruned_away(dropped):
    working = working_model(Encoder(masking="filled", pre_norm=True).model())
    model = working.network.model.clone()
    branches = structure.find_branches(model, probing.shapes_by_tensor(working.probes))
    structure.drop_branch(model, branches[dropped], np.array(0.1))
    pruned = replace(working.network, model=model)
    # Only equal tokens are merged if there are few words and no positions, which changes nothing.
    model.graph.initializers["places"].const_value = ir.tensor(0 * pruned.array("places"))
    batch = padded([row % 7 + 1 for row in texts([100, 60])])
    found = zoo.run(merged(working, network=replace(pruned)), batch)
    np.testing.assert_allclose(found, zoo.run(pruned.to_model(), batch), atol=5e-5)


@pytest.mark.filterwarnings("ignore")
def test_the_footprint_names_what_shrinks_in_an_export_with_a_fixed_length():
    working = working_model(ir.to_proto(export("vit", 17)), {"x": zoo.normal(2, 3, 32, 32)})
    (site,), _ = TECHNIQUE.sites(working)
    network = TECHNIQUE.after_cuts(working.network, [Pick(site, (0.5,), {})], None)
    before, after = working.costs, Costs.measure(network, working.row)
    shares, overhead = TECHNIQUE.positions(site, (0.5,), before.shapes)
    assert set(shares.values()) == {9 / 17}
    for name in before.shapes.keys() & after.shapes.keys():
        if name in network.producers and network.producers[name].name.startswith("merge_tokens"):
            continue  # These have been spread to their full length again.
        expected = np.prod(before.shapes[name]) * shares.get(name, 1)
        assert np.prod(after.shapes[name]) == pytest.approx(expected), name
    added = sum(macs for name, macs in after.node_macs.items() if name not in before.node_macs)
    assert overhead.macs == pytest.approx(added, rel=0.2)


def test_a_later_merge_adds_only_the_loss_that_an_earlier_one_has_not_borne():
    curve = SensitivityCurve({(0.7,): 1.0, (0.4,): 5.0}, {}, {})
    later, earlier = Pick(None, (0.4,), {}), Pick(None, (0.7,), {})
    assert TECHNIQUE.loss_after(later, earlier, curve) == 4


@functools.cache
def table():
    rows = texts(np.random.default_rng(2).integers(10, 150, 120))
    return {"ids": rows, "attention_mask": [np.ones_like(row) for row in rows]}


def test_a_job_merges_in_int8_and_a_rows_result_is_its_own():
    model = Encoder().model()
    options = {"budget": "macs", "keep": 0.75, "methods": ["merge-tokens"], "int8": True}
    result = zoo.even_if_failed(model, data=table(), **options)
    assert 0.65 < result.report["after"]["macs"] / result.report["before"]["macs"] <= 0.75
    chosen = [site for site in result.report["sites"] if site["technique"] == "merge-tokens"]
    assert len(chosen) == 3
    assert any(site["choice"] for site in chosen)
    for number, site in enumerate(chosen, start=1):
        assert not site["choice"] or site["choice"].endswith(f"tokens from block {number}")
    assert zoo.layers(result)["back2"]["precision"] == "int8"

    rows = texts([140, 90, 50, 12], seed=3)
    (together,) = zoo.run(result.model, padded(rows))
    alone = [zoo.run(result.model, padded([row]))[0][0] for row in rows]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert zoo.relative_error(together, zoo.run(model, padded(rows))[0]) < 0.2


def test_the_report_says_why_nothing_was_merged():
    assert reasons(working_model(zoo.mlp(), {"x": zoo.normal(2, 32)})) == "it has no attention"
    # Computing only the first token in the last block is enough for this budget.
    options = {"budget": "macs", "keep": 0.9, "methods": ["merge-tokens"], "rows": 16}
    result = zoo.even_if_failed(Encoder(ending="first").model(), data=table(), **options)
    assert "without it" in result.report["positions"][0]["reason"]


def test_naming_it_for_a_model_that_it_does_not_suit_is_refused():
    options = {"budget": "macs", "keep": 0.7, "methods": ["merge-tokens"]}
    with pytest.raises(UserError, match="'out' has values for each token"):
        zoo.even_if_failed(Encoder(ending="tokens").model(), data=table(), **options)
    with pytest.raises(UserError, match="it has no attention"):
        zoo.even_if_failed(zoo.mlp(), data=zoo.normal(100, 32), **options)
