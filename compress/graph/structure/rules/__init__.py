"""The rule of each operator, which says how labels pass from its inputs to its output.

A rule is a function of the `LabelFlow` and a node. It sets the output's labels, ties those that the
operator mixes, and records what a cut would have to edit. Any input that it does not ask for is
protected, and so are all inputs of an operator that has no rule.
"""

from ndspark.compress.graph.structure.rules import attention, layers, layout, pointwise

RULES = {**pointwise.RULES, **layout.RULES, **layers.RULES, **attention.RULES}
