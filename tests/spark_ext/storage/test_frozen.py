"""Tables that a release wrote must open in every later one. Never write these samples again."""

import pytest
from pyspark.sql import Row

from ndspark.spark_ext import Box2d, Box3d, Image, Mask, Point, Segment, Video, array, read_table
from tests.conftest import NEEDS_DELTA
from tests.servers import ROOT


def expected():
    return [
        Row(
            id=i,
            part=f"0{i}",
            array=array([[i, 1.5]], "f4"),
            image=Image(b"bytes" if i else "s3://bucket/a.png"),
            objects=[Row(box=Box2d(0, 1, 2, 3.5), mask=Mask([[0, 1], [i, 1]]))],
            polygon=Mask.from_polygons([[0, 0, 4, 0, 4, 3]], 4, 5),
            solid=Box3d(Point(1, 2, 3), 4, 5, 6, 0.5),
            point=Point(7, 8, 9),
            video=Video("s3://bucket/a.mp4"),
            segment=Segment(2, 9),
        )
        for i in range(2)
    ]


@pytest.mark.parametrize(
    "name", ["v1_parquet", pytest.param("v1_delta", marks=NEEDS_DELTA), "v1_bare_parquet"]
)
def test_a_frozen_table_opens(spark, name):
    found = read_table(spark, ROOT / "tests" / "frozen" / name).orderBy("id").collect()
    for row, known in zip(found, expected(), strict=True):
        assert (row.array.dtype, row.array.tolist()) == ("float32", known.array.tolist())
        assert row.asDict() | {"array": None} == known.asDict() | {"array": None}
