"""What an embedder is compressed for: its similarities, on long texts and on short ones."""

import numpy as np
import pytest

from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.data.rows import IS_QUERY, Chunk, MixedChunk, Sample
from ndspark.compress.data.spans import cut_spans, with_spans
from ndspark.compress.execution.broadcast import LocalBroadcast
from ndspark.compress.recover.distill.targets import DistillationTargets
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from tests.compress import zoo
from tests.compress.evaluate.test_searches import WORDS, text_embedder

TEXTS = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS[3:], (48, 60))]


def lopsided_embedder(output="embedding"):
    """Return a model whose outputs vary less and less, beside a large offset."""
    return zoo.build(
        f"""g (float[N, 32] x) => (float[N, 32] {output}) {{
            up = MatMul(x, w1) a = Relu(up) down = MatMul(a, w2) {output} = Add(down, offset) }}""",
        w1=zoo.normal(32, 128),
        w2=zoo.normal(128, 32, seed=1) / np.arange(1, 33, dtype=np.float32) ** 0.5,
        offset=np.full(32, 50, np.float32),
    )


def test_similarities_are_kept_better_than_by_the_squared_error():
    model, unseen = lopsided_embedder(), {"x": zoo.normal(500, 32, seed=2)}
    original = zoo.run(model, unseen)[0].astype(float)
    errors = {}
    for score in ("auto", "squared"):
        result = zoo.even_if_failed(
            model, keep=0.4, data=zoo.normal(1200, 32, seed=3), score=score, held_out=100
        )
        # The new queries search the original's vectors.
        changes = (zoo.run(result.model, unseen)[0] - original) @ original.T
        errors[result.report["score"]] = changes.var(axis=1).mean()
    assert errors["similarity"] < 0.9 * errors["squared"]


def test_an_output_that_is_no_embedding_keeps_the_squared_error():
    result = zoo.even_if_failed(lopsided_embedder("values"), keep=0.9, data=zoo.normal(60, 32))
    assert result.report["score"] == "squared"


def test_spans_are_short_runs_of_whole_words():
    for text in (" ".join(TEXTS[:count]) for count in range(1, 20)):
        spans = cut_spans(text)
        assert spans == cut_spans(text)
        assert len(spans) == min(len(text) // 200, 6)
        assert all(f" {span} " in f" {text} " and 20 <= len(span) <= 200 for span in spans)
    assert cut_spans("a short text") == cut_spans(" " * 999) == []
    unspaced = "".join(map(chr, range(0x4E00, 0x4E00 + 450)))
    assert [span in unspaced and len(span) >= 32 for span in cut_spans(unspaced)] == [True, True]


def test_spans_are_fed_as_queries_and_do_not_count_as_rows():
    of_documents, of_queries = (
        LocalBroadcast(Feeder(text_embedder(), ["text"], options=ScoringOptions(prefix=prefix)))
        for prefix in ("tell ", "ask ")
    )
    cells = LocalBroadcast({"text": [*TEXTS, "w1 w2"], IS_QUERY: [False] * 48 + [True]})
    sample = with_spans(Sample((MixedChunk(cells, of_documents, None, of_queries),), 49))
    batches = list(sample.batches())
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(49))
    spans = [
        " ".join(WORDS[token] for token in row if token)
        for batch in batches
        if not len(batch.rows)
        for row in batch.feeds["input_ids"]
    ]
    assert sorted(spans) == sorted(f"ask {span}" for text in TEXTS for span in cut_spans(text))
    assert any(not len(batch.rows) for batch in sample.batches(24))


def test_spans_add_little_work_to_a_model_that_pads_every_text_to_one_length():
    model = text_embedder()
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[1].dim_value = 64
    cells = LocalBroadcast({"text": [" ".join([text] * 5) for text in TEXTS]})
    chunk = Chunk(cells, LocalBroadcast(Feeder(model, ["text"])), None)
    fed = sum(len(batch.mask) for batch in with_spans(Sample((chunk,), 48)).batches())
    assert 48 < fed <= 1.6 * 48


@pytest.mark.parametrize("score", ["auto", "squared"])
def test_fitting_and_distillation_see_short_texts(score, monkeypatch):
    shortest = {}

    def spy(owner, name, mask_of):
        function = getattr(owner, name)

        def spied(*given):
            length = mask_of(*given).sum(axis=1).min()
            shortest[name] = min(shortest.get(name, length), length)
            return function(*given)

        monkeypatch.setattr(owner, name, spied)

    spy(MomentsCollector, "add", lambda _collector, _tensors, mask, *_: mask)
    spy(DistillationTargets, "extract", lambda _targets, _tensors, mask: mask)
    result = zoo.even_if_failed(
        text_embedder(), keep=0.7, data={"text": TEXTS}, score=score, distill=128
    )
    assert np.isfinite(result.report["distillation"]["score"])
    assert [length < 16 for length in shortest.values()] == [score == "auto"] * 2
