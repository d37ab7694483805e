"""Measure a finished model: its quality, its latency, and the int8 baseline that it must beat."""
