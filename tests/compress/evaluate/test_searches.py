"""Embedders and rerankers. pytrec_eval judges the same queries, from searches by brute force."""

import json
import re

import numpy as np
import pytest
import pytrec_eval
from tokenizers import Tokenizer, models, pre_tokenizers

import ndspark as nd
from ndspark.compress import CompressionFailed, compress
from ndspark.compress.data import documents, sampling
from ndspark.compress.data.rows import IS_QUERY
from ndspark.compress.data.sources import ArraySource
from ndspark.compress.evaluate.searches import pooling
from ndspark.compress.execution.table import UserTable
from ndspark.compress.recover.distill.teacher_outputs import TeacherOutputWriter
from ndspark.compress.report.html import render
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.metrics.metric import Metric
from tests.compress import zoo
from tests.compress.zoo import build, normal

WORDS = ["[PAD]", "ask", "tell", *(f"w{number}" for number in range(197))]
TOKEN = {word: number for number, word in enumerate(WORDS)}
SEARCH = {"label": "relevant", "corpus_key": "id", "prefix": "ask ", "corpus_prefix": "tell "}


def text_embedder(**card):
    model = build(
        """g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 24] embedding) {
            e = Gather(table, input_ids) up = MatMul(e, w1) a = Tanh(up)
            real = Cast<to = 1>(attention_mask) weights = Unsqueeze(real, two)
            kept = Mul(a, weights) total = ReduceSum<keepdims = 0>(kept, one)
            count = ReduceSum<keepdims = 0>(weights, one) mean = Div(total, count)
            embedding = MatMul(mean, w2) }""",
        table=normal(200, 16),
        w1=zoo.weight((16, 128), decay=0.9) / 4,
        w2=normal(128, 24),
        one=np.array([1]),
        two=np.array([2]),
    )
    tokenizer = Tokenizer(models.WordLevel(TOKEN, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    prep = TextPrep(tokenizer.to_str(), {"input_ids": 0, "attention_mask": 0}, 64)
    Card("embed", text=prep, **card).write(model)
    return model


def vector_model(output="embedding", width=24, offset=0.0):
    return build(
        f"""g (float[N, 16] x) => (float[N, {width}] {output}) {{
            up = MatMul(x, w1) a = Tanh(up) down = MatMul(a, w2) {output} = Add(down, offset) }}""",
        w1=zoo.weight((16, 128), decay=0.9) / 4,
        w2=normal(128, width),
        offset=np.full(width, offset, np.float32),
    )


def collection(document_count=300, query_count=100):
    """Return queries and documents. A query takes its words from the documents relevant to it."""
    random = np.random.default_rng(0)
    words = random.choice(WORDS[3:], (document_count, 6))
    corpus = {"id": list(range(document_count)), "text": [" ".join([*row] * 6) for row in words]}
    relevant = [random.choice(document_count, 2, replace=False) for _ in range(query_count)]
    queries = {
        "text": [" ".join([*words[best, :4], words[other, 0]]) for best, other in relevant],
        "relevant": [{int(best): 2, int(other): 1} for best, other in relevant],
    }
    return queries, corpus


def embedded(model, texts, prefix=""):
    ids = [[TOKEN[word] for word in (prefix + text).split()] for text in texts]
    padded = np.array([row + [0] * (max(map(len, ids)) - len(row)) for row in ids])
    return zoo.run(model, {"input_ids": padded, "attention_mask": np.int64(padded > 0)})[0]


def cosines(first, second):
    first, second = (one / np.linalg.norm(one, axis=1, keepdims=True) for one in (first, second))
    return np.float64(first) @ np.float64(second).T


def trec(measure, grades, scores):
    """Return the mean in points. Each query has a dict of grades, and a row of scores."""
    qrels = {str(q): {str(d): int(g) for d, g in one.items()} for q, one in enumerate(grades)}
    run = {str(q): {str(d): float(s) for d, s in enumerate(row)} for q, row in enumerate(scores)}
    found = pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(run)
    return 100 * np.mean([value for one in found.values() for value in one.values()])


def agreement(before, after, depth):
    """Return nDCG@10 in points, with the root of each score's excess over this depth's."""
    gains = np.maximum(before - np.sort(before)[:, [-depth]], 0) ** 0.5
    found, ideal = (
        np.take_along_axis(gains, np.argsort(-one)[:, :10], 1) for one in (after, gains)
    )
    discounts = 1 / np.log2(np.arange(2, 12))
    return 100 * np.mean((found @ discounts) / (ideal @ discounts))


@pytest.fixture
def samples(monkeypatch):
    """Collect the rows that each job draws."""
    drawn, draw = [], sampling.draw_sample
    monkeypatch.setattr(
        sampling, "draw_sample", lambda *given: drawn.append(draw(*given)) or drawn[-1]
    )
    return drawn


def cells(sample, column):
    return [cell for chunk in sample.chunks for cell in chunk.cells.open()[column]]


def search_scores(of_queries, of_documents, texts, corpus):
    return cosines(
        embedded(of_queries, texts, "ask "), embedded(of_documents, corpus["text"], "tell ")
    )


@pytest.mark.parametrize(
    ("metric", "measure"),
    [(None, "ndcg_cut.10"), ("recall@5", "recall.5"), ("mrr@300", "recip_rank")],
)
def test_a_corpus_is_searched_by_queries_that_were_not_fitted_on(metric, measure, samples):
    model, (queries, corpus) = text_embedder(), collection()
    corpus["text"][7], corpus["text"][8] = corpus["text"][6], ""
    result = compress(model, keep=0.5, data=queries, corpus=corpus, metric=metric, **SEARCH)
    (rows,), report = samples, result.report

    judging = cells(rows.held_out, "text")
    fitted = np.array(cells(rows.fit, "text"))[cells(rows.fit, IS_QUERY)]
    assert (len(judging), len(fitted)) == (80, 20)
    assert {*judging, *fitted} == set(queries["text"])
    grades = [queries["relevant"][queries["text"].index(text)] for text in judging]
    pairs = [(model, model), (result.model, result.model), (result.model, model)]
    scores = [search_scores(*pair, judging, corpus) for pair in pairs]
    before, after, mixed = (trec(measure, grades, one) for one in scores)
    assert report["metric"] == (metric or "ndcg@10") and before != after
    assert report["before"]["value"] == pytest.approx(before, abs=1e-6)
    assert report["after"]["value"] == pytest.approx(after, abs=1e-6)
    assert report["after"]["mixed_value"] == pytest.approx(mixed, abs=1e-6)
    assert report["after"]["drop"] == pytest.approx(before - after, abs=1e-6)
    distinct = [np.delete(one, 7, axis=1) for one in scores[:2]]
    assert report["after"]["agreement"] == pytest.approx(agreement(*distinct, 299 // 5), abs=1e-3)
    assert report["after"]["cosine"] < 0.99 and "cosine" not in report["headline"]
    assert report["timed_shapes"]["input_ids"][1] == 37  # That is a document with its prefix.
    assert "all 299 distinct documents" in render(json.loads(json.dumps(report)))


def test_documents_and_queries_are_fitted_and_distilled_with_their_own_prefixes(
    samples, monkeypatch
):
    taught, encode = [], TeacherOutputWriter.write_part

    def record(writer, folder, part, rows):
        taught.extend(writer.feeder.batches(rows))
        encode(writer, folder, part, rows)

    monkeypatch.setattr(TeacherOutputWriter, "write_part", record)
    queries, corpus = collection(60, 50)
    compress(text_embedder(), keep=0.7, data=queries, corpus=corpus, distill=128, **SEARCH)

    def texts(batches):
        rows = (row for batch in batches for row in batch.feeds["input_ids"])
        return {" ".join(WORDS[token] for token in row if token) for row in rows}

    judging = set(cells(samples[0].held_out, "text"))
    expected = {f"ask {text}" for text in queries["text"] if text not in judging}
    for used in (texts(samples[0].fit.batches()), texts(taught)):
        assert {text for text in used if text.startswith("ask ")} == expected
        assert len(used & {f"tell {text}" for text in corpus["text"]}) == 54


def test_a_large_corpus_is_embedded_once_and_then_only_its_pool(samples, monkeypatch):
    monkeypatch.setattr(pooling, "_PAGE_CHUNKS", 1)
    model, (queries, corpus) = text_embedder(), collection(1500, 30)
    result = compress(model, keep=0.7, data=queries, corpus=corpus, rows=200, **SEARCH)
    judging, report = cells(samples[0].held_out, "text"), result.report
    grades = [queries["relevant"][queries["text"].index(text)] for text in judging]
    before, after = (search_scores(one, one, judging, corpus) for one in (model, result.model))
    pool = np.unique(np.argsort(-before)[:, :30])
    assert report["documents"]["searched"] == 1500 > 2 * len(pool)
    assert report["documents"]["pooled"] == len(pool)
    assert report["before"]["value"] == pytest.approx(trec("ndcg_cut.10", grades, before), abs=1e-6)
    assert report["after"]["value"] == pytest.approx(trec("ndcg_cut.10", grades, after), abs=1e-6)
    assert 50 < report["after"]["agreement"] < 100
    assert report["after"]["agreement"] == pytest.approx(agreement(before, after, 100), abs=0.02)
    assert f"searched the {len(pool)} that" in render(report)


def test_a_corpus_that_is_too_large_to_embed_keeps_its_labelled_documents(samples, monkeypatch):
    monkeypatch.setattr(documents, "_MOST", 40)
    model, (queries, corpus) = text_embedder(), collection(200, 11)
    report = compress(
        model, keep=0.7, data=queries, corpus=corpus, metric="recall@99", **SEARCH
    ).report
    judging = cells(samples[0].held_out, "text")
    labelled = {key for text in judging for key in queries["relevant"][queries["text"].index(text)]}
    assert report["documents"]["searched"] == 40 + len(labelled)
    assert report["before"]["value"] == 100 and "a sample of" in render(report)


def test_the_cache_tells_apart_the_prefixes_and_the_documents(tmp_path):
    model, (queries, corpus) = text_embedder(), collection(20, 10)

    def measured(**changes):
        options = {"data": queries, "corpus": corpus, "cache": tmp_path} | SEARCH | changes
        return compress(model, keep=0.8, methods=["prune"], **options).report["measurements"][
            "measured"
        ]

    assert measured() and not measured()
    assert measured(corpus_prefix="ask ") and measured(corpus=collection(21, 10)[1])


def test_without_labels_each_text_is_searched_for_by_its_opening(samples):
    model, texts = text_embedder(), collection(500)[1]["text"]
    result = compress(model, max_drop=3, data={"text": texts})

    openings = [text[:101].rpartition(" ")[0] for text in texts]
    before, after = (
        cosines(embedded(one, openings), embedded(one, texts)) - 9 * np.eye(len(texts))
        for one in (model, result.model)
    )
    report, judging = result.report, np.isin(texts, cells(samples[0].held_out, "text"))
    assert report["after"]["parameters"] < 0.9 * report["before"]["parameters"]
    expected = agreement(before[judging], after[judging], 499 // 5)
    assert report["after"]["agreement"] == pytest.approx(expected, abs=1e-3)
    assert 97 < agreement(before, after, 499 // 5) < 99.9
    assert report["headline"].startswith(f"Its searches agree {report['after']['agreement']:.2f}%")


def test_old_vectors_are_searched_by_new_ones_of_rows_that_share_their_opening(samples):
    heading = " ".join(["w100"] * 21)
    model, texts = text_embedder(), [f"{heading} {text}" for text in collection(200)[1]["text"]]
    result = compress(model, keep=0.4, data=texts)
    judging = cells(samples[0].held_out, "data")
    old, new = (embedded(one, judging) for one in (model, result.model))
    before, mixed = (cosines(one, old) - 9 * np.eye(len(old)) for one in (old, new))
    expected = agreement(before, mixed, 30)
    assert result.report["after"]["mixed_agreement"] == pytest.approx(expected, abs=1e-3)
    assert expected < 99.9


@pytest.mark.parametrize("has_corpus", [False, True])
def test_no_copy_of_a_held_out_query_is_fitted_on(has_corpus, samples):
    queries, corpus = collection(30, 30)
    search = {"corpus": corpus["text"]} if has_corpus else {}
    compress(text_embedder(), keep=0.8, methods=["prune"], data=queries["text"] * 4, **search)
    judging = cells(samples[0].held_out, "data")
    assert len(judging) == len(set(judging)) > 5
    assert set(judging).isdisjoint(cells(samples[0].fit, "data"))


def test_the_report_names_the_models_own_prompts():
    model = text_embedder(prompts={"query": "ask ", "passage": "tell "})
    queries, corpus = collection(20, 10)
    options = {"keep": 0.8, "methods": ["prune"], "data": queries["text"], "corpus": corpus["text"]}
    own = compress(model, **options).report
    given = compress(text_embedder(), prefix="ask ", corpus_prefix="tell ", **options).report
    assert (own["prefix"], own["corpus_prefix"]) == ("ask ", "tell ")
    assert own["after"]["cosine"] == given["after"]["cosine"]


@pytest.mark.parametrize("query_key", [None, "query"])
def test_the_rows_that_would_confirm_an_agreement_are_few_and_enough(query_key):
    model = vector_model("score", 1) if query_key else vector_model()
    data = candidates(600, 6 if query_key else 1)
    options = {"max_drop": 1, "data": data, "inputs": "x", "query_key": query_key, "rows": 200}
    with pytest.warns(UserWarning, match="confirm no smaller model") as caught:
        compress(model, held_out=120 if query_key else 20, **options)
    needed = int(re.search(r"About ([\d,]+) would", str(caught[0].message))[1].replace(",", ""))
    assert needed < len(data["x"]) / 2
    report = compress(model, held_out=needed, **options).report
    assert report["after"]["parameters"] < report["before"]["parameters"] and not report["warnings"]


def test_lost_neighbours_are_a_collapse_and_return_layers_to_float(spoil):
    """A large offset keeps the cosine near 1, as e5's is, whatever becomes of the neighbours."""
    model, x = vector_model(offset=60.0), normal(900, 16)
    assert not compress(model, int8=True, data=x).report["returned_to_float"]

    spoil(lambda weight: weight + 0.4 * weight.std() * normal(*weight.shape, seed=3), "w2")
    forced = compress(model, int8=True, keep=0.4, budget="bytes", methods=[], data=x).report
    assert forced["after"]["cosine"] > 0.99 and forced["after"]["agreement"] < 97
    guarded = compress(model, int8=True, data=x).report
    assert guarded["returned_to_float"] and guarded["after"]["agreement"] > 98

    spoil(lambda weight: weight * (np.arange(len(weight)) == 0)[:, None], "w1")
    with pytest.raises(CompressionFailed, match="has collapsed"):
        compress(model, int8=True, keep=0.4, budget="bytes", methods=[], data=x)


def test_an_embedder_of_pairs_agrees_on_their_scores(samples):
    model, (queries, corpus) = text_embedder(), collection(200, 200)
    result = compress(model, keep=0.6, data={"text": queries["text"], "text_pair": corpus["text"]})
    pairs = [cells(samples[0].held_out, column) for column in ("text", "text_pair")]
    before, after = (
        np.diag(cosines(*(embedded(one, texts) for texts in pairs)))
        for one in (model, result.model)
    )
    expected = 100 - 100 * np.mean((after - before) ** 2) / before.var()
    assert result.report["after"]["agreement"] == pytest.approx(expected, abs=1e-3)


def candidates(queries=60, each=12):
    x = normal(queries * each, 16)
    noisy = zoo.run(vector_model("score", 1), {"x": x})[0][:, 0] + 2 * normal(len(x), seed=1)
    grades = np.digitize(noisy, np.quantile(noisy, [0.7, 0.9]))
    return {"x": x, "query": np.arange(len(x)) % queries, "grade": grades}


def test_a_reranker_is_judged_on_whole_queries_whose_rows_were_not_fitted_on(samples):
    model, data = vector_model("score", 1), candidates()
    result = compress(model, keep=0.3, data=data, label="grade", query_key="query")
    (rows,), report = samples, result.report
    judging = np.unique(cells(rows.held_out, "query"))
    fitted = np.isin(data["x"][:, 0], np.array(cells(rows.fit, "x"))[:, 0])
    assert len(judging) == 48 and set(data["query"][fitted]) == set(range(60)) - set(judging)

    places = np.array([np.flatnonzero(data["query"] == query) for query in judging])
    grades = [{n: data["grade"][place] for n, place in enumerate(row)} for row in places]
    before, after = (zoo.run(one, {"x": data["x"]})[0][places, 0] for one in (model, result.model))
    assert report["before"]["value"] == pytest.approx(trec("ndcg_cut.10", grades, before), abs=1e-6)
    assert report["after"]["value"] == pytest.approx(trec("ndcg_cut.10", grades, after), abs=1e-6)
    assert report["after"]["agreement"] == pytest.approx(agreement(before, after, 7), abs=1e-3)
    assert report["after"]["agreement"] < 100


@pytest.mark.parametrize("on_spark", [False, True])
def test_a_source_counts_and_selects_queries_and_reads_their_labels(on_spark, spark):
    rows = [(1, "a", 2, {5: 1}), (1, "b", None, {6: 2}), (2, "c", 1, {}), (None, "d", 0, {})]
    if on_spark:
        schema = "query int, text string, grade int, relevant map<int, int>"
        source = UserTable(spark.createDataFrame(rows, schema)).scan(spark)
    else:
        names, columns = ["query", "text", "grade", "relevant"], map(list, zip(*rows, strict=True))
        source = ArraySource(dict(zip(names, columns, strict=True)))

    def labels(of, label):
        return {row["text"]: row[label] for row in of.sample(["text"], label, 9, 0, ())[1]}

    assert source.count_by("query", ["text", "grade"], 9, 0) == {"1": 1, "2": 1}
    assert labels(source.restricted("query", ["2"], exclude=True), "grade") == {"a": 2, "d": 0}
    assert labels(source.restricted("query", ["1"]), "relevant") == {"a": {5: 1}, "b": {6: 2}}
    count, copies = source.with_copies().sample(["query"], "text", 9, 0, ())
    assert count == 3 and sorted(row["text"] for row in copies) == ["a", "b", "c"]


@pytest.mark.parametrize(("key", "subject"), [("query", "order agrees"), (None, "values agree")])
def test_max_drop_holds_a_reranker_to_its_order_or_else_its_values(key, subject):
    model, data = vector_model("score", 1), candidates(200)
    result = compress(model, max_drop=3, data=data, inputs="x", query_key=key)
    fresh = normal(2400, 16, seed=5)
    before, after = (zoo.run(one, {"x": fresh})[0].reshape(-1, 12) for one in (model, result.model))
    kept = agreement(before, after, 7) if key else 100 - 100 * (after - before).var() / before.var()
    assert 97 < kept < 99.99 and result.report["headline"].startswith(f"Its {subject}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": None, "metric": "ndcg@10"}, "needs labels"),
        ({"metric": "spearman"}, "with a corpus the metric judges a search"),
        ({"metric": "ndcg"}, "expected ndcg@10"),
        ({"metric": "agreement"}, "agreement needs no labels"),
        ({"metric": Metric("ndcg@10", output="embeding")}, "no output named 'embeding'"),
        ({"corpus_key": None}, "Name the corpus's column of keys"),
        ({"corpus": {"id": [1, 1], "text": ["w1", "w2"]}}, "the key '1' more than once"),
        ({"corpus": {"id": ["a", "b"], "text": ["w1", "w2"]}}, "no label names a document"),
        ({"corpus": {"id": [1.0, 2.0], "text": ["w1", "w2"]}}, "Expected text or whole numbers"),
        ({"corpus": {"id": [1], "text": [" "]}}, "the corpus has no documents"),
        ({"inputs": {"text": "text", "text_pair": "text"}}, "is fed pairs"),
        (
            {"corpus": None, "corpus_key": None, "corpus_prefix": None, "metric": "mrr@5"},
            "mrr@5 judges a search",
        ),
    ],
)
def test_a_search_that_cannot_work_is_refused(changes, message):
    queries, corpus = collection(20, 10)
    with pytest.raises(nd.UserError, match=message):
        compress(
            text_embedder(), keep=0.5, **{"data": queries, "corpus": corpus} | SEARCH | changes
        )


def test_rows_that_cannot_be_ranked_and_a_model_of_the_other_kind_are_refused():
    data, ranking = candidates(10), {"keep": 0.5, "label": "grade", "query_key": "query"}
    with pytest.raises(nd.UserError, match="nothing to rank"):
        compress(vector_model("score", 1), data=candidates(10, 1), **ranking)
    only_queries = data["x"][data["query"]]
    with pytest.raises(nd.UserError, match="the rows of each query are equal in 'x'"):
        compress(vector_model("score", 1), data=data | {"x": only_queries}, **ranking)
    with pytest.raises(nd.UserError, match="no held-out row has a grade above 0"):
        compress(vector_model("score", 1), data=data | {"grade": [0] * 120}, **ranking)
    with pytest.raises(nd.UserError, match="a row's output has 24 values"):
        compress(vector_model(), keep=0.5, data=data, inputs="x", query_key="query")
    with pytest.raises(nd.UserError, match="a corpus is searched by an embedder"):
        compress(vector_model("score", 1), keep=0.5, data=data["x"], corpus=data["x"])
