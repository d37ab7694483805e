"""Merge similar tokens as they pass through a transformer, so that later layers compute fewer.

A merge follows a block's attention. It keeps the tokens that are important and unlike any more
important one, and averages each other token into the kept one that it resembles most. A token's
*size* is the number of the original tokens that it stands for. Later attention adds the logarithm
of a key's size to its scores, and so treats it as that many equal tokens (Bolya et al., 2023).
After the last block, each original token takes the state of the token that it went into. Whatever
pools or reads the tokens therefore stays as it was. Where attention has a position bias, a merged
token has the position of the token that was kept.

- `attention` finds attention in its several forms, and `following` follows tokens through a node.
- `stacks` finds the run of blocks through which tokens can pass in any number and order.
  `pooling` makes sure that no output needs each of them.
- `checking` runs the network to find its padding, and to confirm that it was read correctly.
- `merging` writes the nodes of a merge, and `rewriting` fits them into a network.
- `shortcuts` lets short rows pass by the merges.
- `losses` measures what each site would lose.
"""
