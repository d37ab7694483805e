"""The sources that `ndspark ingest` reads.

`detect` picks the class for a source, and `source` says what each class provides. The driver checks
a source first, and the executors then read it.
"""
