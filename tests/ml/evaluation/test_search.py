"""evaluate and compare on a search, against pytrec_eval on scores that NumPy computes."""

import html
import json
import re

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pytrec_eval
from PIL import Image as PIL
from pyspark.sql import functions as F
from pyspark.sql.types import StructType
from scipy import stats

from ndspark.ml.evaluation.options import EvaluationOptions
from ndspark.ml.evaluation.plan import EvaluationPlan
from ndspark.ml.evaluation.search import sampling
from ndspark.ml.evaluation.search_options import SearchOptions
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.inference import Metric, compare, evaluate
from ndspark.ml.metrics.search import in_memory
from ndspark.ml.tasks import Embedding
from ndspark.spark_ext import UserError
from ndspark.spark_ext.versions import to_arrow_schema
from tests.ml.feeding import models

MARKUP = "<script>x</script>"
RNG = np.random.default_rng(0)
DOCUMENTS = RNG.normal(size=(120, 6)).astype("f4")
DOCUMENTS[100:] = DOCUMENTS[:20]  # Each pair ties, and as text "9" follows "109", unlike "0".
QUERIES = (DOCUMENTS[:60] + RNG.normal(0, 0.6, (60, 6))).astype("f4")
GRADES = [
    {str(row): 3, str(int(RNG.integers(60, 120))): 1, "absent": 1, str(row + 1): 0}
    for row in range(60)
]
SITES = np.array(["a", MARKUP])[np.arange(60) % 2]
SAME, NOISY = np.eye(6), np.eye(6) + RNG.normal(0, 0.3, (6, 6))
ROTATED = np.linalg.qr(RNG.normal(size=(6, 6)))[0]
TREC_NAMES = {"ndcg@10": "ndcg_cut_10", "ndcg@1": "ndcg_cut_1", "recall@20": "recall_20"}


def linear(weights, output="embedding"):
    signature = f"(float[N,6] x) => (float[N,{weights.shape[1]}] {output})"
    return models.parsed(f"{signature} {{ {output} = MatMul(x, w) }}", w=weights.astype("f4"))


def cosines(queries, documents):
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(documents, axis=1))
    return np.einsum("qf,df->qd", queries, documents) / lengths


def trec(scores, grades, measure):
    """Return pytrec_eval's value for each query, from a score for each of its documents."""
    run = {str(q): {str(d): float(s) for d, s in enumerate(row)} for q, row in enumerate(scores)}
    labels = {str(query): of_query for query, of_query in enumerate(grades)}
    found = pytrec_eval.RelevanceEvaluator(labels, {measure}).evaluate(run)
    return np.array([found[query][measure] for query in labels])


def searched(of_queries, of_documents, measure="ndcg_cut_10"):
    return trec(cosines(QUERIES @ of_queries, DOCUMENTS @ of_documents), GRADES, measure)


def frame(spark, rows, schema):
    """Arrow's rows stay in the JVM, where a list's would start a Python worker for each scan."""
    types = StructType.fromDDL(schema)
    records = [dict(zip(types.names, row, strict=True)) for row in rows]
    return spark.createDataFrame(pa.Table.from_pylist(records, to_arrow_schema(types))).coalesce(1)


@pytest.fixture(scope="module")
def queries(spark):
    rows = list(zip(QUERIES.tolist(), GRADES, SITES.tolist(), strict=True))
    rows += [(None, {"1": 1}, "a"), ([1.0] * 6, None, "a"), ([1.0] * 6, {}, "a")]
    return frame(spark, rows, "x array<float>, grades map<string,int>, site string")


@pytest.fixture(scope="module")
def corpus(spark):
    rows = [*enumerate(DOCUMENTS.tolist()), (999, None)]
    return {"corpus": frame(spark, rows, "doc int, v array<float>"), "corpus_key": "doc"}


def test_compare_gives_pytrec_evals_values_with_paired_intervals(queries, corpus):
    options = {"label": "grades", "metrics": [*TREC_NAMES, "cosine"], "by": "site", "max_drop": 1}
    result = compare(queries, linear(SAME), linear(NOISY), **options, **corpus)
    report = result.report
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    counts = ("rows", "queries", "skipped", "documents", "documents_skipped")
    assert [report[name] for name in counts] == [60, 60, 3, 120, 1]
    for name, measure in TREC_NAMES.items():
        before, after = searched(SAME, SAME, measure), searched(NOISY, NOISY, measure)
        found = report["metrics"][name]
        assert (found["baseline"], found["candidate"]) == pytest.approx(
            (before.mean(), after.mean()), abs=1e-9
        )
        for entry in report["slices"]:
            expected = 100 * (before - after)[entry["value"] == SITES].mean()
            assert entry["metrics"][name]["drop"] == pytest.approx(expected, abs=1e-7)

    before, after, mixed = searched(SAME, SAME), searched(NOISY, NOISY), searched(NOISY, SAME)
    stored = report["stored_vectors"]["metrics"]["ndcg@10"]
    assert stored["value"] == pytest.approx(mixed.mean(), abs=1e-9)
    assert stored["gain"] == pytest.approx(100 * (after - mixed).mean())
    for found, lost in [(report["metrics"]["ndcg@10"], before - after), (stored, before - mixed)]:
        student = stats.ttest_1samp(100 * lost, 0).confidence_interval()
        # The interval is Student's, but for the side towards which the losses are skewed.
        widening = student.low - found["low"], found["high"] - student.high
        assert min(widening) == pytest.approx(0, abs=1e-6)
    assert result.passed is False

    page = result._repr_html_()
    assert MARKUP not in page and html.escape(MARKUP) in page
    most = np.argmax(abs(before - after))
    first_card = page.split('<div class="card">')[1]
    assert f"ndcg@10 {before[most]:.4f}" in first_card and f"{QUERIES[most, 0]:.4g}" in first_card
    old, new = (cosines(QUERIES @ one, DOCUMENTS @ one)[most] for one in (SAME, NOISY))
    lost = re.findall(r"<small>(\d+) · rank", first_card.split("Lost")[1].split("</ul>")[0])
    assert lost
    for key in map(int, lost):
        assert (old > old[key]).sum() < 10 <= (new >= new[key]).sum() - 1

    # `ingest` stores JSON objects as one struct, which has a field for the keys of every query.
    fields = ", ".join(f"`{key}` long" for key in {key for grades in GRADES for key in grades})
    as_structs = queries.withColumn("grades", F.from_json(F.to_json("grades"), fields))
    corpus = corpus | {"corpus": corpus["corpus"].orderBy(F.rand(1)).repartition(2)}
    options = {"label": "grades", "metrics": ["ndcg@1", "ndcg@500"]}
    again = evaluate(as_structs.repartition(2), linear(SAME), **options, **corpus)
    assert again["ndcg@1"] == report["metrics"]["ndcg@1"]["baseline"]
    assert again["ndcg@500"] == pytest.approx(searched(SAME, SAME, "ndcg_cut_500").mean(), abs=1e-9)
    assert [again[name] for name in counts] == [60, 60, 3, 120, 1]


def text_embedder(noise=0.0):
    model = models.text("embed")
    (table,) = (one for one in model.graph.initializer if one.dims == list(models.TABLE.shape))
    weights = models.TABLE + np.random.default_rng(1).normal(0, noise, models.TABLE.shape)
    table.CopyFrom(onnx.numpy_helper.from_array(weights.astype("f4"), table.name))
    return model


def embed(model, texts):
    return np.asarray(models.run_plan(model, {"text": list(texts)})[0]["embedding"])


def test_with_no_labels_the_distinct_rows_are_searched_by_their_openings(spark):
    texts = [text.replace(" ", " " * 20) for text in models.sentences(80)]
    df = frame(spark, [(text,) for text in texts * 3], "text string")
    pair = text_embedder(), text_embedder(0.3)
    result = compare(df, *pair, max_drop=1)
    openings = list(map(Embedding().search_query, texts))
    assert 0 < sum(a != b for a, b in zip(texts, openings, strict=True)) < len(texts)
    vectors = [in_memory.Embedded(embed(one, openings), embed(one, texts)) for one in pair]
    expected = in_memory.agreement(Embedding(), *vectors, own_rows=True)
    metrics = result.report["metrics"]
    assert list(metrics) == ["agreement", "cosine"]
    assert metrics["agreement"]["candidate"] == pytest.approx(np.nanmean(expected), abs=1e-5)
    assert metrics["agreement"]["queries"] == np.isfinite(expected).sum()
    assert (result.report["rows"], result.report["verdict"]) == (240, "worse")


def test_a_large_table_is_searched_by_a_weighted_sample_that_keeps_small_slices(spark, monkeypatch):
    for name, bound in {
        "MAX_QUERIES": 150,
        "MIN_SLICE_QUERIES": 60,
        "MAX_SEARCHED_ROWS": 300,
    }.items():
        monkeypatch.setattr(sampling, name, bound)
    rows = [
        (row, "rare" if n < 40 else "usual")
        for n, row in enumerate(RNG.normal(size=(2000, 6)).tolist())
    ]
    df = frame(spark, rows, "x array<float>, site string")
    candidate = linear(NOISY @ ROTATED)
    report = compare(
        df.repartition(2), linear(SAME), candidate, by="site", metrics="agreement"
    ).report
    assert report["stored_vectors"]["verdict"] == "embed again"
    assert "do not share a space" in report["stored_vectors"]["advice"]
    # The hash of a row's input decides whether it is a query, wherever the row lies.
    chosen = df.where(f"site = 'usual' AND pmod(xxhash64(x), {2**53}) < {2**53 * 150 // 2000}")
    by_site = {entry["value"]: entry["metrics"]["agreement"] for entry in report["slices"]}
    assert by_site["rare"]["queries"] == 40 and by_site["usual"]["queries"] == chosen.count()
    assert report["search"]["sampled"] and 250 < report["search"]["searched"] < 400
    weights = [40, by_site["usual"]["queries"] * 2000 / 150]
    means = [by_site[site]["candidate"] for site in ("rare", "usual")]
    assert report["metrics"]["agreement"]["candidate"] == pytest.approx(
        np.average(means, weights=weights)
    )


def test_one_row_is_too_few_but_shows_that_the_widths_differ(queries):
    result = compare(queries.limit(1), linear(SAME), linear(SAME[:, :4]), max_drop=1)
    assert (result.passed, result.report["verdict"]) == (False, "too few rows")
    assert "Embed the corpus again. The baseline's vectors have 6 values" in repr(result)


@pytest.fixture(scope="module")
def candidates(spark):
    """Fifteen queries have eight rows each."""
    grades = np.random.default_rng(1).integers(0, 3, 120).tolist()
    rows = [(n // 8, DOCUMENTS[n].tolist(), grades[n], n % 2) for n in range(120)]
    rows += [(None, [1.0] * 6, 1, 0), (0, [1.0] * 6, None, 0)]
    return frame(spark, rows, "q int, x array<float>, grade int, odd int"), grades


def test_a_two_class_reranker_orders_the_rows_of_each_query(candidates):
    df, grades = candidates
    weights = SAME[:, :2], NOISY[:, :2]
    pair = [linear(one, "logits") for one in weights]
    options = {"label": "grade", "metrics": ["ndcg@3", "mrr@8", "agreement"], "query_key": "q"}
    result = compare(df.repartition(2), *pair, **options)
    labels = [
        {str(n): grade for n, grade in enumerate(row)}
        for row in np.reshape(grades, (15, 8)).tolist()
    ]
    scores = [(DOCUMENTS @ one @ [-1, 1]).reshape(15, 8) for one in weights]
    for role, of_model in zip(("baseline", "candidate"), scores, strict=True):
        for name, measure in {"ndcg@3": "ndcg_cut_3", "mrr@8": "recip_rank"}.items():
            expected = trec(of_model, labels, measure).mean()
            assert result.report["metrics"][name][role] == pytest.approx(expected, abs=1e-9)
    agreement = np.mean(list(map(Embedding().order_agreement, *scores)))
    assert result.report["metrics"]["agreement"]["candidate"] == pytest.approx(agreement, abs=1e-6)
    assert [result.report[name] for name in ("rows", "queries", "skipped")] == [120, 15, 2]
    assert "Moved" in result._repr_html_()


def test_keys_are_checked_before_any_model_runs(queries, corpus, candidates):
    fails = models.parsed(
        "(float[N,6] x) => (float[N,6] embedding) { embedding = Gather(x, far) }",
        far=np.array([999]),
    )
    documents = corpus["corpus"]
    for changed, message in [
        (documents.withColumn("doc", F.col("doc") + 1000), "no label names a document"),
        (documents.union(documents.where("doc = 7")), "has the key '7' in 2 of its rows"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(queries, fails, label="grades", corpus=changed, corpus_key="doc")


def test_a_reranker_needs_whole_queries_whose_rows_differ(candidates):
    df, _ = candidates
    for changed, by, message in [
        (df, "odd", "'odd' has 2 values in the rows where q is '0'"),
        (df.withColumn("q", F.col("x")[0]).where("x[0] != 1").limit(50), None, "is in one row"),
        (df.withColumn("x", F.array_repeat(F.col("q") * 1.0, 6)), None, "are equal in 'x'"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(changed, linear(SAME[:, :1]), label="grade", query_key="q", by=by)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "ndcg@10"}, "judges a search"),
        ({"corpus": True, "corpus_key": "doc", "query_key": "site"}, "were both given"),
        ({"corpus_prefix": "passage: "}, "describes a corpus, but none"),
        ({"corpus": True}, "--corpus-key"),
        ({"corpus": True, "corpus_key": "v"}, "cannot name documents"),
        ({"corpus": True, "corpus_key": "doc", "corpus_input": "w"}, "column of the corpus"),
        ({"corpus": True, "corpus_key": "doc", "metrics": ["mrr@5", "auc"]}, "cannot be mixed"),
        ({"corpus": True, "label": None}, "ndcg@10 needs labels"),
        ({"corpus": True, "corpus_key": "doc", "metrics": Metric("mrr@5", k=1)}, "no setting"),
        ({"query_key": "site"}, "label is the row's grade"),
        ({"query_key": "site", "metrics": "accuracy"}, "query_key has no effect"),
        ({"corpus": "documents"}, "expected a Spark DataFrame"),
    ],
)
def test_mistakes_are_named(queries, corpus, options, message):
    if options.get("corpus") is True:
        options = options | {"corpus": corpus["corpus"]}
    with pytest.raises(UserError, match=message):
        evaluate(queries, linear(SAME), **{"label": "grades"} | options)


def test_a_mistake_with_an_embedder_names_the_option_that_mends_it(spark):
    df = frame(spark, [], "text string, relevant array<int>, vector array<float>")
    per_token = models.parsed("(float[N,5,6] x) => (float[N,5,6] y) { y = Identity(x) }")
    for model, column, search, message in [
        (text_embedder(), "text", {}, "give those with --corpus"),
        (text_embedder(), "text", {"corpus_input": "vector"}, "with --corpus-input"),
        (per_token, "vector", {"corpus_input": "vector"}, "Name a pooled output"),
    ]:
        corpus = {"corpus": df, "corpus_key": "text"} if search else {}
        with pytest.raises(UserError, match=message):
            evaluate(df, model, inputs=column, label="relevant", **corpus, **search)


@pytest.mark.parametrize(
    ("given", "expected"), [((None, None), ["q: ", "d: "]), (("a ", ""), ["a ", ""])]
)
def test_queries_and_documents_have_their_own_prefixes(spark, given, expected):
    df = frame(spark, [], "question string, title string, text string")
    model = text_embedder()
    card = Card.of(model)
    Card("embed", text=card.text, prompts={"query": "q: ", "passage": "d: "}).write(model)
    options = EvaluationOptions(
        scoring=ScoringOptions(inputs="question", prefix=given[0]),
        search=SearchOptions(corpus=df, corpus_prefix=given[1]),
    )
    plan = EvaluationPlan([model, model], df.schema, options)
    feeders = plan.feeders[1], plan.search.corpus_feeders[1]
    assert [feeder.routing.text.prompt for feeder in feeders] == expected
    assert feeders[1].columns == {"text": "text"}


@pytest.mark.parametrize(
    ("inputs", "similarity", "names", "measures"),
    [
        ("a", "euclidean", ["agreement", "cosine"], ["l2", "l2"]),
        ("a", "manhattan", ["cosine"], None),
        ({"text": "a", "text_pair": "b"}, None, ["agreement", "cosine"], None),
    ],
)
def test_an_embedder_is_searched_by_default_where_it_can_be(inputs, similarity, names, measures):
    model = text_embedder()
    Card("embed", text=Card.of(model).text, similarity=similarity).write(model)
    schema = StructType().add("a", "string").add("b", "string")
    options = EvaluationOptions(scoring=ScoringOptions(inputs=inputs))
    plan = EvaluationPlan([model, model], schema, options)
    assert (plan.metric_names, plan.search and plan.search.measures) == (names, measures)


def test_the_commands_search_a_table_of_photos(spark, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colours = RNG.integers(0, 256, (30, 3))
    (tmp_path / "photos").mkdir()
    for number, colour in enumerate(colours.tolist()):
        PIL.new("RGB", (9, 9), tuple(colour)).save(f"photos/{number}.png")
    photos = [(tmp_path / f"photos/{number}.png").read_bytes() for number in range(30)]
    relevant = [[number, (number + 1) % 30] for number in range(30)]
    pq.write_table(pa.table({"n": range(30), "image": photos, "like": relevant}), "queries.parquet")
    pq.write_table(pa.table({"n": range(31), "photo": [*photos, b"bad"]}), "corpus.parquet")
    for file, weights in {"a.onnx": np.eye(3), "b.onnx": np.diag([1, 1, 0])}.items():
        model = models.parsed(
            """(float[N,3,4,4] pixel_values) => (float[N,3] embedding) {
            mean = ReduceMean<axes = [2,3], keepdims = 0>(pixel_values)
            embedding = MatMul(mean, w) }""",
            w=weights.astype("f4"),
        )
        Card("embed", image=ImagePrep("exact", (4, 4))).write(model)
        onnx.save(model, file)
    job = ["--data", "queries.parquet", "--where", "n < 20", "--errors", "null"]
    job += ["--corpus", "corpus.parquet", "--corpus-key", "n"]

    facts = cli("evaluate", "a.onnx", *job, "--label", "like", "--json").json
    grades = [dict.fromkeys(map(str, keys), 1) for keys in relevant[:20]]
    expected = trec(cosines(colours[:20], colours), grades, "ndcg_cut_10").mean()
    assert facts["ndcg@10"] == pytest.approx(expected, abs=1e-9)
    assert [facts[name] for name in ("queries", "documents", "documents_errors")] == [20, 30, 1]
    gate = cli("compare", "a.onnx", "b.onnx", *job, "--max-drop", 0, "--report", "page.html")
    assert gate.code == 3
    vectors = [
        in_memory.Embedded(colours[:20] * kept, colours * kept) for kept in (1.0, [1.0, 1.0, 0.0])
    ]
    agreement = in_memory.agreement(Embedding(), *vectors, own_rows=False).mean()
    assert f"agreement is {100 * (1 - agreement):.2f} points worse" in gate.out
    assert "against the baseline's vectors" in gate.out and "30 documents, 1 could not" in gate.out
    assert re.search(
        r"<li><small>\d+ · rank[^<]*</small><img", (tmp_path / "page.html").read_text()
    )
