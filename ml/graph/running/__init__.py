"""Open and time onnxruntime sessions, and work out how a model's outputs relate to its rows."""
