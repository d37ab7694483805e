"""The definition of each metric: what a row contributes, and how the value follows from that."""
