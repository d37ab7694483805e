"""A cascade: a deeply cut model answers the rows that it is sure of, and the original the others.

`gate` says how sure a model is, `thresholds` finds how sure it must be, and `depths` how deeply
to cut it. `search` confirms the cheapest choice, which `building` turns into one model.
"""
