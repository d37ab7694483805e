"""Turn a NumPy function into an ONNX graph, by calling it once and recording what it does.

When a `@trace` function is called, each array argument is replaced by a `TracedTensor`, and the
function runs as ordinary Python. A traced tensor holds an *example*, which is the real array at
that point of the function, and an *expression*, which says how ONNX operators compute that array
from the graph's inputs. NumPy hands every call on such a tensor to `dispatch`. That runs the call
on the examples first, so that dtypes, promotion and errors are NumPy's own. It then asks the
function's *rule* for the result's expression, and returns both as a new traced tensor. When the
function returns, the expressions of its results are built into a model. That is cached as a
*version* of the function, and later calls with the same dtypes, ranks and non-array arguments run
it on onnxruntime without running the Python code again.

The graph must be right for other arrays than the examples. So the sizes in `x.shape` are traced
tensors too, and each traced tensor knows its *dependencies*: the input axes, and perhaps the input
values, from which it was computed. They decide what happens when Python needs a real number, as
in `range(x.shape[1])` or `if x.sum() > 0`. A number that depends only on sizes is taken from the
example, and those axes are then *fixed*: this version serves only inputs of the same size there.
One that depends on values or on the batch axis is *refused* with a `UserError`, like anything else
that the graph could not reproduce.

The modules, in the order in which a call passes through them:

- `function`: `trace`, and the callable that it returns, with its cache of versions.
- `signature`: the input types that `@trace(signature=...)` declares.
- `arguments`: which arguments become graph inputs, and which are built into the graph.
- `compiling`: one run of the function on traced tensors, which gives a version.
- `rebind`, `proxies`: catching the calls that NumPy does not hand over, such as `np.arange(n)`.
- `tensor`, `value`: the traced tensor's NumPy interface, and the state behind it.
- `dispatch`, `registry`: tracing one NumPy call, and the table of rules.
- `rules`: a rule for each supported function.
- `kernels`, `workarounds`: the ONNX operators in which rules are written.
- `versions`: building a version's model, and choosing a version to export.
- `refusals`: the error for what cannot be traced.
"""
