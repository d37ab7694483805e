"""Run a small Spark job, so that the JVM loads the classes which most tests need.

`make test` runs this through spark-submit, and has the JVM save those classes in a class-data
archive. With the archive, each of the tests' many JVMs starts in about half the time.
"""

import tempfile

from pyspark.sql import SparkSession

spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
with tempfile.TemporaryDirectory() as folder:
    spark.range(10).selectExpr("id", "string(id) AS text").write.parquet(f"{folder}/table")
    table = spark.read.parquet(f"{folder}/table")
    copied = table.mapInArrow(lambda batches: batches, table.schema)
    copied.join(table.groupBy("id").count(), "id").orderBy("text").toArrow()
spark.stop()
