"""Export a model to ONNX. Only this package needs the extra `hub`.

`build` fetches the source, and finds the library that saved it. That library's module, such as
`from_transformers`, loads it as a torch model and works out its card. `trace` then turns it into
ONNX, once `rewrites` has replaced what tracing cannot follow, and `check` compares the result with
what the library gives a user. A source that is ONNX already is not traced: `foreign` gives it a
card, and the positions and the pooling that it lacks.

A model that is in memory goes to `from_object`, which works on a copy of it. It hands that to its
library's module, or else to `from_torch`, which knows it only by its preprocessor or its example.
"""
