"""Load, check, describe and save a single model: its inputs, outputs, weights and operator sets.

A model's weights may be larger than protobuf allows, or than memory. Two forms avoid holding them.
An *outline* (see `weights`) serves for work on the graph alone, and a *linked* model (see `linked`)
can also be run.
"""
