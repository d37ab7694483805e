"""Turn a NumPy function into an ONNX graph by calling it on stand-ins for its arrays.

Each stand-in (`tensor`) carries an example, on which NumPy itself runs. So dtypes, promotion and
errors are NumPy's own, and a rule (`rules`) need only say how to compute the values.
"""
