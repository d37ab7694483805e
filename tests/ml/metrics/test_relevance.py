"""nDCG, reciprocal rank and recall against pytrec_eval, and the forms of their labels."""

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import pytrec_eval
from pyspark.sql import Row
from scipy import stats

from ndspark.ml.metrics.search import in_memory
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.judgements import read_grades, read_judgements
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks.search_agreement import SearchResults
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics.measuring import bound

KINDS = ("ndcg", "mrr", "recall")


def trec_value(name, grades, scores):
    """Return pytrec_eval's value for one query. It has no cut for the reciprocal rank."""
    kind, k = name.split("@")
    measure = {"ndcg": f"ndcg_cut.{k}", "mrr": "recip_rank", "recall": f"recall.{k}"}[kind]
    evaluator = pytrec_eval.RelevanceEvaluator({"q": grades}, {measure})
    (value,) = evaluator.evaluate({"q": scores})["q"].values()
    return 0.0 if kind == "mrr" and value < 1 / int(k) else value


@pytest.mark.parametrize("seed", range(8))
def test_a_search_gives_the_values_of_pytrec_eval(seed):
    """Small whole numbers make many ties. Some judged keys are not in the corpus."""
    random = np.random.default_rng(seed)
    keys = random.choice(150, random.integers(1, 80), replace=False).tolist()
    vectors = Embedded(*(random.integers(-2, 3, (n, 3)).astype(float) for n in (12, len(keys))))
    labels = []
    for _ in vectors.queries:
        judged = random.choice(150, random.integers(40), replace=False).tolist()
        grades = {str(key): int(random.integers(-1, 4)) for key in judged}
        labels.append(grades | {str(keys[0]): int(random.integers(2))})
    runs = [
        dict(zip(map(str, keys), row, strict=True))
        for row in (vectors.queries @ vectors.documents.T).tolist()
    ]
    for name in (f"{kind}@{k}" for kind in KINDS for k in (1, 3, 10, 100)):
        found = in_memory.relevance(
            RelevanceMetric(name), vectors, keys, list(map(read_judgements, labels)), "dot"
        )
        expected = [trec_value(name, *pair) for pair in zip(labels, runs, strict=True)]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["ndcg@4", "mrr@2", "recall@3"])
def test_a_rerankers_rows_give_the_values_of_pytrec_eval(name):
    random = np.random.default_rng(1)
    queries = random.integers(30, size=200).tolist()
    scores, grades = random.permutation(200) / 8, random.choice([0, 0, 0, 1, 3], 200)
    found = in_memory.for_each_query(RelevanceMetric(name).of_scores, queries, scores, grades)
    expected = []
    for query in dict.fromkeys(queries):
        rows = [row for row in range(200) if queries[row] == query]
        of_rows = ({str(row): column[row].item() for row in rows} for column in (grades, scores))
        expected.append(trec_value(name, *of_rows))
    assert 0 in expected
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("grades", [[1, 0, 0, 0], [0, 0, 1, 0]])
def test_a_constant_reranker_gains_nothing_from_the_order_of_the_rows(grades):
    assert RelevanceMetric("mrr@10").of_scores(np.zeros(4), np.array(grades)) == 1 / 4


def test_fractional_grades_count_in_proportion():
    results = SearchResults("abc", [3, 2, 1])
    found = RelevanceMetric("ndcg@3").of_results(results, {"a": 0.25, "c": 1.5, "d": 0.5})
    expected = trec_value("ndcg@3", {"a": 1, "c": 6, "d": 2}, {"a": 3, "b": 2, "c": 1})
    assert found == pytest.approx(expected, abs=1e-12)


def test_a_query_with_no_label_is_left_out_and_one_with_no_relevant_document_scores_0():
    metric, results = RelevanceMetric("recall@1"), SearchResults([7], [1.0])
    labels = (None, [], {"7": None}, {"7": 0}, [7])
    values = np.array([metric.of_results(results, read_judgements(label)) for label in labels])
    np.testing.assert_array_equal(values, [math.nan, math.nan, math.nan, 0, 1])
    assert metric.mean(values) == 0.5


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ([12, 3, 12, None], {"12": 1, "3": 1}),
        (np.array([12.0, math.nan]), {"12": 1}),
        (["012", b"x"], {"012": 1, "x": 1}),
        (12, {"12": 1}),
        ("ab", {"ab": 1}),
        (np.array(12), {"12": 1}),
        ({12: 1, "12": 2, Decimal("3.0"): Decimal("0.5")}, {"12": 2, "3": 0.5}),
        (Row(a=2, b=None, c=False), {"a": 2, "c": 0}),
        (pa.scalar({5: 2, 6: -1}, pa.map_(pa.int8(), pa.int8())).as_py(), {"5": 2, "6": -1}),
    ],
)
def test_the_forms_of_a_label(label, expected):
    assert read_judgements(label) == expected


@pytest.mark.parametrize(
    ("read", "label", "message"),
    [
        (read_judgements, [[1, 2]], r"holds \[1, 2\], expected a list of"),
        (read_judgements, [{"key": 1}], "expected a list of"),
        (read_judgements, True, "holds True"),
        (read_judgements, {"a": "high"}, "a grade is 'high'"),
        (read_grades, [1, math.inf], "a grade is inf"),
        (read_grades, [1, math.nan], "a grade is nan"),
        (read_grades, [[1, 2]], r"a grade is \[1, 2\]"),
    ],
)
def test_other_labels_are_refused(read, label, message):
    with pytest.raises(UserError, match=message):
        read(label)


def test_labels_that_name_no_document_are_refused():
    vectors = Embedded(np.eye(2), np.eye(2))
    with pytest.raises(UserError, match="has the key 'd1' and a document 1"):
        in_memory.relevance(RelevanceMetric("ndcg@10"), vectors, [1, 2], [{"d1": 1}, {}])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ndcg", "expected ndcg@10"),
        ("nDCG@5", "expected ndcg@5"),
        ("ndcg_cut_20", "expected ndcg@20"),
        ("mrr@0", "expected mrr@10"),
        ("recall@-3", "expected recall@10"),
        ("recall_at_100", "expected recall@100"),
        ("ncdg@10", "ndcg@10"),
    ],
)
def test_a_misspelt_name_is_told_its_spelling(name, advice):
    with pytest.raises(UserError, match=advice):
        bound(name, {"y": np.zeros((2, 1), np.float32)})


def test_the_paired_interval_is_students_for_symmetric_differences():
    random = np.random.default_rng(2)
    before, change = random.uniform(0.3, 0.7, 200), random.normal(0, 0.05, 100)
    after = before - 0.02 + np.concatenate([change, -change])
    drop = RelevanceMetric("ndcg@10").drop(*(np.append(v, math.nan) for v in (before, after)))
    expected = stats.ttest_rel(100 * before, 100 * after).confidence_interval()
    assert (drop.drop, drop.low, drop.high) == pytest.approx((2, *expected), rel=1e-7)
