"""Structured pruning: remove whole neurons, attention heads, channels and residual branches.

A *unit* is one neuron, head or channel. Removing it takes rows from the layers that write it and
columns from the layers that read it, so the model stays dense and needs no sparse kernels.
`graph.structure` finds the groups of units and cuts them. This package decides which units go.

Units are ranked by the optimal brain surgeon (OBS) method. Once a unit is gone, the layers that
read it are refitted by least squares on the units that stay. So the cost of a unit is not its
size, but the part of its contribution that the others cannot predict, weighted by its influence on
the model's result. Removing the cheapest units again and again gives one order for each group,
and a loss for each number of units that stay. If a group lies on a residual branch and no unit
stays, the whole branch is replaced by its mean.

- `sites` decides which groups of units can be pruned, and what each layer loses with a unit.
- `ranking` has the mathematics.
- `technique` offers the candidates, and cuts the chosen ones.
"""
