"""Box, vector and padding arithmetic that the column functions, loaders and metrics share.

These modules take NumPy arrays and return NumPy arrays. They import nothing but NumPy.
"""
