"""Post-training quantisation: store a layer's weights in int8 or float16, and compute in int8.

An integer `q` stands for the real value `(q - zero_point) * scale`. Weights become int8, with a
scale for each output channel and a zero point of 0. Activations become uint8, with one scale and
zero point for a whole tensor, which *calibration* finds by running rows through the model. The
result is standard ONNX in QDQ form: float operators between QuantizeLinear and DequantizeLinear
nodes, which onnxruntime fuses into integer kernels. Each layer is offered several formats, with a
loss that is predicted from the variance of its rounding errors, so a sensitive one can stay float.

Three published methods reduce the error. GPTQ rounds the weights of one input after another, and
lets the later ones make up for the errors so far. The other two help where one scale must serve
channels of very different sizes. SmoothQuant divides a layer's large input channels by factors that
its weights take up. Cross-layer equalisation does the like between convolutions, where the layer
before can absorb the division.

- `technique` offers each layer the `formats`. Their `losses` follow from its `surroundings` and
  from `noise`, which also has SmoothQuant for matrices.
- `equalisation` rewrites the float model before anything is measured.
- `conversion` applies the chosen formats. It has `regions` choose the tensors that stay in 8 bits,
  and `calibration` find their parameters and round the weights.
- `channel_groups` finds the tensors whose channels get `divisors`.
- `gating` recognises hard-swish, SiLU, GELU and squeeze-and-excitation, and `choices` finds the
  operators that turn a small error into a large one.
- `activations`, `rounding` and `gptq` have the arithmetic.
- `qdq`, `matrices`, `gelu` and `weight_only` write the nodes.
"""
