"""A new technique is one class and one line that lists it. A new budget is one class."""

import functools

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.analysis.offers import Offer, SensitivityCurve
from ndspark.compress.graph import footprint
from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.graph.footprint import Change, FewerPositions, Overhead, Site, Skipped
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import BUDGETS, Budget
from ndspark.compress.report.sentences import describe_changes
from ndspark.compress.techniques import TECHNIQUES
from ndspark.compress.techniques.base import Technique
from ndspark.compress.techniques.positions import PositionTechnique
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo


class Sparsify(Technique):
    """Zero a share of each layer's weights, the smallest first."""

    name = "sparsify"

    def sites(self, working):
        return [Site(self.name, layer.name, (layer,)) for layer in working.free], []

    def offer(self, site, evidence):
        shares = [(n / 10,) for n in range(1, 10)]
        edit = functools.partial(sparse, evidence.network, site.layers[0])
        edits_to_run = {share: functools.partial(edit, *share) for share in shares[::2]}
        return Offer({share: share[0] ** 3 for share in shares}, edits_to_run)

    def smallest(self, site):
        return [(0.9,)]

    def footprint(self, site, candidate):
        return {site.name: Change(share=1 - candidate[0])}

    def describe(self, site, candidate):
        return {"choice": f"{candidate[0]:.0%} zeros"}

    def solver(self, pick, *, shape_only):
        return lambda network, layer, *_: sparse(network, layer, *pick.candidate)


def sparse(network, layer, share):
    weight = network.array(layer.weight)
    kept = np.abs(weight) > np.quantile(np.abs(weight), share)
    return functools.partial(set_constants, {layer.weight: weight * kept})


def nonzero(arrays):
    return sum(np.count_nonzero(array) for array in arrays if array.ndim > 1)


@pytest.fixture
def extended():
    class Nonzero(Budget):
        name, noun = "nonzero", "weights that are not zero"

        @property
        def whole(self):
            return self.count(self.baseline.original)

        def count(self, network):
            return nonzero(map(network.array, network.constants))

        def cost(self, draft):
            return self.count(draft.shaped)

        def layer(self, layer, change):
            return footprint.parameters(layer, change)

        def passage(self, passage):
            return 0

    TECHNIQUES.append(Sparsify)
    yield
    TECHNIQUES.remove(Sparsify)
    del BUDGETS[Nonzero.name]


def test_a_toy_technique_and_budget_reach_the_cache_the_plan_and_the_report(extended, tmp_path):
    model, x = zoo.mlp(), zoo.normal(600, 32)
    options = {"budget": "nonzero", "methods": ["sparsify"], "data": x, "cache": tmp_path}
    result = compress(model, keep=0.6, **options)
    found = nonzero(zoo.stored(result.model).values()) / nonzero(zoo.stored(model).values())
    assert 0.55 < found <= 0.6
    assert zoo.relative_error(*(zoo.run(one, {"x": x})[0] for one in (result.model, model))) < 0.2
    assert "% zeros" in result._repr_html_() and "weights that are not zero" in result._repr_html_()
    assert compress(model, keep=0.8, **options).report["measurements"]["measured"] == 0


def test_the_built_in_techniques_serve_a_new_budget(extended):
    model = zoo.mlp()
    options = {"budget": "nonzero", "methods": ["prune", "factorise"], "data": zoo.normal(600, 32)}
    result = compress(model, keep=0.3, **options)
    assert 0.28 < nonzero(zoo.stored(result.model).values()) / (32 * 48 + 48 * 40 + 400) <= 0.3


class SkipPixels(PositionTechnique):
    """Read only one pixel in every few, along both axes of a picture."""

    name = "skip-pixels"
    steps = ((2,), (3,), (4,))

    def sites(self, working):
        shapes = working.probes[0]
        maps = [name for name in working.network.activations if len(shapes[name]) == 4]
        if not maps:
            return [], [Skipped("x", "pixels", "the input is no picture")]
        return [Site(self.name, "x", (), detail=maps)], []

    def measure(self, sites, measuring):
        edits = [functools.partial(skip_pixels, *step) for step in self.steps]
        losses = dict(zip(self.steps, measuring.losses(edits, 64), strict=True))
        return [SensitivityCurve(losses, losses, {})]

    def smallest(self, site):
        return [self.steps[-1]]

    def positions(self, site, candidate, shapes):
        share = 1 / candidate[0] ** 2
        overhead = Overhead("x", values=share * np.prod(shapes["x"]))
        return FewerPositions(dict.fromkeys(site.detail, share), overhead)

    def describe(self, site, candidate):
        return {"choice": f"one pixel in {candidate[0] ** 2}"}

    def before_cuts(self, network, picks, fitting):
        return apply_edits(network, functools.partial(skip_pixels, *picks[0].candidate))


def skip_pixels(step, editor):
    editor.move_before("stem")
    bounds = [editor.add_integers(pair) for pair in ([0, 0], [2**30] * 2, [2, 3], [step] * 2)]
    editor.set_input("stem", 0, editor.add_node("Slice", ["x", *bounds]))


@pytest.fixture
def pictures():
    """Pictures of squares that are two pixels wide, so that every second pixel is enough."""
    TECHNIQUES.insert(0, SkipPixels)
    yield zoo.normal(300, 3, 1, 1) + 0.1 * zoo.normal(300, 3, 12, 12).repeat(2, 2).repeat(2, 3)
    TECHNIQUES.remove(SkipPixels)


def test_a_toy_technique_with_fewer_positions_is_measured_priced_and_cached(pictures, tmp_path):
    model = zoo.resnet()
    options = {"budget": "macs", "methods": ["skip-pixels"], "data": pictures, "cache": tmp_path}
    result = zoo.even_if_failed(model, keep=0.3, **options)
    (site,) = result.report["sites"]
    assert site["choice"] == "one pixel in 4" and site["share"] < 0.5
    found, expected = (
        zoo.run(result.model, {"x": pictures})[0],
        zoo.run(model, {"x": pictures[..., ::2, ::2]})[0],
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)  # Nothing was refitted.
    assert describe_changes(result.report) == ["Used skip-pixels: one pixel in 4."]
    stem = zoo.layers(result)["stem"]
    assert stem["outcome"] == "skip-pixels (one pixel in 4)"
    assert (stem["macs"], stem["macs_after"]) == (24**2 * 27 * 16, 12**2 * 27 * 16)
    assert zoo.even_if_failed(model, keep=0.2, **options).report["measurements"] == {
        "measured": 0,
        "cached": 3,
    }


def test_cuts_and_int8_are_fitted_at_the_smaller_size(pictures):
    model = zoo.resnet()
    methods = ["skip-pixels", "prune", "factorise"]
    result = zoo.even_if_failed(
        model, keep=0.04, budget="macs", methods=methods, int8=True, data=pictures
    )
    report = result.report
    assert 0.037 < report["after"]["macs"] / report["before"]["macs"] <= 0.04
    assert report["after"]["parameters"] < report["before"]["parameters"]
    assert any(site["choice"] for site in report["sites"] if site["name"] == "x")


def test_fewer_positions_are_a_default_only_where_they_lower_the_budget(pictures):
    def methods(budget, **options):
        asked = CompressionOptions(budget=budget, data=pictures, **options)
        return asked.for_techniques(has_keep=True).methods

    assert "skip-pixels" in methods("macs") and "skip-pixels" in methods("latency")
    assert methods("params") == methods("bytes") == ["prune", "factorise"]
    assert methods("macs", only=["stem"]) == ["factorise"]
    with pytest.raises(UserError, match=r"skip-pixels .* cannot lower the budget bytes"):
        methods("bytes", methods=["skip-pixels"])


def test_a_model_with_no_site_is_refused_only_if_no_other_method_is_left(pictures):
    options = {"keep": 0.9, "budget": "macs", "data": zoo.normal(200, 32)}
    with pytest.raises(UserError, match=r"skip-pixels cannot be applied .* input is no picture"):
        compress(zoo.mlp(), methods=["skip-pixels"], **options)
    for methods in (None, ["prune", "skip-pixels"]):
        result = compress(zoo.mlp(), methods=methods, **options)
        assert "the input is no picture" in [one["reason"] for one in result.report["left"]]
        assert "Did not use skip-pixels: the input is no picture." in result._repr_html_()
