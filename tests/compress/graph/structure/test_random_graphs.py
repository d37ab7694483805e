"""On random graphs, units with zero weights go unnoticed, and any cut equals zeroing."""

import numpy as np
import pytest

from ndspark.compress.graph.structure import cut_units, find_units, narrow_sequences
from tests.compress.graph.structure.graphs import assert_same, build, choose, probe, zero, zeroed


class Writer:
    """Writes nodes on tensors of (batch, length, width), each of which it knows by its width."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.constants, self.widths = [], {}, {"x": 6}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def node(self, kind, *inputs, outputs=1):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants[name := f"c{len(self.constants)}"] = value
            names.append(value if isinstance(value, str) else name)
        results = [f"t{len(self.lines)}_{index}" for index in range(outputs)]
        self.lines.append(f"{', '.join(results)} = {kind}({', '.join(names)})")
        return results if outputs > 1 else results[0]

    def linear(self, x, width):
        return self.node("Add", self.node("MatMul", x, (self.widths[x], width)), (width,))

    def like(self, x):
        alike = [name for name, width in self.widths.items() if width == self.widths[x]]
        return self.pick(alike[-3:])

    def fold(self, x, count, width):
        shape = self.pick([[0, 0, count, width // count], [0, 0, -1, width // count], None])
        if shape is None:
            start = self.node("Shape<end=2>", x)
            shape = self.node("Concat<axis=0>", start, [count], [width // count])
        return self.node("Reshape", x, shape)

    def unfold(self, x, width):
        return self.node("Reshape", x, [0, 0, self.pick([width, -1])])

    def step(self, x):
        width, new = self.widths[x], self.pick([4, 6, 8, 12])
        parts = self.pick([count for count in (1, 2, 3, 4) if width % count == 0])
        match self.pick(range(16)):
            case 0 | 1 | 2 | 3:
                return self.node("Tanh", self.linear(x, new)), new
            case 4:
                return self.node(self.pick(["Add", "Mul", "Max"]), x, self.like(x)), width
            case 5:
                return self.node("Add", x, self.linear(self.pick(list(self.widths)), width)), width
            case 6:
                other = self.pick(list(self.widths))
                return self.node("Concat<axis=2>", x, other), width + self.widths[other]
            case 7 if width > 2:
                first = self.pick(range(1, width - 1))
                return self.node("Split<axis=2>", x, [first, width - first], outputs=2)[
                    1
                ], width - first
            case 8 if width > 3:
                start, step = self.pick([0, 1]), self.pick([1, 2])
                end = self.pick([-1, 999])
                taken = len(range(width)[start:end:step])
                return self.node("Slice", x, [start], [end], [2], [step]), taken
            case 9:
                kind = self.pick(
                    ["Softmax<axis=2>", "Softmax<axis=3>", "Transpose<perm=[0,1,3,2]>"]
                )
                return self.unfold(self.node(kind, self.fold(x, parts, width)), width), width
            case 10:
                folded = self.node("Mul", self.fold(x, parts, width), (parts, width // parts))
                axis = self.pick([2, 3])
                summed = self.node(f"ReduceMean<axes=[{axis}], keepdims=0>", folded)
                return summed, width // parts if axis == 2 else parts
            case 11:
                q, k, v = (self.fold(one, parts, width) for one in (x, self.like(x), self.like(x)))
                q, v = (self.node("Transpose<perm=[0,2,1,3]>", one) for one in (q, v))
                scores = self.node("MatMul", q, self.node("Transpose<perm=[0,2,3,1]>", k))
                mixed = self.node("MatMul", self.node("Softmax", scores), v)
                return self.unfold(self.node("Transpose<perm=[0,2,1,3]>", mixed), width), width
            case 12:
                first = self.node("Transpose<perm=[0,2,1]>", x)
                kind, shape = f"Conv<group={parts}, pads=[1,1]>", (2 * parts, width // parts, 3)
                if parts == 1:
                    shape = (new, width, 3)
                return self.node("Transpose<perm=[0,2,1]>", self.node(kind, first, shape)), shape[0]
            case 13:
                rows = self.node("Gemm", self.node("Reshape", x, [-1, width]), (width, new), (new,))
                shape = self.node("Concat<axis=0>", self.node("Shape<end=2>", x), [new])
                return self.node("Reshape", rows, shape), new
            case 14:
                return self.node("Tile", x, [1, 1, 2]), 2 * width
        return self.node(f"Softmax<axis={self.pick([1, 1, 2])}>", x), width

    def model(self, first_token):
        x = "x"
        for _ in range(self.pick(range(4, 14))):
            x, width = self.step(self.pick([x, x, x, *list(self.widths)[-2:]]))
            self.widths[x] = width
        y = self.linear(x, 3)
        if first_token:
            y = self.node("Gather<axis=1>", y, [self.pick([0, 2, -1])])
        text = f"g (float[N, S, 6] x) => (float[N, T, 3] {y}) {{ {' '.join(self.lines)} }}"
        return build(text, **self.constants)


@pytest.mark.parametrize("start", range(0, 200, 25))
def test_cuts_equal_zeroing(start):
    sets = 0
    for seed in range(start, start + 25):
        model = Writer(seed).model(first_token=seed % 2)
        original = model.clone()
        assert narrow_sequences(model, probe(model)) == seed % 2
        assert_same(model, original)
        found, _ = find_units(model, probe(model))
        sets += len(found)
        keep = choose(found, seed % 3)
        smaller = model.clone()
        cut_units(smaller, keep)
        assert_same(smaller, zeroed(model, keep))

        for units, kept in keep.items():
            for name, axis, positions in units.constants:
                zero(model, name, axis, np.delete(positions, kept, axis=0))
        smaller = model.clone()
        cut_units(smaller, keep)
        assert_same(smaller, model)
    assert sets >= 20
