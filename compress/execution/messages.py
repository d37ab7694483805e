"""Carry Python values through a Spark DataFrame, from one task to another or to the driver.

The compressor uses only the DataFrame API, which Spark Connect has too. So a value is pickled, and
travels as rows that each hold a piece of the pickle. Only ndspark's own tasks write such rows.
"""

import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

RecordBatches = Iterable[pa.RecordBatch]

# `start` is the offset of a piece in its pickle, and `size` is the length of the whole pickle.
SCHEMA = "target int, key int, node int, start long, size long, piece binary"
_ARROW_SCHEMA = pa.schema(
    {
        "target": pa.int32(),
        "key": pa.int32(),
        "node": pa.int32(),
        "start": pa.int64(),
        "size": pa.int64(),
        "piece": pa.binary(),
    }
)
_PIECE_BYTES = 2**22  # The JVM's default heap copes with cells of this size.

# A key from 0 up is the number of one of an aggregation's keys, and its message is a partial sum.
# These keys mark the other kinds of message.
START = -1  # It only makes sure that its target runs, as Spark may skip a task that gets no row.
TASK_SECONDS = -2  # The number of a round of tasks, and the seconds that some of them took.
RESULT = -3  # What a task returned.
TASK_SPAN = -4  # The host of a task, and the times at which it started and ended.


class TaskMessage(NamedTuple):
    """A value, with the three numbers that say where it goes and what it is."""

    target: int  # the task of the next step that receives it
    key: int
    node: int  # the node of the aggregation's tree whose sum it is
    value: Any


def encode(
    value: Any, key: int, node: int = 0, targets: Iterable[int] = (0,)
) -> Iterator[pa.RecordBatch]:
    """Yield the rows that carry a value to each of the targets, one row in a batch."""
    pickled = memoryview(pickle.dumps(value, protocol=5))
    for target in targets:
        for start in range(0, len(pickled), _PIECE_BYTES):
            row = (target, key, node, start, len(pickled), pickled[start : start + _PIECE_BYTES])
            yield pa.record_batch([[cell] for cell in row], schema=_ARROW_SCHEMA)


def forward(message: TaskMessage) -> Iterator[pa.RecordBatch]:
    """Yield the rows that pass a message on unchanged."""
    return encode(message.value, message.key, message.node, [message.target])


def decode(batches: RecordBatches) -> Iterator[TaskMessage]:
    """Yield each message once all its pieces have arrived, which they may do in any order."""
    buffers: dict[tuple[int, int, int], bytearray] = {}
    received_bytes = Counter[tuple[int, int, int]]()
    for batch in batches:
        numbers = [column.to_pylist() for column in batch.columns[:-1]]
        for target, key, node, start, size, cell in zip(*numbers, batch["piece"], strict=True):
            address = (target, key, node)
            piece = memoryview(cell.as_buffer())
            if address not in buffers:
                buffers[address] = bytearray(size)
            buffers[address][start : start + len(piece)] = piece
            received_bytes[address] += len(piece)
            if received_bytes[address] == size:
                del received_bytes[address]
                yield TaskMessage(target, key, node, pickle.loads(buffers.pop(address)))
