"""Tables that Rikai wrote, and the "rikai" data source."""

__all__: list[str] = []
