"""Check on Cranfield that agreement, which needs no labels, sees what a search really loses.

`--data` holds documents.jsonl and queries.jsonl. Two embedders and a reranker are each judged in
plain int8 and at three depths of cut. Models and their outputs are kept in `--work`, so a second
run only searches. Any other file there that is named like `minilm-NAME.onnx` is judged too.
"""

import argparse
import functools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import ndspark as nd
from benchmarks.compress_common import results_of
from ndspark.compress import sweep
from ndspark.compress.evaluate.int8_baseline import quantize
from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.metrics.kinds.value_agreement import ValueAgreement
from ndspark.ml.metrics.local_evaluator import ChunkObservation, drop_between
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.search import in_memory
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.judgements import read_judgements
from ndspark.ml.metrics.search.query_mean import SearchAgreement
from ndspark.ml.metrics.search.relevance import RelevanceMetric
from ndspark.ml.tasks import Embedding, SigmoidRegression, search_agreement
from ndspark.spark_ext.numeric.neighbours import top_k
from ndspark.spark_ext.numeric.vectors import cosine

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
PREFIXES = {"e5": ("query: ", "passage: ")}  # for queries and for documents
KEEPS = (0.85, 0.65, 0.45)  # shares of the MACs
FITTING_ROWS = 384
CANDIDATES = 20  # The reranker orders so many of MiniLM's results for each query.
SAMPLE_ROWS = 230  # `compress` confirms its result on about so many of Cranfield's rows.
SAMPLE_QUERIES = 75  # a third of the queries, for the reranker
SAMPLES = 100

NDCG = RelevanceMetric("ndcg@10")
AGREEMENT = SearchAgreement()


@dataclass(frozen=True)
class Finding:
    """What one candidate truly loses, and what is seen of that with no labels."""

    name: str
    ndcg: float
    true: Drop
    seen: Drop  # on all the rows
    sampled: list[Drop]  # on each small sample of the rows
    others: dict[str, float]

    def row(self):
        drops = [drop.drop for drop in self.sampled]
        return {
            "Model": self.name,
            "nDCG@10": f"{100 * self.ndcg:.1f}",
            "True drop": f"{self.true.drop:.1f} ({self.true.low:.1f} to {self.true.high:.1f})",
            "Drop in agreement": f"{self.seen.drop:.2f} (to {self.seen.high:.2f})",
            "In a sample": f"{np.mean(drops):.2f}",
            "Samples that pass at 1": sum(drop.high <= 1 for drop in self.sampled),
            "Samples that cover": sum(d.low <= np.mean(drops) <= d.high for d in self.sampled),
            # A model passes at any limit from `high` up, and is clearly worse than any below `low`.
            "Wrong passes": sum(drop.high < self.true.low for drop in [self.seen, *self.sampled]),
            **{name: f"{value:.3g}" for name, value in self.others.items()},
        }


class Study:
    def __init__(self, data, work):
        self.work = work
        documents, queries = (
            [json.loads(line) for line in (data / name).read_text().splitlines()]
            for name in ("documents.jsonl", "queries.jsonl")
        )
        self.keys = [row["doc_id"] for row in documents]
        self.documents = [row["text"] for row in documents]
        self.queries = [row["text"] for row in queries]
        self.judgements = [read_judgements(row["relevant"]) for row in queries]

    def variants(self, family):
        """Make the models of one family that are missing, and return all but the original."""
        original = self.work / f"{family}.onnx"
        if not original.exists():
            nd.save(nd.export(f"hf:{MODELS[family]}"), original)
        if not (int8 := self.work / f"{family}-int8.onnx").exists():
            onnx.save(quantize(onnx.load(original), calibration=None, vnni=False), int8)

        data = self.pairs if family == "reranker" else {"text": self.documents}
        options = {"data": data, "prefix": PREFIXES.get(family, (None, None))[1], "int8": True}
        cuts = {keep: self.work / f"{family}-{keep}.onnx" for keep in KEEPS}
        if keeps := [keep for keep, path in cuts.items() if not path.exists()]:
            results = results_of(
                sweep, original, keeps, budget="macs", rows=FITTING_ROWS, held_out=128, **options
            )
            for keep, result in zip(keeps, results, strict=True):
                result.save(cuts[keep])
        named = [int8, *cuts.values()]
        extra = sorted(set(self.work.glob(f"{family}-*.onnx")) - set(named))
        return [path.stem for path in named + extra]

    def output(self, name, part, prefix=None, **inputs):
        """Return a model's output for some texts, which is computed only once."""
        path = self.work / f"{name}.{part}.npy"
        if not path.exists():
            model = nd.load(self.work / f"{name}.onnx", prefix=prefix, threads=1)
            np.save(path, np.stack(model(**inputs).iloc[:, 0]))
        return np.load(path)

    def vectors(self, name):
        """Return the real queries with the documents, and the rows' own queries with them."""
        for_queries, for_documents = PREFIXES.get(name.partition("-")[0], (None, None))
        documents = self.output(name, "documents", for_documents, text=self.documents)
        queries = self.output(name, "queries", for_queries, text=self.queries)
        openings = [Embedding().search_query(text) for text in self.documents]
        own = self.output(name, "openings", for_documents, text=openings)
        return Embedded(queries, documents), Embedded(own, documents)

    @functools.cached_property
    def candidates(self):
        """The positions of each query's candidates among the documents."""
        return top_k(*self.vectors("minilm")[0], CANDIDATES).positions

    @functools.cached_property
    def pairs(self):
        return {
            "text": [query for query in self.queries for _ in range(CANDIDATES)],
            "text_pair": [self.documents[row] for row in self.candidates.ravel()],
        }

    def of_embedder(self, name, baseline, candidate):
        """Judge one model's `vectors` against another's."""
        (real_before, own_before), (real_after, own_after) = baseline, candidate
        ndcg = [
            in_memory.relevance(NDCG, vectors, self.keys, self.judgements)
            for vectors in (real_before, real_after)
        ]

        def drop(before, after, own_rows=True):
            values = in_memory.agreement(Embedding(), before, after, own_rows=own_rows)
            return SearchAgreement(own_rows=own_rows).drop_of(values)

        sampled = [
            drop(
                *(
                    Embedded(own.queries[rows], own.documents[rows])
                    for own in (own_before, own_after)
                )
            )
            for rows in samples(len(self.documents), SAMPLE_ROWS)
        ]
        whole = [Embedded(own.documents, own.documents) for own in (own_before, own_after)]
        others = {
            "By the real queries": drop(real_before, real_after, own_rows=False).drop,
            "By whole rows": drop(*whole).drop,
            "Overlap": AGREEMENT.mean(in_memory.overlap(own_before, own_after, own_rows=True)),
            "Cosine": mean_cosine(own_before.documents, own_after.documents),
        }
        seen = drop(own_before, own_after)
        return Finding(name, NDCG.mean(ndcg[1]), NDCG.drop(*ndcg), seen, sampled, others)

    def scores(self, name):
        return self.output(name, "scores", **self.pairs).reshape(-1, CANDIDATES)

    def of_reranker(self, name, before, after):
        """Judge one model's `scores` against another's."""
        grades = [
            np.array([judged.get(str(self.keys[row]), 0.0) for row in rows])
            for judged, rows in zip(self.judgements, self.candidates, strict=True)
        ]
        ndcg = [np.array(list(map(NDCG.of_scores, scores, grades))) for scores in (before, after)]
        values = np.array(list(map(SigmoidRegression().order_agreement, before, after)))
        sampled = [AGREEMENT.drop_of(values[rows]) for rows in samples(len(values), SAMPLE_QUERIES)]
        orders = (np.argsort(-scores).tolist() for scores in (before, after))
        others = {
            "By values": value_drop(before.reshape(-1, 1), after.reshape(-1, 1)).drop,
            "Overlap": np.mean(list(map(search_agreement.overlap, *orders))),
        }
        seen = AGREEMENT.drop_of(values)
        return Finding(name, NDCG.mean(ndcg[1]), NDCG.drop(*ndcg), seen, sampled, others)


def spoilt_vectors(vectors):
    """Return damage of other kinds than compression's, which needs no model to be run."""
    real, own = vectors
    random = np.random.default_rng(0)

    def changed(change):
        documents = change(real.documents)
        return Embedded(change(real.queries), documents), Embedded(change(own.queries), documents)

    return {
        "noise of 0.4": changed(lambda values: with_noise(values, 0.4, random)),
        "first 256 features": changed(lambda values: values[:, :256]),
        "first 64 features": changed(lambda values: values[:, :64]),
    }


def spoilt_scores(scores):
    random = np.random.default_rng(0)
    return {f"noise of {share}": with_noise(scores, share, random) for share in (0.1, 0.25, 0.5)}


def with_noise(values, share, random):
    """Add Gaussian noise of this share of the values' standard deviation over the rows."""
    noise = random.normal(size=values.shape)
    return values + share * values.std(axis=0).mean() * noise


def samples(rows, size):
    random = np.random.default_rng(0)
    return [random.choice(rows, size, replace=False) for _ in range(SAMPLES)]


def mean_cosine(before, after):
    """Count the features that a narrower model lacks as zeros."""
    return cosine(before, np.pad(after, [(0, 0), (0, before.shape[1] - after.shape[1])])).mean()


def value_drop(before, after):
    """Return the drop in agreement that a reranker gets with no query key."""
    metric = ValueAgreement("score", "score")
    baseline = Predictions(len(before), {"score": before})
    candidate = Predictions(len(after), {"score": after}, baseline=baseline)
    sides = ([ChunkObservation(side.count, metric.observe(side))] for side in (baseline, candidate))
    return drop_between(metric, *sides)


def print_table(findings):
    rows = [finding.row() for finding in findings]
    for cells in [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    warnings.simplefilter("ignore", UserWarning)  # Long abstracts are cut, as in any search.
    study = Study(arguments.data, arguments.work)
    for family in arguments.models:
        names = study.variants(family)
        if family == "reranker":
            run, judge, spoil = study.scores, study.of_reranker, spoilt_scores
        else:
            run, judge, spoil = study.vectors, study.of_embedder, spoilt_vectors
        baseline = run(family)
        candidates = {name: run(name) for name in names} | spoil(baseline)
        print_table(judge(name, baseline, outputs) for name, outputs in candidates.items())


if __name__ == "__main__":
    main()
