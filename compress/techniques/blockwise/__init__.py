"""Blockwise quantisation: store matrices and embedding tables in 4 or 8 bits, for language models.

Sixteen levels are too few for a whole row of weights to share one scale. So each *block* of 32
neighbouring inputs of one output has its own scale and zero point. onnxruntime's MatMulNBits
multiplies by weights in this format, and a table's look-ups unpack the same bytes.

Three things reduce the error. As in activation-aware weight quantisation (AWQ), each input's column
is first rescaled, so that the weights of large inputs are rounded more finely. GPTQ then rounds the
columns in turn, and lets the later ones make up for the errors so far. And the layers are rounded
in running order, each on the outputs of the rounded layers before it, so it corrects for them too.

The technique extends the one in `quantize`, and replaces it when int4 is asked for. So a layer may
still take any of that one's formats, and convolutions do.

- `technique` offers the two formats.
- `sequential` rounds a network's layers in order.
- `rounding` and `covariance` have the arithmetic.
- `nodes` packs the integers into bytes, and writes the nodes that read them.
"""
