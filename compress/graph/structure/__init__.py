"""Find what can be pruned from a graph, from its operators and shapes alone, and remove it.

- `find_units` finds groups of neurons, attention heads or channels, and `cut_units` removes some.
- `find_branches` finds residual branches, and `drop_branch` removes one whole.
- `narrow_sequences` stops a graph from computing tokens that no output depends on.

`flow` explains how units are found.
"""

from ndspark.compress.graph.structure.branches import ResidualBranch, drop_branch, find_branches
from ndspark.compress.graph.structure.cutting import cut_units
from ndspark.compress.graph.structure.finding import find_units
from ndspark.compress.graph.structure.narrowing import narrow_sequences
from ndspark.compress.graph.structure.units import UnitGroup

__all__ = [
    "ResidualBranch",
    "UnitGroup",
    "cut_units",
    "drop_branch",
    "find_branches",
    "find_units",
    "narrow_sequences",
]
