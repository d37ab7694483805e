"""Give TensorFlow dense columns in large blocks of rows, since each call to Python is slow.

It calls Python with `numpy_function`. `from_generator` would copy each block, and make malloc
slower for the whole process. But without a generator, we never learn that a pass was abandoned. So
a new pass closes all other iterators, and one that is still in use reopens where it was.
"""

import weakref
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from ndspark.ml.tf import specs
from ndspark.ml.tf.passes import DatasetPass, PassSchedule
from ndspark.ml.tf.signature import convert_batch

without_autograph = tf.autograph.experimental.do_not_convert

_Block = list[np.ndarray]  # the tensors of the signature, flattened


class _BlockReader:
    """The Python side of a dataset. A request is the two fields of a `DatasetPass`, and a row.

    Blocks start at multiples of `block_rows`, and at the row that makes a pass more than a peek.
    So that row is asked for only when it is needed.
    """

    def __init__(self, schedule: PassSchedule, signature: dict, block_rows: int) -> None:
        self._schedule = schedule
        self._signature = signature
        self._block_rows = block_rows
        # Each is listed under its pass and the row at which its next block starts.
        self.open_iterators: dict[tuple[DatasetPass, int], Iterator[_Block]] = {}

    def begin_pass(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the requests of a new pass: for its blocks, and for any batch after those."""
        self.open_iterators.clear()
        begun = self._schedule.begin_pass()
        in_blocks, last_batch = self._schedule.positions(begun)
        starts = np.arange(0, len(in_blocks), self._block_rows)
        starts = np.union1d(starts, self._schedule.first_row_that_counts)
        requests = np.empty((len(starts), 3), np.int64)
        requests[:, :2], requests[:, 2] = begun, starts
        return requests[starts < len(in_blocks)], requests[: 1 if last_batch else 0]

    def read_block(self, request: np.ndarray) -> _Block:
        *fields, start = request.tolist()
        begun = DatasetPass(*fields)
        positions, _ = self._schedule.positions(begun)
        blocks = self.open_iterators.pop((begun, start), None) or self._blocks(begun, start)
        block = next(blocks)
        stop = start + len(block[0])
        if stop < len(positions):
            self.open_iterators[begun, stop] = blocks
        self._schedule.note_progress(begun, start)
        return block

    def read_last_batch(self, request: np.ndarray) -> _Block:
        begun = DatasetPass(*request.tolist()[:2])
        _, positions = self._schedule.positions(begun)
        (batch,) = self._schedule.batches(begun, positions, len(positions))
        return tf.nest.flatten(convert_batch(self._signature, batch))

    def _blocks(self, begun: DatasetPass, first_row: int) -> Iterator[_Block]:
        positions, _ = self._schedule.positions(begun)
        start = first_row - first_row % self._block_rows
        for batch in self._schedule.batches(begun, positions[start:], self._block_rows):
            block = tf.nest.flatten(convert_batch(self._signature, batch))
            cut = self._schedule.first_row_that_counts - start
            if 0 < cut < len(block[0]):
                if start >= first_row:
                    yield [values[:cut] for values in block]
                block = [values[cut:] for values in block]
            yield block
            start += self._block_rows


def dense_dataset(
    schedule: PassSchedule, signature: dict, block_rows: int, batch_size: int | None
) -> tf.data.Dataset:
    """Return a dataset of batches, or of rows if `batch_size` is None, that are cut from blocks."""
    reader = _BlockReader(schedule, signature, block_rows)
    block_specs = [specs.dense_batch_spec(column) for column in tf.nest.flatten(signature)]
    # A longer last batch must bypass `rebatch`. Without one, it is faster outside `flat_map`.
    has_last_batch = batch_size is not None and schedule.keeps_more_in_evaluation

    def cut_up(blocks: tf.data.Dataset) -> tf.data.Dataset:
        if batch_size is None:
            return blocks.unbatch()
        return blocks if batch_size == block_rows else blocks.rebatch(batch_size)

    def read(requests: tf.Tensor, function: Callable) -> tf.data.Dataset:
        @without_autograph
        def answer(request: tf.Tensor) -> dict:
            dtypes = [spec.dtype for spec in block_specs]
            tensors = tf.nest.flatten(tf.numpy_function(function, [request], dtypes))
            for tensor, spec in zip(tensors, block_specs, strict=True):
                tensor.set_shape(spec.shape)
            return tf.nest.pack_sequence_as(signature, tensors)

        requests.set_shape([None, 3])
        return tf.data.Dataset.from_tensor_slices(requests).map(answer)

    @without_autograph
    def one_pass(_: tf.Tensor) -> tf.data.Dataset:
        for_blocks, for_last_batch = tf.numpy_function(reader.begin_pass, [], [tf.int64] * 2)
        blocks = read(for_blocks, reader.read_block)
        if not has_last_batch:
            return blocks
        return cut_up(blocks).concatenate(read(for_last_batch, reader.read_last_batch))

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # The loader reads ahead already.
    # `flat_map` over a single element calls `one_pass` once at the start of every iteration.
    dataset = tf.data.Dataset.range(1).flat_map(one_pass).with_options(options)
    # TensorFlow keeps the functions above for ever, and with them the iterators' threads.
    weakref.finalize(dataset, reader.open_iterators.clear)
    return dataset if has_last_batch else cut_up(dataset)
