"""The stages of a compression job. Each takes values and returns a value.

They run in this order: load, sample, analyse, plan, fit, distil, verify and report. `pipeline.py`
calls them, except that `search` repeats fit, distil and verify.
"""
