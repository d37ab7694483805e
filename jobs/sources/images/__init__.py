"""Image data sets as tables.

A folder, a CSV file or a COCO file each gives a `listing` of its images. `source` then checks and
reads the images of any listing in the same way.
"""
