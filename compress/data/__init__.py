"""The rows of a job: where they come from, how many are needed, and how tasks get them.

A `RowSource` gives the user's rows in a random order that the seed decides. `sampling` runs the
model on the first few, to learn what a row costs, and from that how many rows each stage can
afford. One of the `splits` then divides them into rows to fit on, and held-out rows to measure on.

Rows are broadcast in chunks, still as raw cells. Each task tokenises or decodes its own chunks.
It may add `spans` of their texts, or `crops` of their pictures.
"""
