"""compare on Spark: its figures, its gate and its page."""

import html
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from scipy.special import softmax

from ndspark.ml.evaluation.formatting import format_name
from ndspark.ml.evaluation.tables import comparison_tables
from ndspark.ml.hub.card import Card
from ndspark.ml.inference import compare
from ndspark.spark_ext import UserError, read_table
from tests.browser import chromium
from tests.ml.metrics.measuring import drop
from tests.ml.scoring.rows import model

MARKUP = '</td><script>document.title="ran"</script><img src=x>&amp;'
ROWS = 3000
RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 3, ROWS)
SITES = np.repeat(["tiny", MARKUP, "fine", "also fine"], [4, 150, 1423, 1423])
BEFORE = (RNG.normal(size=(ROWS, 3)) + 2.5 * np.eye(3)[LABELS]).astype("f4")
AFTER = BEFORE + RNG.normal(0, 0.2, BEFORE.shape).astype("f4")
AFTER[:60] = np.roll(BEFORE[:60], 1, 1)  # all of the tiny slice, and over a third of the next


def half(start):
    return model(f"""(float[N,6] x) => (float[N,3] y)
        <int64[1] s = {{{start}}}, int64[1] e = {{{start + 3}}}, int64[1] a = {{1}}>
        {{ y = Slice(x, s, e, a) }}""")


MODELS = half(0), half(3)


@pytest.fixture(scope="module")
def table(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    columns = {"x": np.hstack([BEFORE, AFTER]).tolist(), "label": LABELS, "site": SITES}
    pq.write_table(pa.table(columns | {"id": np.arange(ROWS)}), folder / "part.parquet")
    return read_table(spark, folder)


OPTIONS = {"label": "label", "by": "site", "max_drop": 5}
OPTIONS["metrics"] = ["accuracy", "f1", "auc", "cross_entropy", "confusion"]


@pytest.fixture(scope="module")
def sliced(table):
    return compare(table, *MODELS, **OPTIONS)


def test_spark_gives_what_one_process_does_however_the_rows_are_divided(table, sliced):
    report = sliced.report
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    for name in OPTIONS["metrics"][:-1]:
        found, expected = report["metrics"][name], drop(name, BEFORE, AFTER, LABELS)
        assert (found["drop"], found["low"], found["high"]) == pytest.approx(
            (expected.drop, expected.low, expected.high)
        )
        for entry in report["slices"][:1]:
            own = entry["value"] == SITES
            found, alone = entry["metrics"][name], drop(name, BEFORE[own], AFTER[own], LABELS[own])
            assert found["drop"] == pytest.approx(alone.drop)
            wider = stats.t.ppf(1 - 0.025 / 4, 149) / stats.t.ppf(0.975, 149)
            assert found["drop"] - found["low"] == pytest.approx(wider * (alone.drop - alone.low))
    assert report["metrics"]["accuracy"]["candidate"] == np.mean(AFTER.argmax(1) == LABELS)
    assert np.trace(report["metrics"]["confusion"]["baseline"]) == sum(BEFORE.argmax(1) == LABELS)
    again = compare(table.repartition(5), *MODELS, **OPTIONS).report
    assert (again["metrics"], again["slices"]) == (report["metrics"], report["slices"])
    assert report["baseline"]["bytes"] == MODELS[0].ByteSize()
    assert report["candidate"]["latency_ms"] > 0


def test_a_slice_that_is_surely_worse_fails_the_gate_and_a_tiny_one_does_not(table, sliced):
    verdicts = [(entry["value"], entry["verdict"]) for entry in sliced.report["slices"][:2]]
    assert verdicts == [(MARKUP, "worse"), ("tiny", "uncertain")]
    assert (sliced.passed, sliced.report["verdict"]) == (False, "worse")
    assert sliced.report["metrics"]["accuracy"]["high"] < 5
    others = table.where(table.site != MARKUP)
    assert compare(others, *MODELS, label="label", by="site", max_drop=2).passed is True


def test_too_few_rows_are_told_from_a_worse_model(table):
    found = compare(table.where("id < 50"), MODELS[0], MODELS[0], label="label", max_drop=1)
    assert (found.passed, found.report["verdict"]) == (False, "too few rows")
    assert re.search(r"50 rows are too few.*about 3[789]0 would", found.report["reasons"][0])


def test_with_no_labels(table):
    found = compare(table, *MODELS)
    before, after = BEFORE.astype(float), AFTER.astype(float)
    norms = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    assert {name: entry["candidate"] for name, entry in found.report["metrics"].items()} == {
        "agreement": np.mean(before.argmax(1) == after.argmax(1)),
        "cosine": pytest.approx(np.mean(np.vecdot(before, after) / norms)),
        "divergence": pytest.approx(
            stats.entropy(softmax(before, 1), softmax(after, 1), axis=1).mean()
        ),
    }
    assert found.passed is None


def test_a_regressor_that_keeps_only_its_signs_fails_the_gate(table):
    text = """(float[N,6] x) => (float[N,1] y) <float k = {%d}>
        { most = ReduceMax<axes = [1]>(x) y = Mul(most, k) }"""
    models = model(text % 1), model(text % 6)
    found = compare(table, *models, metrics=["cosine"], max_drop=1)
    assert found.report["metrics"]["cosine"]["candidate"] == pytest.approx(2 * 6 / (6**2 + 1))
    assert not found.passed


def test_the_page_in_a_browser(sliced, tmp_path):
    (tmp_path / "page.html").write_text(sliced._repr_html_(), "utf-8")
    page = chromium(tmp_path / "page.html", "--dump-dom")
    assert not set(re.findall(r"<(\w+)", page)) & {"script", "img", "link", "iframe"}
    assert f">{html.escape(MARKUP, quote=False)}<small>150 rows" in page
    assert "Failed: the candidate is worse</h1>" in page
    assert page.count('<table class="matrix">') == 2
    changed = list(map(int, re.findall(r'<div class="card"><small>(\d+)', page)))
    assert len(changed) == 12
    assert max(changed) < 60


def test_each_metrics_table_has_its_own_worst_slice_first(sliced):
    orders = set()
    for table in comparison_tables(sliced._analysis)[1:-1]:
        rows = [
            (row[4].text != "worse", -float(row[3].text))
            for row in table.rows
            if row[3].text != "none"
        ]
        assert rows == sorted(rows)
        orders.add(tuple(row[0].text for row in table.rows))
    assert len(orders) > 1


def test_a_slices_name_shows_what_would_be_unseen():
    names = ["é 猫", "", " a", "a\x1b[31m", "a\u202eb", None]
    shown = ["é 猫", '""', '" a"', r'"a\u001b[31m"', r'"a\u202eb"', "null"]
    assert list(map(format_name, names)) == shown


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"label": "label", "metrics": "confusion", "max_drop": 1}, "cannot gate"),
        ({"max_drop": float("nan")}, "0 or more points"),
        ({"metrics": "f1"}, "f1 needs labels"),
    ],
)
def test_mistakes_are_named(table, more, message):
    with pytest.raises(UserError, match=message):
        compare(table, *MODELS, **more)


@pytest.mark.parametrize("known_by", ["card", "sigmoid"])
def test_the_gate_judges_a_multi_label_model_by_every_label(table, known_by):
    def tagger(start):
        last = "Identity" if known_by == "card" else "Sigmoid"
        tagger = model(f"""(float[N,6] x) => (float[N,3] y)
            <int64[1] s = {{{start}}}, int64[1] e = {{{start + 3}}}, int64[1] a = {{1}},
            float[3] bias = {{12, 0, 0}}>
            {{ z = Slice(x, s, e, a) b = Add(z, bias) y = {last}(b) }}""")
        if known_by == "card":
            Card("classify", ("often", "cats", "dogs"), problem="multi_label").write(tagger)
        return tagger

    result = compare(table, tagger(0), tagger(3), max_drop=1)
    same = ((BEFORE[:, 1:] > 0) == (AFTER[:, 1:] > 0)).all(1)
    assert result.report["metrics"]["agreement"]["candidate"] == pytest.approx(same.mean())
    assert result.report["verdict"] == "worse"  # The best class is always the first.
    assert ("often, cats" if known_by == "card" else "0, 1") in result._repr_html_()


@pytest.mark.parametrize("form", ["multi-hot", "lists of classes", "one-hot"])
def test_labels_show_that_bare_logits_must_agree_on_every_label(spark, form):
    truth = np.eye(3, dtype=bool)[LABELS] if form == "one-hot" else BEFORE > 0
    rows = []
    for scores, flags in zip(np.hstack([BEFORE, AFTER])[:300], truth, strict=False):
        label = np.flatnonzero(flags) if form == "lists of classes" else flags.astype(int)
        rows.append((scores.tolist(), label.tolist()))
    df = spark.createDataFrame(rows, "x array<float>, tags array<int>")
    report = compare(df, *MODELS, label="tags", metrics=["agreement", "accuracy"]).report
    every_label = ((BEFORE > 0) == (AFTER > 0)).all(1)[:300].mean()
    best_class = (BEFORE.argmax(1) == AFTER.argmax(1))[:300].mean()
    assert every_label != best_class
    expected = best_class if form == "one-hot" else every_label
    assert report["metrics"]["agreement"]["candidate"] == pytest.approx(expected)


def test_a_top_k_model_answers_with_its_first_class(table):
    def best_two(start):
        return model(f"""(float[N,6] x) => (int64[N,2] y)
            <int64[1] s = {{{start}}}, int64[1] e = {{{start + 3}}}, int64[1] a = {{1}},
            int64[1] k = {{2}}> {{ z = Slice(x, s, e, a) scores, y = TopK(z, k) }}""")

    options = {"label": "label", "metrics": ["accuracy", "agreement"]}
    metrics = compare(table, best_two(0), best_two(3), **options).report["metrics"]
    before, after = BEFORE.argmax(1), AFTER.argmax(1)
    assert metrics["accuracy"]["baseline"] == pytest.approx(np.mean(before == LABELS))
    assert metrics["agreement"]["candidate"] == pytest.approx(np.mean(before == after))
