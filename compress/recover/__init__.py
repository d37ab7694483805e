"""Recover the accuracy that compression lost.

`refit` solves each layer's weights by least squares, and needs no training. `distill` then trains
the whole network, if the user asks for that.
"""
