"""Decide which rows an epoch has, in what order, which process reads each, and how to resume."""
