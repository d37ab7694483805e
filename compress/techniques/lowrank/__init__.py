"""Low-rank factorisation: replace a layer with two or three thinner layers that run in a row.

A weight matrix of shape `(outputs, inputs)` is close to the product of an `(outputs, rank)` and a
`(rank, inputs)` matrix, and the singular value decomposition (SVD) finds the best such pair. A
convolution's weight has more axes, so it can also be split in other ways. The Tucker decomposition
narrows the input channels, the output channels or both around a smaller kernel. The canonical
polyadic (CP) decomposition puts a depthwise kernel between two pointwise layers. The spatial split
turns a k×k kernel into a 1×k and a k×1 one. No method wins everywhere, so all are offered.

The factors should reproduce the layer's outputs on real rows, and not its weights. So the weight is
first *whitened*: multiplied by roots of its inputs' covariance and of its outputs' influence on the
model's result, after which plain squared error measures what the model loses. The SVD is then
exact. The other methods start from SVDs, and are refined by L-BFGS with the steps of alternating
least squares (ALS) as its preconditioner. With no rows, variational Bayes matrix factorisation
(VBMF) chooses the ranks from the weights alone.

Arrays have a first axis for a convolution's groups. A *tap* is one position of a kernel, and a
*patch* is all the inputs from which one position of the output is computed: `taps * inputs` values.

- `technique` finds the layers and offers their candidates, and `nodes` writes the factors as ONNX.
- `factorisations` has the shapes of each method's factors.
- `whitened_layer` changes a weight's coordinates and back, with the help of `whitening`.
- `decomposition` fits factors, with the help of `objective`, `filters` and `lbfgs`.
- `estimates` predicts the error of every rank from a few fits, and `vbmf` does without rows.
"""
