"""Agreement with no labels: of two searches, of two orders, and of two models' values."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score, r2_score

from ndspark.ml.graph.running import axes
from ndspark.ml.metrics import catalog
from ndspark.ml.metrics.binding import bind_metric
from ndspark.ml.metrics.local_evaluator import ChunkObservation, drop_between
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.search import in_memory
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.ml.tasks import Embedding, SigmoidRegression
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics.measuring import identity_model, parsed

AGREEMENT = SearchAgreement(own_rows=True)


def vectors(rows, noise, seed=0):
    """Return a baseline's vectors, and a candidate's with this much noise."""
    baseline, error = np.random.default_rng(seed).normal(size=(2, rows, 24))
    return baseline, baseline + noise * error


def among_rows(baseline, candidate):
    sides = Embedded(baseline, baseline), Embedded(candidate, candidate)
    return in_memory.agreement(Embedding(), *sides, own_rows=True)


def expected_agreement(baseline_scores, candidate_scores, rank):
    floors = np.sort(baseline_scores, axis=1)[:, [-rank]]
    return ndcg_score(np.maximum(baseline_scores - floors, 0) ** 0.5, candidate_scores, k=10)


@pytest.mark.parametrize(("rows", "rank"), [(6, 3), (90, 30), (251, 50), (600, 100)])
def test_it_is_an_ndcg_whose_gains_are_the_baselines_scores(rows, rank):
    models = vectors(rows, 0.4)
    units = (model / np.linalg.norm(model, axis=1, keepdims=True) for model in models)
    cosines = [(unit @ unit.T)[~np.eye(rows, dtype=bool)].reshape(rows, -1) for unit in units]
    found = AGREEMENT.mean(among_rows(*models))
    assert found == pytest.approx(expected_agreement(*cosines, rank), abs=1e-9)


def test_a_model_in_another_space_that_finds_the_same_has_exactly_100():
    baseline, _ = vectors(150, 0)
    rotation, _ = np.linalg.qr(np.random.default_rng(1).normal(size=(40, 24)))
    values = among_rows(baseline, 5 * baseline @ rotation.T)
    assert (values == 1).all()
    assert AGREEMENT.drop_of(values).high < 1 < AGREEMENT.drop_of(values[:50]).high


def test_cosines_that_are_all_near_1_hide_nothing():
    models = [one / np.linalg.norm(one, axis=1, keepdims=True) for one in vectors(200, 0.4)]
    crowded = (np.column_stack([model, np.full(200, 5)]) for model in models)
    np.testing.assert_allclose(among_rows(*crowded), among_rows(*models), atol=1e-9)


def test_copies_of_rows_do_not_flatter_a_candidate():
    """The copies differ in their last digits, as they do in different batches."""
    baseline, candidate = vectors(80, 0.6)
    baseline[3] = candidate[3] = 0
    rounding = 1 + 1e-8 * np.random.default_rng(1).normal(size=(960, 24))
    found = among_rows(np.tile(baseline, (12, 1)) * rounding, np.tile(candidate, (12, 1)))
    np.testing.assert_allclose(found[:80], among_rows(baseline, candidate), atol=1e-6)
    assert np.flatnonzero(np.isnan(found)).tolist() == [3, *range(80, 960)]


@pytest.mark.parametrize("constant", [0, 1])
def test_a_collapsed_candidate_loses_nearly_everything(constant):
    baseline, _ = vectors(300, 0)
    assert AGREEMENT.drop_of(among_rows(baseline, np.full((300, 4), float(constant)))).low > 85


def test_the_drop_changes_little_with_the_number_of_rows():
    baseline, candidate = vectors(2000, 0.2)
    few, many = (among_rows(baseline[:rows], candidate[:rows]) for rows in (200, 2000))
    assert 1 / 1.5 < AGREEMENT.drop_of(few).drop / AGREEMENT.drop_of(many).drop < 1.5


def test_the_interval_covers_the_drop_of_other_samples():
    drops = [AGREEMENT.drop_of(among_rows(*vectors(60, 0.3, seed))) for seed in range(100)]
    mean = np.mean([drop.drop for drop in drops])
    assert sum(drop.low <= mean <= drop.high for drop in drops) >= 95
    values = among_rows(*vectors(60, 0.3))
    independent = 100 * values.std(ddof=1) / np.sqrt(60)
    assert SearchAgreement().drop_of(values).error == pytest.approx(independent)
    assert drops[0].error == pytest.approx(np.sqrt(2) * independent)


def test_damage_to_short_texts_alone_is_seen():
    documents, openings = vectors(200, 0.5)
    _, damage = vectors(200, 0, seed=1)
    sides = Embedded(openings, documents), Embedded(openings + damage, documents)
    assert AGREEMENT.drop_of(in_memory.agreement(Embedding(), *sides, own_rows=True)).low > 20


def test_rows_that_share_an_opening_are_their_own_queries():
    models = vectors(50, 0.4)
    sides = (Embedded(np.ones_like(model), model) for model in models)
    found = in_memory.agreement(Embedding(), *sides, own_rows=True)
    np.testing.assert_array_equal(found, among_rows(*models))


@pytest.mark.parametrize(
    ("text", "query"),
    [
        (" a short text ", " a short text "),
        ("lengthy " * 30, " ".join(["lengthy"] * 12)),
        ("1 " + "語" * 200, "1 " + "語" * 98),
        (" " * 200 + "at last", "at last"),
    ],
)
def test_a_long_texts_query_is_its_first_words(text, query):
    assert Embedding().search_query(text) == query


def test_a_rerankers_order():
    task = SigmoidRegression()
    baseline, candidate = vectors(30, 0.5)  # Each query has 24 rows, of which 12 have a gain.
    found = np.mean(list(map(task.order_agreement, baseline, candidate)))
    assert found == pytest.approx(expected_agreement(baseline, candidate, 13), abs=1e-12)
    scores = np.array([4.0, 4.0, 1.0, 0.0])
    assert task.order_agreement(scores, np.exp(scores) - 9) == 1
    assert task.order_agreement(scores, np.zeros(4)) == task.order_agreement(scores, -scores) < 0.7
    assert np.isnan(task.order_agreement(np.ones(3), np.arange(3)))


def test_a_reranker_may_give_two_logits_but_no_more():
    task = SigmoidRegression()
    assert task.ranking_scores(np.array([[5, 4], [0, 1]])).tolist() == [-1, 1]
    with pytest.raises(UserError, match="has 3 values"):
        task.ranking_scores(np.zeros((2, 3)))


def agreement_of(model):
    """Return the default metrics of a model with no card, and its bound agreement."""
    info = ModelInfo(model, axes.analyse(model))
    names = catalog.similarity_metrics(info, None, {})
    return names, lambda: bind_metric(Metric("agreement"), info, baseline=info)


def test_a_regressor_agrees_by_the_variance_that_it_reproduces():
    """Its values are all positive, and far from 0, so their signs and cosines would say nothing."""
    names, bind = agreement_of(identity_model({"price": (np.float64, [1])}))
    before, after = (1000 + values[:, :1] for values in vectors(300, 0.3))
    baseline = Predictions(300, {"price": before})
    sides = baseline, Predictions(300, {"price": after}, baseline=baseline)
    metric = bind()
    drop = drop_between(metric, *([ChunkObservation(300, metric.observe(side))] for side in sides))
    assert names[0] == "agreement"
    assert drop.drop == pytest.approx(100 * (1 - r2_score(before, after)), abs=1e-9)
    assert 5 < drop.low < 9 < drop.high < 13


@pytest.mark.parametrize(
    ("body", "is_embedder"),
    [
        ("y = LpNormalization(x)", True),
        ("n = ReduceL2<axes = [1]>(x) c = Max(n, tiny) y = Div(x, c)", True),
        ("y = LpNormalization<p = 1>(x)", False),
        ("y = Div(x, tiny)", False),
    ],
)
def test_a_model_with_no_card_is_an_embedder_if_it_normalises_its_output(body, is_embedder):
    _, bind = agreement_of(
        parsed(f"(float[N,8] x) => (float[N,8] y) <float tiny = {{1e-9}}> {{ {body} }}")
    )
    assert isinstance(bind(), SearchAgreement) == is_embedder


def test_a_vector_for_each_token_is_not_searched():
    names, bind = agreement_of(identity_model({"token_embeddings": (np.float32, ["T", 8])}))
    assert names == ["cosine"]
    with pytest.raises(UserError, match="needs one vector for each row"):
        bind()
