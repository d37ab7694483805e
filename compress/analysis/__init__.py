"""Predict what each change to a network would lose, without building a model for each.

The loss is the `score`: how far the outputs move from the original's. A change to one layer puts an
error into that layer's output, and two measurements say what that costs:

- How large the error is depends on the layer's inputs. `statistics` runs the rows through the
  network, and collects each layer's `moments` (mean and covariance) and `ranges`.
- How much the error matters depends on the layers after it. That is the layer's `influence`, which
  `influence_pass` measures by back-propagation, as `gradients` implements it.

`shrinkage` checks both against other rows, since a row's positions are not independent samples.

`sensitivity` shows both to each technique, which `offers` an estimated loss for each candidate. If
the model is light, `scorers` also runs a few candidates, to correct the estimates. Otherwise
`attention_runs` corrects those that mislead most. The result is a sensitivity curve for each site,
from which `plan` chooses.

The work is split by `shards` of the rows, and finished measurements are kept in the `cache`.
"""
