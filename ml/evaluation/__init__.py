"""What `evaluate` and `compare` share: one model or two over a DataFrame, and what came of it."""
