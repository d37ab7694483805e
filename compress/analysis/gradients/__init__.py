"""Back-propagation through an ONNX graph, in NumPy, so that the compressor needs no torch.

onnxruntime runs the forward pass. `backward` then goes through the nodes in reverse, and applies
each operator's rule from `rules`. Only the gradients of activations are computed, never of weights.
They serve to weight errors, and not to train, so a rule may be approximate.
"""
