"""The `ndspark` command line. It exports nothing to Python programs."""

__all__: list[str] = []
