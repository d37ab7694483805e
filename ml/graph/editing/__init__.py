"""Walk, edit and upgrade ONNX graphs. The other graph packages and the compressor build on this.

`traversal` walks protobuf models. Models on onnx-ir use its own traversal, with a few additions in
`ir_nodes`, and are changed through `editor`. `upgrade` raises a model's opset.
"""
