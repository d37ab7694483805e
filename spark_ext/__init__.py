"""Arrays, images and boxes as Spark columns, and tables that hold them."""

from spark_ext.arrays import NDArrayType, array, empty, view
from spark_ext.errors import UserError
from spark_ext.kinds import ToNumpy
from spark_ext.sessions import register, session
from spark_ext.tables import read_table, write_table

__all__ = [
    "NDArrayType",
    "ToNumpy",
    "UserError",
    "array",
    "empty",
    "read_table",
    "register",
    "session",
    "view",
    "write_table",
]
