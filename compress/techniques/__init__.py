"""The ways to make a model cheaper. Nothing outside knows what a rank, a head or a scale is.

Each technique has a folder, whose `__init__.py` explains the method and whose `technique.py` holds
its subclass of `base.Technique`:

- `prune` removes neurons, attention heads, channels and residual branches.
- `lowrank` replaces a layer with a product of thinner ones.
- `merge_tokens` merges similar tokens as they pass through a transformer.
- `resolution` gives a convolutional network a smaller picture.
- `quantize` stores weights in int8 or float16, and computes in int8.
- `blockwise` adds weights of 4 or 8 bits with a scale for each small block.

A technique that gives the layers fewer tokens or pixels subclasses `positions.PositionTechnique`.

`choosing` selects the techniques that the user's `options` call for, and `applying` builds the
model that a plan describes.
"""

from ndspark.compress.techniques.base import Technique
from ndspark.compress.techniques.blockwise.technique import QuantiseInBlocks
from ndspark.compress.techniques.lowrank.technique import Factorise
from ndspark.compress.techniques.merge_tokens.technique import MergeTokens
from ndspark.compress.techniques.prune.technique import Prune
from ndspark.compress.techniques.quantize.technique import Quantise
from ndspark.compress.techniques.resolution.technique import Resolution

TECHNIQUES: list[type[Technique]] = [  # in the order in which they are applied
    Prune,
    Factorise,
    Resolution,
    Quantise,
    QuantiseInBlocks,
    MergeTokens,  # It finishes last, since it moves nodes into subgraphs.
]
