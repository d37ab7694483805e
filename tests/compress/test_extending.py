"""A new technique is one class and one line that lists it. A new budget is one class."""

import functools

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.analysis.offers import Offer
from ndspark.compress.graph import footprint
from ndspark.compress.graph.editor import set_constants
from ndspark.compress.graph.footprint import Change, Site
from ndspark.compress.plan.budgets import BUDGETS, Budget
from ndspark.compress.techniques import TECHNIQUES
from ndspark.compress.techniques.base import Technique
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
