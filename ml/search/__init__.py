"""`nearest`: exact nearest neighbours among the vectors of a table, found on the executors.

`joining` reads each table once, as a `sides.Side`. It sends one side to the tasks, a piece at a
time, and the other side streams past that piece. So no task holds more than a piece and a block.

In a task, `decoding` turns Arrow's batches into blocks of vectors, `spark_ext.numeric.neighbours`
searches each block, and `results` keeps every query's best. `tasks` puts those steps together.
"""

__all__: list[str] = []
