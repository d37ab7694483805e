"""The stages of a compression job. Each takes values and returns a value.

`pipeline.py` calls them in order: load, sample, analyse, plan, fit, distil, verify and report.
"""
