"""Images, boxes, masks and video as column values. Import them from `spark_ext`."""

__all__: list[str] = []
