"""Turn loaded rows into batches of NumPy arrays."""
