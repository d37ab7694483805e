"""A trial run of a graph with no data and no weights, which follows the rows of a batch through it.

Running a model cannot show that its rows are independent, since an effect may need a rare row. So
`walk.run_trial` gives the inputs trial sizes, and goes through the nodes in order:

1. `shapes` finds each value's shape, and computes small constants, such as a Reshape's target.
   `nonstandard` does that for the operators that ONNX's shape inference does not know.
2. `rules` says on which axis of a node's results the rows come out, if they stay apart.
   `row_numbers` handles indexing by a row's own number, as in `x[arange(N), position]`.

Rows count as *mixed* wherever that fails, also at an operator that has no rule. A wrong "mixed"
costs only speed, since the rows then run one by one.
"""
