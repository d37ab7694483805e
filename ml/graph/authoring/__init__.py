"""Write a model as nested calls of ONNX operators.

`expression` holds such calls as plain objects, and `builder` turns them into an ONNX model.
`operators` is the public `op`, with which a user writes expressions by hand. The tracer in
`ndspark.ml.graph.tracing` makes the same expressions from NumPy code.
"""
