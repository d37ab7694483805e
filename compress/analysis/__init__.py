"""Measure a network on rows, to predict what each change to it would lose."""
