"""Arrow UDFs for Spark 4.0, which has none. Other code reaches these through `versions`.

Two workarounds give the behaviour of Spark 4.1:

- The function runs as a pandas UDF, whose serializer is patched to pass Arrow arrays through.
- Only a row-at-a-time Python UDF may return a UDT. So the function returns plain structs, and a
  second UDF turns those into the UDT.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC
from typing import Any

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError

# A pandas object that `_wrap_in_pandas` made keeps its Arrow array in this attribute.
_ARROW_SOURCE = "_in_arrow"


def arrow_udf(function: Callable[..., Any], returns: T.DataType | str) -> Callable[..., Column]:
    """Make a UDF of a function over Arrow arrays, or of a generator over batches of them."""
    if isinstance(returns, str) or _plain_type(returns) == returns:
        return _as_pandas_udf(function, returns)
    return TwoStepUdf(_as_pandas_udf(function, _plain_type(returns)), returns)


class TwoStepUdf:
    """A UDF that returns plain structs, followed by a UDF that turns them into `returns`.

    `spark.udf.register` sees only the first step. `chain_sql_function` adds the second to SQL.
    """

    def __init__(self, struct_udf: Any, returns: T.DataType) -> None:
        self._struct_udf = struct_udf
        self.returns = returns
        # `spark.udf.register` reads these four attributes.
        self.func = struct_udf.func
        self.returnType = struct_udf.returnType
        self.evalType = struct_udf.evalType
        self.deterministic = struct_udf.deterministic

    def __call__(self, *columns: Any) -> Column:
        return deserializing_udf(self.returns)(self._struct_udf(*columns))

    def asNondeterministic(self) -> "TwoStepUdf":
        return TwoStepUdf(self._struct_udf.asNondeterministic(), self.returns)


def deserializing_udf(data_type: T.DataType) -> Any:
    """Return a row-at-a-time UDF that turns plain structs into the UDTs of `data_type`."""
    if isinstance(data_type, T.UserDefinedType) and data_type.scalaUDT():
        # Only MLlib's VectorUDT has a Scala class. ndspark declares it with a light stand-in, which
        # cannot deserialize, so load the real class that the stand-in names.
        data_type = T.UserDefinedType.fromJson(data_type.jsonValue())

    def restore(value: Any) -> Any:
        return deserialize_udts(value, data_type)

    return F.udf(restore, data_type, useArrow=False)


def deserialize_udts(value: Any, data_type: T.DataType) -> Any:
    """Return a plain value from Spark or Arrow with each UDT's struct replaced by its object."""
    if value is None:
        return None
    if isinstance(data_type, T.UserDefinedType):
        return data_type.deserialize(deserialize_udts(value, data_type.sqlType()))
    if isinstance(data_type, T.StructType):
        children = [deserialize_udts(value[field.name], field.dataType) for field in data_type]
        return T.Row(*data_type.names)(*children)
    if isinstance(data_type, T.ArrayType):
        return [deserialize_udts(item, data_type.elementType) for item in value]
    if isinstance(data_type, T.MapType):
        pairs = value.items() if isinstance(value, dict) else value  # Arrow gives a list of pairs.
        return {
            deserialize_udts(key, data_type.keyType): deserialize_udts(item, data_type.valueType)
            for key, item in pairs
        }
    if isinstance(data_type, T.TimestampType):
        # A local time is ambiguous in the hour that repeats when daylight saving time ends.
        return value.astimezone(UTC)
    return value


def chain_sql_function(spark: Any, name: str, second_udf: Any) -> None:
    """Make the registered SQL function `name` pass its result through `second_udf`.

    The JVM keeps each function as a builder, which maps a list of argument expressions to one
    expression. The new builder is the first, then a step that puts its result in a list, and then
    the second.
    """
    jvm = spark._jvm
    registry = spark._jsparkSession.sessionState().functionRegistry()
    identifier = jvm.org.apache.spark.sql.catalyst.FunctionIdentifier(name)

    def take_builder() -> Any:
        builder = registry.lookupFunctionBuilder(identifier).get()
        registry.dropFunction(identifier)  # Spark would warn if the function were replaced.
        return builder

    first_builder = take_builder()
    spark.udf.register(name, second_udf)
    second_builder = take_builder()
    chained = first_builder.andThen(_scala_list_of_one(jvm)).andThen(second_builder)
    registry.createOrReplaceTempFunction(name, chained, "python_udf")


def _scala_list_of_one(jvm: Any) -> Any:
    """Return the Scala function `x => List(x)`, made by reflection from `Nil.prepended`."""
    invoke = jvm.java.lang.invoke
    find_class = jvm.java.lang.Class.forName
    empty_list = find_class("scala.collection.immutable.Nil$").getField("MODULE$").get(None)
    list_class = find_class("scala.collection.immutable.List")
    signature = invoke.MethodType.methodType(list_class, find_class("java.lang.Object"))
    prepend = invoke.MethodHandles.publicLookup().findVirtual(list_class, "prepended", signature)
    return invoke.MethodHandleProxies.asInterfaceInstance(
        find_class("scala.Function1"), prepend.bindTo(empty_list)
    )


def _plain_type(data_type: T.DataType, in_udt: bool = False) -> T.DataType:
    """Return the type without UDTs or metadata. All that was inside a UDT becomes nullable."""
    if isinstance(data_type, T.UserDefinedType):
        return _plain_type(data_type.sqlType(), in_udt=True)
    if isinstance(data_type, T.StructType):
        fields = [
            T.StructField(field.name, _plain_type(field.dataType, in_udt), field.nullable or in_udt)
            for field in data_type
        ]
        return T.StructType(fields)
    if isinstance(data_type, T.ArrayType):
        element_type = _plain_type(data_type.elementType, in_udt)
        return T.ArrayType(element_type, data_type.containsNull or in_udt)
    if isinstance(data_type, T.MapType):
        key_type = _plain_type(data_type.keyType, in_udt)
        value_type = _plain_type(data_type.valueType, in_udt)
        return T.MapType(key_type, value_type, data_type.valueContainsNull or in_udt)
    return data_type


def _as_pandas_udf(function: Callable[..., Any], returns: T.DataType | str) -> Any:
    """Run an Arrow function as an iterator pandas UDF.

    Spark gives a UDF of that kind a Python worker and a serializer of its own, which only the UDFs
    nested in the same expression share. So patching that serializer affects no other column.
    """
    import pandas as pd

    def to_arrow(batch: Any) -> Any:
        """Convert a batch, which is a tuple of columns if the UDF has several arguments."""
        if isinstance(batch, tuple):
            return tuple(map(_unwrap_to_arrow, batch))
        return _unwrap_to_arrow(batch)

    def call(batch: Any) -> pa.Array:
        return function(*batch) if isinstance(batch, tuple) else function(batch)

    def run(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        _patch_serializer(batches)
        arrow_batches = map(to_arrow, batches)
        if inspect.isgeneratorfunction(function):
            results: Iterable[pa.Array] = function(arrow_batches)
        else:
            results = (call(batch) for batch in arrow_batches)
        yield from map(_wrap_in_pandas, results)

    run.__name__ = function.__name__
    return F.pandas_udf(run, returns)  # type: ignore[call-overload]


def _patch_serializer(batches: Iterator[Any]) -> None:
    """Have this task's serializer skip pandas, which would lose types, nulls and large integers.

    Spark may have chained a user's pandas UDF before or after ours. That one still gets pandas.
    """
    serializer, is_first_in_chain = _find_serializer(batches)
    if is_first_in_chain:
        # The serializer calls this on each Arrow column, which now stays Arrow.
        serializer.arrow_to_pandas = _unwrap_to_arrow
    create_from_pandas = functools.partial(type(serializer)._create_batch, serializer)

    def create_batch(result: tuple[Any, pa.DataType]) -> pa.RecordBatch:
        values, arrow_type = result
        if _ARROW_SOURCE not in vars(values):  # A user's pandas UDF ran last.
            return create_from_pandas(result)
        # Spark names the results of a batch "_0", "_1" and so on.
        return pa.record_batch([_unwrap_to_arrow(values).cast(arrow_type)], ["_0"])

    serializer._create_batch = create_batch


def _find_serializer(batches: Iterator[Any]) -> tuple[Any, bool]:
    """Return the worker's serializer, and whether `batches` comes straight from the JVM.

    Spark hands neither fact to a UDF, so both are read from the frames of its callers.
    """
    serializer = None
    is_first_in_chain = False
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "pyspark.worker" and frame.f_locals.get("iterator") is batches:
            is_first_in_chain = True
        elif module == "pyspark.sql.pandas.serializers" and serializer is None:
            serializer = frame.f_locals.get("self")
        frame = frame.f_back
    if serializer is None:
        raise UserError(
            "on Spark 4.0, ndspark's functions run only in a Python worker's own thread."
        )
    return serializer, is_first_in_chain


def _wrap_in_pandas(array: pa.Array) -> Any:
    """Wrap an array, without a copy, as a pandas UDF's result: a DataFrame if it holds structs."""
    import pandas as pd

    wrap = pd.arrays.ArrowExtensionArray
    if pa.types.is_struct(array.type):
        children = dict(zip(array.type.names, map(wrap, array.flatten()), strict=True))
        wrapped = pd.DataFrame(children, copy=False)
    else:
        wrapped = pd.Series(wrap(array), copy=False)
    # This marks the result as ours. It also keeps the null structs, which a DataFrame cannot hold.
    vars(wrapped)[_ARROW_SOURCE] = array
    return wrapped


def _unwrap_to_arrow(values: Any) -> pa.Array:
    """Return a DataFrame, a Series or an Arrow column as one Arrow array."""
    if hasattr(values, "columns"):
        # A user's pandas UDF may have changed the columns, so only the nulls come from `source`.
        source = vars(values).get(_ARROW_SOURCE)
        children = [_unwrap_to_arrow(values[name]) for name in values.columns]
        nulls = None if source is None else source.is_null()
        return pa.StructArray.from_arrays(children, list(values.columns), mask=nulls)
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array
