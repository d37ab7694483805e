"""The column functions for arrays, boxes, images and video, from Python and from SQL."""

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image as PIL
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

import ndspark as nd
from ndspark.spark_ext import Box2d, Box2dType, Image, ImageType, Segment, UserError, Video, view
from ndspark.spark_ext import functions as N
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.functions import _images
from ndspark.spark_ext.numeric.boxes import iou
from tests.spark_ext.media import noise, write_video
from tests.spark_ext.numeric.test_boxes import random_boxes

RGB = noise(6, 8, 3)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture
def table(spark, tmp_path):
    """Pass rows through a table's files, and name the result `t` in SQL."""

    def make(rows, names):
        nd.write_table(spark.createDataFrame(rows, names).coalesce(1), tmp_path / "t")
        df = nd.read_table(spark, tmp_path / "t")
        df.createOrReplaceTempView("t")
        return df

    return make


def test_every_function_is_registered_for_sql(spark):
    registered = {row[0].rpartition(".")[2] for row in spark.sql("SHOW USER FUNCTIONS").collect()}
    assert registered >= set(N.__all__) - {"batch_udf"}


def test_a_second_session_can_be_prepared(spark):
    nd.register(other := spark.newSession())
    assert other.sql("SELECT area(box2d(0, 0, 2, 3))").first()[0] == 6


def test_boxes_in_python_and_sql_agree_with_the_class(spark, table, capsys):
    numbers = [*np.random.default_rng(0).uniform(0, 9, (40, 4)).tolist(), [1.0, 1.0, 0.0, 0.0]]
    boxes = [Box2d.from_top_left(*row) for row in numbers]
    others = [*boxes[1:-1], boxes[0], boxes[-1]]
    df = table([*zip(numbers, boxes, others, strict=True), (None, None, boxes[0])], ["n", "a", "b"])
    expected = [
        (a, Box2d.from_center(*n), Box2d(0, 0, n[2], 2), a.area, a.iou(b))
        for n, a, b in zip(numbers, boxes, others, strict=True)
    ] + [(None,) * 5]
    made = N.box2d_from_top_left("n"), N.box2d_from_center("n"), N.box2d(0, 0, df.n[2], 2)
    native = df.select(*made, N.area("a"), N.iou("a", "b"))
    assert native.collect() == expected
    native.explain()
    assert "EvalPython" not in capsys.readouterr().out
    query = "SELECT box2d_from_top_left(n), box2d_from_center(n), box2d(0, 0, n[2], 2), area(a), "
    assert spark.sql(query + "iou(a, b) FROM t").collect() == expected
    assert spark.sql(query + "iou(a, b) FROM {t}", t=nd.to_structs(df)).collect() == expected


def test_iou_in_the_jvm_agrees_with_numpy(spark):
    first, second = random_boxes(300) / 3, random_boxes(300, seed=1) / 3
    rows = [(Box2d(*a), Box2d(*b)) for a, b in zip(first, second, strict=True)]
    df = spark.createDataFrame(rows, ["a", "b"])
    native, in_sql = zip(*df.select(N.iou("a", "b"), F.expr("iou(a, b)")).collect(), strict=True)
    assert list(native) == list(in_sql) == iou(first, second).tolist()


def test_box_functions_work_within_lists(spark):
    df = spark.sql("SELECT array(array(0, 0, 1, 1), array(1, 1, 2, 3)) AS coco")
    boxes = F.transform("coco", lambda numbers: N.box2d_from_top_left(numbers))
    large = F.filter(boxes, lambda box: N.area(box) > 1)
    overlaps = F.transform(boxes, lambda box: N.iou(box, Box2d(0, 0, 2, 2)))
    assert df.select(large, overlaps).first() == ([Box2d(1, 1, 3, 4)], [1 / 4, 1 / 9])


def test_array_functions_on_mixed_rows(spark, table):
    arrays = [noise(2, 3), np.float32([[1.5], [2]]), noise(2, 3, seed=1), np.zeros((2, 0), "int16")]
    df = table([(view(array),) for array in arrays] + [(None,)], ["x"])
    python = df.select(
        *(N.shape("x"), N.dtype("x"), N.reshape("x", [-1]), N.astype("x", np.float16)),
        *(N.to_spark_array("x"), N.to_vector("x"), N.from_vector(N.to_vector("x"))),
        N.from_spark_array(N.to_spark_array("x", "float32", ndim=2)),
    )
    sql = spark.sql(
        "SELECT shape(x), dtype(x), reshape(x, array(-1)), astype(x, 'float16'), to_spark_array(x),"
        "to_vector(x), from_vector(to_vector(x)), reshape(from_spark_array(to_spark_array(x), "
        "'float32'), shape(x)) FROM t"
    )
    for result in (python, sql):
        assert result.schema[5].dataType == VectorUDT()
        *rows, null = result.collect()
        assert null == (None,) * 8
        for row, array in zip(rows, arrays, strict=True):
            flat = array.ravel().astype(float)
            assert row[:2] == (list(array.shape), array.dtype.name)
            assert row[4:6] == (flat.tolist(), Vectors.dense(flat))
            same(row[2], array.ravel())
            same(row[3], array.astype(np.float16))
            same(row[6], flat)
            same(row[7], array.astype(np.float32))


def test_sparse_vectors_and_sql_literals_become_arrays(spark):
    df = spark.createDataFrame([(Vectors.sparse(3, {1: 2.0}),)], ["v"]).coalesce(1)
    literals = (F.expr(f"array({text})") for text in ("1.5, 2", "array(1), array(2)", "true"))
    row = df.select(N.from_vector("v"), *map(N.from_spark_array, literals)).first()
    expected = np.float64([0, 2, 0]), np.float64([1.5, 2]), np.int32([[1], [2]]), np.bool([True])
    for found, array in zip(row, expected, strict=True):
        same(found, array)


def test_image_functions(spark, table, tmp_path):
    image, box = Image.from_array(RGB, tmp_path / "a.png"), Box2d(1, 2, 4, 6)
    values = image, image.uri, image.to_bytes(), view(RGB), box, [box, None, Box2d(0, 0, 1, 1)]
    df = table([values, (None,) * 6], ["image", "uri", "bytes", "x", "box", "boxes"])
    row, null = df.select(
        *(N.to_image("uri"), N.to_image("bytes"), N.crop("image", box), N.crops("image", "boxes")),
        *(N.numpy_to_image("x", format="jpg"), N.numpy_to_image("x", tmp_path / "b.bmp")),
        *(N.image_copy("image", f"{tmp_path}/copies"), N.image_to_numpy("image", "L")),
    ).collect()
    assert null == (None,) * 8
    assert row[:2] == (image, image.to_embedded())
    same(row[2].to_numpy(), RGB[2:6, 1:4])
    assert row[3] == [row[2], None, Image.from_array(RGB[:1, :1])]
    assert row[4].data[:2] == b"\xff\xd8"
    same(PIL.open(tmp_path / "b.bmp"), RGB)
    assert row[5] == Image(tmp_path / "b.bmp")
    assert [row[6]] == [Image(path) for path in (tmp_path / "copies").glob("*.png")]
    assert row[6].to_bytes() == image.to_bytes()
    same(row[7][:, :, 0], np.asarray(PIL.fromarray(RGB).convert("L")))
    found = spark.sql("SELECT image_to_numpy(resize(crop(image, box), 2, 5)) FROM t").first()[0]
    same(found, np.asarray(PIL.fromarray(RGB[2:6, 1:4]).resize((2, 5))))


def test_a_copy_can_be_repeated_but_never_replaces_another_image(tmp_path):
    first, second, uri = Image.from_array(RGB), Image.from_array(~RGB), f"{tmp_path}/a.png"
    assert _images.store_image(first, uri) == _images.store_image(first, uri)
    with pytest.raises(UserError, match="already holds another image"):
        _images.store_image(second, uri)
    with pytest.raises(UserError, match="relative"):
        _images.store_image(second, "out/a.png")
    assert Image(uri).to_embedded() == first


def test_small_rows_that_decode_large_leave_in_bounded_batches():
    files = pa.array([Image.from_array(np.zeros((1500, 1500), np.uint8)).data] * 7)
    assert [len(piece) for piece in _images._image_to_numpy.function(files)] == [3, 3, 1]


def test_video_functions(spark, table, tmp_path):
    frames = write_video(path := tmp_path / "a.mkv")
    df = table([(Video(path), Segment(10, 20))], ["video", "segment"])
    row = df.select(
        N.video_metadata("video"),
        N.video_to_images("video", tmp_path / "frames", Segment(2), 5, 3, "bmp"),
        F.expr("video_to_images(video, NULL, segment, 4)"),
        N.spectrogram_image("video", segment="segment", size=40),
    ).first()
    assert row[0].asDict() == Video(path).metadata()
    assert [image.uri[-10:] for image in row[1]] == ["000002.bmp", "000007.bmp", "000012.bmp"]
    same([image.to_numpy() for image in row[1]], frames[2:13:5])
    same([image.to_numpy() for image in row[2]], frames[10::4])
    assert set(row[3].to_numpy("L")[::-1, :, 0].argmax(axis=0)) == {30}


def test_a_batch_function_gets_stacks_and_rows_keep_their_order(spark, table):
    arrays = [noise(4, 5), noise(2, 2), None, noise(4, 5, seed=1), noise(2, 2).astype(float)]
    df = table([(n, None if a is None else view(a)) for n, a in enumerate(arrays)], ["n", "x"])

    @N.batch_udf
    def scaled(x, n):
        return x * n[:, None, None]

    @N.batch_udf("struct<total: double, stacked: int, first: array<float>>")
    def facts(x):
        return {"total": x.sum(axis=(1, 2)), "stacked": [len(x)] * len(x), "first": x[:, 0]}

    spark.udf.register("facts", facts)
    rows = df.select(scaled("x", "n"), F.expr("facts(x)")).collect()
    assert rows[2] == (None, None)
    for n, stacked in {0: 2, 1: 1, 3: 2, 4: 1}.items():
        same(rows[n][0], arrays[n] * np.int64(n))
        assert rows[n][1] == (arrays[n].sum(), stacked, arrays[n][0].tolist())


def test_a_batch_function_takes_and_returns_semantic_types(table):
    lists = [[Box2d(1, 2, 3, 4)] * (n % 3) for n in range(1, 41)]
    df = table([(Image.from_array(RGB + n), boxes) for n, boxes in enumerate(lists)], ["i", "b"])
    flipped = N.batch_udf(ImageType())(lambda images: images[:, :, ::-1])
    doubled = N.batch_udf(returns=T.ArrayType(Box2dType()))(lambda boxes: boxes * 2)
    for n, row in enumerate(df.select(flipped("i"), doubled("b")).collect()):
        same(row[0].to_numpy(), (RGB + n)[:, ::-1])
        assert row[1] == [Box2d(2, 4, 6, 8)] * len(lists[n])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("box2d(3, 0, 1, 1)", "negative size"),
        ("box2d(array(1, 2, 3))", "four numbers"),
        ("area(id)", "of type int64, expected box2d"),
        ("reshape(from_spark_array(array(1, 2)), array(3))", r"of \(2,\) to \(3,\)"),
        ("astype(from_spark_array(array(1)), 'flaot32')", "Did you mean 'float32'"),
        ("from_spark_array(array(array(1), array(1, 2)))", "ragged"),
        ("from_spark_array(array(1, NULL))", "holds a null"),
        ("image_to_numpy('/absent.png')", "/absent.png does not exist"),
        ("resize('/a.png', 2)", "missing a required argument: 'height'"),
    ],
)
def test_mistakes_in_sql_are_explained(spark, expression, message):
    with pytest.raises(UserError, match=message), explain_spark_errors():
        spark.range(0, 1, numPartitions=1).selectExpr(expression).collect()


def test_mistakes_in_python_are_explained(spark):
    df = spark.range(0, 3, numPartitions=1)
    with pytest.raises(UserError, match="for 3 rows"), explain_spark_errors():
        df.select(N.batch_udf("long")(lambda x: x.sum())("id")).collect()
    with pytest.raises(Exception, match="is no box"):
        df.select(N.box2d("id", 0, 1, 1)).collect()
    with pytest.raises(Exception, match="four numbers"):
        df.select(N.box2d(F.array(*["id"] * 5))).collect()
