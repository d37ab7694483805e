"""Probing finds the same shapes in steps as at once, and holds few tensors at a time."""

import numpy as np
import pytest

from ndspark.compress.graph import example, probing
from ndspark.compress.graph.prepare import flatten
from tests.compress import zoo

IDS = np.arange(1, 9)[None]
PIECES = """g (float[N, 4] x) => (y) {
    pieces = SplitToSequence <axis = 1> (x)
    first = SequenceAt(pieces, zero)
    doubled = Add(first, first)
    joined = ConcatFromSequence <axis = 1> (pieces)
    scaled = Mul(joined, doubled)
    y = Reshape(scaled, rows)
}"""


@pytest.mark.parametrize("at_once", [1, 2, 5])
@pytest.mark.parametrize(
    ("model", "row"),
    [
        (zoo.resnet(), {"x": zoo.normal(1, 3, 16, 16)}),
        (zoo.transformer(), {"ids": IDS, "attention_mask": np.ones_like(IDS)}),
        (
            zoo.build(PIECES, zero=np.array(0), rows=np.array([-1, 4])),
            {"x": zoo.normal(1, 4)},
        ),
    ],
    ids=["resnet", "transformer", "sequence"],
)
def test_shapes_found_piecemeal_are_those_found_at_once(model, row, at_once, monkeypatch):
    network = flatten(model)
    more = example.varied_batches(row, network.input_ports)
    whole = probing.probe_shapes(network, row, more)
    monkeypatch.setattr(probing, "_LARGE_INPUT_VALUES", 0)
    monkeypatch.setattr(probing, "_TENSORS_PER_STEP", at_once)
    assert probing.probe_shapes(network, row, more) == whole
    assert [found[network.outputs[0]][0] for found in whole] == [1, 3, 2]


def test_a_batch_that_fails_late_is_left_out(monkeypatch):
    monkeypatch.setattr(probing, "_LARGE_INPUT_VALUES", 0)
    monkeypatch.setattr(probing, "_TENSORS_PER_STEP", 1)
    text = "g (float[N, 4] x) => (y) { a = Relu(x) b = Reshape(a, eight) y = Neg(b) }"
    network = flatten(zoo.build(text, eight=np.array([8])))
    two, three = ({"x": zoo.normal(rows, 4)} for rows in (2, 3))
    assert [found["y"] for found in probing.probe_shapes(network, two, [three, two])] == [
        (8,),
        (8,),
    ]


def test_a_large_input_never_has_all_its_tensors_held(monkeypatch):
    chain = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(100))
    network = flatten(zoo.build(f"g (float[N, 600000] t0) => (t100) {{ {chain} }}"))
    run, held = probing.PartialSession.__call__, []

    def watched(part, have):
        held.append(len(have) + len(found := run(part, have)))
        return found

    monkeypatch.setattr(probing.PartialSession, "__call__", watched)
    (found,) = probing.probe_shapes(network, {"t0": np.ones((1, 600_000), "f4")})
    assert [found[f"t{at}"] for at in range(101)] == [(1, 600_000)] * 101
    assert max(held) < 30
