"""MACs and latency are means over the table's spread of lengths."""

import numpy as np
import pytest

from ndspark.ml.graph.running import timing
from tests.compress import zoo
from tests.compress.evaluate.test_searches import WORDS, text_embedder

# Most texts are short, and yet the long ones hold most of the tokens.
LENGTHS = np.random.default_rng(0).permutation(np.repeat([4, 24, 60], [240, 40, 16]))
RANDOM = np.random.default_rng(1)
TEXTS = {"text": [" ".join(RANDOM.choice(WORDS[3:], length)) for length in LENGTHS]}


@pytest.fixture
def quadratic_clock(monkeypatch):
    """Every model takes a microsecond for each pair of tokens in a row."""

    def seconds(session, feeds):
        rows, length = feeds["input_ids"].shape
        return 1e-6 * rows * length**2

    monkeypatch.setattr(timing, "thread_seconds", seconds)


def report(**options):
    options |= {"keep": 0.9, "budget": "macs", "methods": ["prune"], "data": TEXTS, "held_out": 8}
    return zoo.even_if_failed(text_embedder(), **options).report


def test_macs_and_latency_are_those_of_the_whole_table(quadratic_clock):
    found = report()
    mean_macs = LENGTHS.mean() * 16 * 128 + 128 * 24
    assert found["before"]["macs"] == pytest.approx(mean_macs, rel=0.03)
    assert sum(layer["macs"] for layer in found["layers"]) == pytest.approx(mean_macs, rel=0.03)
    assert 0.85 < found["after"]["macs"] / found["before"]["macs"] <= 0.9
    shapes = [batch["shapes"]["input_ids"] for batch in found["timed_batches"]]
    assert shapes == [[128, 4], [21, 24], [8, 60]]  # `predict` puts 512 tokens in a batch.
    assert found["before"]["latency_ms"] == pytest.approx(1e-3 * np.mean(LENGTHS**2), rel=0.03)
    assert found["after"]["speedup"] == pytest.approx(1)


def test_a_stated_shape_wins(quadratic_clock):
    found = report(shape={"N": 2, "T": 10})
    assert found["before"]["macs"] == 10 * 16 * 128 + 128 * 24
    assert found["before"]["batch_latency_ms"] == pytest.approx(0.2)
