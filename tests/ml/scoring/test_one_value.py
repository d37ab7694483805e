"""An output that has one value for each row is a plain column, however many axes it has."""

import numpy as np
import pytest
from pyspark.sql import types as T

from ndspark.ml.answering import output_columns
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.inference import OnnxModel, predict, register_model
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext import NDArrayType, UserError
from tests.ml.feeding.models import parsed
from tests.servers import ROOT

SCORES = [8.5, -11.25, 3.25, -0.5, 9.75]  # Their bytes sort in another order.
SUM = "(float[N,2] x) => (float[N,1] y) { y = ReduceSum(x, axes) }"


@pytest.fixture
def rows(spark):
    cells = [(i, [score, 0.0]) for i, score in enumerate(SCORES)]
    return spark.createDataFrame(cells, "id int, x array<float>").coalesce(1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SUM, T.FloatType()),
        ("(float[1,2] x) => (float[1,1] y) { y = ReduceSum(x, axes) }", T.FloatType()),
        ("(float[N,T] x) => (float[N,T] y) { y = ReduceSum(x, axes) }", T.FloatType()),
        ("(float[N,2] x) => (float[?,?] y) { y = ReduceSum(x, axes) }", T.FloatType()),
        ("(float16[N,1,1] x) => (float16[N,1,1] y) { y = Identity(x) }", T.FloatType()),
        ("(float[N,3] x) => (int64[N,1] y) { y = ArgMax<axis = 1>(x) }", T.LongType()),
        ("(float[N,1] x) => (bool[N,1] y) { y = IsNaN(x) }", T.BooleanType()),
        ("(string[N,1] x) => (string[N,1] y) { y = Identity(x) }", T.StringType()),
        ("(float[T,batch,1] x) => (float[T,batch,1] y) { y = Neg(x) }", NDArrayType()),
        ("(float[1,2] x) => (float[1,2] y) { y = Neg(x) }", NDArrayType()),
        ("(float[N,T,1] x) => (float[N,T,1] y) { y = Neg(x) }", NDArrayType()),
        ("(float[N,T] x) => (float[N,1] y) { y = Neg(x) }", NDArrayType()),
        (
            """(float[N,1,T] x) => (float[N,1,F] y)
            { y = MaxPool<kernel_shape = [200], strides = [200]>(x) }""",
            NDArrayType(),
        ),
    ],
)
def test_the_type_follows_the_sizes_that_never_change(text, expected):
    model, options = Model(parsed(text, axes=[1])), ScoringOptions()
    columns = PredictionColumns.of(model, model.make_feeder(["x"], options), None, [], options)
    assert columns.schema()["y"].dataType == expected


@pytest.mark.parametrize("stack", [np.array, list])
@pytest.mark.parametrize(
    ("values", "dtype", "data_type"),
    [
        ([0.5, -2.0], "float16", T.FloatType()),
        ([200, 3], "uint8", T.ShortType()),
        ([True, False], "bool", T.BooleanType()),
        (["é", "bc"], "object", T.StringType()),
    ],
)
def test_values_lose_their_axes(stack, values, dtype, data_type):
    cells = stack([np.full((1, 1), value, dtype) for value in values])
    assert output_columns.to_arrow(cells, data_type).to_pylist() == values
    assert output_columns.to_arrow([], data_type).to_pylist() == []
    with pytest.raises(UserError, match=r"has the shape \(2,\)"):
        output_columns.to_arrow(stack([np.array(values, dtype)]), data_type)


def test_scores_sort_as_numbers_in_python_sql_and_a_saved_stage(spark, rows, tmp_path):
    model = parsed(SUM, axes=[1])
    register_model(spark, "my score", model)
    OnnxModel(model=model).save(str(tmp_path / "stage"))
    for scored in (
        predict(rows, model),
        rows.selectExpr("`my score`(x) y"),
        OnnxModel.load(str(tmp_path / "stage")).transform(rows),
    ):
        assert [row.y for row in scored.orderBy("y").collect()] == sorted(SCORES)


def test_a_stage_that_the_release_saved_keeps_its_arrays(rows, tmp_path):
    stage = OnnxModel.load(str(ROOT / "tests" / "frozen" / "onnx_model_0.2_one_score"))
    stage.copy().save(str(tmp_path / "again"))
    scored = OnnxModel.load(str(tmp_path / "again")).transform(rows)
    assert [row.y.tolist() for row in scored.collect()] == [[score] for score in SCORES]


@pytest.mark.parametrize("name", ["hash", "Mean", "not", "DISTINCT", "+"])
def test_a_name_that_sql_has_is_refused_and_keeps_its_meaning(spark, name):
    with pytest.raises(UserError, match="built into Spark's SQL"):
        register_model(spark, name, parsed(SUM, axes=[1]))
    assert spark.sql("SELECT mean(4)").first()[0] == 4
