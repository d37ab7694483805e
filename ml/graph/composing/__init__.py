"""Make one model out of several, and check or rename a model.

`compose` has the public functions. Each loads its models as `parts`, works out the `links` between
them, and has `assemble` build the result. Large tensors stay outside the graphs throughout.
"""
