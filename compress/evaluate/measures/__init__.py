"""Estimate, without labels, how many points a model loses on each of the reference's outputs.

`base` has the interface, and `choosing` gives each output the measures that suit it: `classes` for
answers that are chosen by their scores, `values` for numbers, and `objects` for unordered sets.
"""
