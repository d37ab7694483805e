"""Run the teacher once on the training rows, and store its outputs for any number of students."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.analysis.cache import hash_values
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.data.rows import Chunk
from ndspark.compress.execution.broadcast import LocalBroadcast
from ndspark.compress.execution.training import TrainingRows, TrainingRowsRequest
from ndspark.compress.recover.distill import states, views
from ndspark.compress.recover.distill.backend import LocalBackend
from ndspark.compress.recover.distill.lessons import Teacher, TeacherOutputs
from ndspark.compress.recover.distill.polling import polling
from ndspark.compress.recover.distill.setup import TrainingSetup
from ndspark.compress.recover.distill.targets import Targets
from ndspark.spark_ext import files

# Raise this when a change to the stored outputs or to training outdates those in a cache.
_VERSION = 1

# A step takes 64 rows. If that would mean more than about 2,000 steps, steps grow instead.
_STEP_ROWS, _STEPS = 64, 2000

# Up to 8 passes over the rows, each has its own augmented view. Beyond that, two passes share one.
_OWN_VIEWS, _MOST_VIEWS = 8, 32

_MOST_HELD_OUT_ROWS = 2048
_MOST_TASK_ROWS, _MOST_TASK_BYTES = 2048, 2**26


@dataclass(frozen=True)
class TrainingData:
    """The teacher's stored outputs, and how training goes through them."""

    targets: Targets
    training: TeacherOutputs
    held_out: TeacherOutputs
    distinct_rows: int
    held_out_rows: int
    views: int  # how many augmented forms each row has
    batches: int  # in one pass over the rows
    batches_per_step: int


def run_teacher(setup: TrainingSetup, influences: Mapping[str, Influence]) -> TrainingData:
    """Store the teacher's outputs for the training rows, unless the cache has them already."""
    workspace, sizes = setup.workspace, setup.workspace.row_counts
    setup.progress("Answering", 0, 1)
    held_out_places = range(sizes.fit, sizes.fit + sizes.held_out)
    request = TrainingRowsRequest(setup.rows, held_out_places, workspace.seed, setup.is_resumable)
    rows = setup.backend.select_rows(setup.feeder, request)
    distinct_rows = rows.distinct_rows
    targets = _choose_targets(setup, influences)

    step_rows = max(_STEP_ROWS, 2 ** int(math.log2(setup.rows / _STEPS)))
    batch_rows = min(step_rows // 2, 2 * sizes.batch)
    view_count = _count_views(setup, distinct_rows)
    # The feeder batches texts by their tokens (None), and some exports take only one row (1).
    batch_size = workspace.rows.chunks[0].batch_size
    if batch_size is not None and batch_size > 1:
        batch_size = batch_rows
    is_local = isinstance(setup.backend, LocalBackend)
    network = LocalBroadcast(setup.network) if is_local else workspace.network
    teacher = Teacher(
        network, setup.feeder, targets, batch_size, batch_rows, view_count, workspace.seed
    )
    held_out = _store_held_out(setup, teacher)

    tasks = _count_tasks(setup, distinct_rows, view_count)
    directions = digest_arrays({state.tensor: state.directions for state in targets.states})
    key = [_VERSION, rows.fingerprint, distinct_rows, tasks, batch_size, batch_rows, view_count]
    folder = _store(
        setup, teacher, rows, setup.cache.entry_name("lessons", "", *key, directions), tasks
    )
    training = TeacherOutputs(folder, view_count)
    return TrainingData(
        targets,
        training,
        held_out,
        distinct_rows,
        held_out_rows=min(setup.held_out.count, _MOST_HELD_OUT_ROWS),
        views=view_count,
        batches=len(training),
        batches_per_step=step_rows // batch_rows,
    )


def digest_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a hash of these arrays and their names."""
    hashes = [
        hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()
        for array in arrays.values()
    ]
    return hash_values(*arrays, *hashes)


def _choose_targets(setup: TrainingSetup, influences: Mapping[str, Influence]) -> Targets:
    """Match the scored tensors, and the hidden states at the end of each block."""
    layers = states.ending_blocks(setup.network, setup.scored)
    if not layers:
        return Targets(setup.workspace.scored_tensors)
    known = {layer.name: influences[layer.name] for layer in layers if layer.name in influences}
    hidden = setup.runner.run(functools.partial(states.measure, setup.workspace, layers, known))
    return Targets(setup.workspace.scored_tensors, hidden)


def _count_views(setup: TrainingSetup, distinct_rows: int) -> int:
    if not views.varies(setup.row):
        return 1
    passes = round(setup.rows / distinct_rows)
    return min(max(min(passes, _OWN_VIEWS), passes // 2, 1), _MOST_VIEWS)


def _count_tasks(setup: TrainingSetup, distinct_rows: int, view_count: int) -> int:
    """Return how many tasks share the rows, so that each has bounded work and memory."""
    row_bytes = sum(array.nbytes for array in setup.row.values())
    task_rows = min(
        _MOST_TASK_ROWS // min(view_count, 4),
        16 * setup.workspace.row_counts.chunk,
        _MOST_TASK_BYTES // max(row_bytes, 1),
    )
    return math.ceil(distinct_rows / max(task_rows, 1))


def _store(
    setup: TrainingSetup, teacher: Teacher, rows: TrainingRows, name: str, tasks: int
) -> str:
    """Have each task write one file into a folder of this name, and return the folder."""
    folder, timings = files.join(str(setup.cache.folder), name), setup.runner.timings
    if not setup.cache.get(f"{name}.json"):  # This entry marks the folder as complete.
        count_files = functools.partial(_count_files, folder)
        with (
            polling(count_files, lambda done: setup.progress("Answering", done, tasks)),
            timings.waiting(),
        ):
            seconds = rows.run_on_parts(functools.partial(teacher.write, folder), tasks)
        timings.record_round(seconds, setup.runner.parallelism)
        setup.cache.put(f"{name}.json", True)
    setup.progress("Answering", tasks, tasks)
    return folder


def _store_held_out(setup: TrainingSetup, teacher: Teacher) -> TeacherOutputs:
    """Store the teacher's outputs for the held-out rows, without views or hidden states."""
    workspace = setup.workspace
    teacher = replace(
        teacher, network=workspace.network, targets=Targets(workspace.scored_tensors), views=1
    )
    chunks = setup.held_out.chunks[: max(_MOST_HELD_OUT_ROWS // workspace.row_counts.chunk, 1)]
    contents = setup.runner.run_all(
        [functools.partial(_file_of, teacher, index, chunk) for index, chunk in enumerate(chunks)]
    )
    name = f"held-{hashlib.sha256(b''.join(contents)).hexdigest()[:40]}"
    folder = files.join(str(setup.cache.folder), name)
    for index, content in enumerate(contents):
        path = files.join(folder, f"{index}.parquet")
        if not files.exists(path):
            files.write_bytes(path, content)
    return TeacherOutputs(folder)


def _file_of(teacher: Teacher, index: int, chunk: Chunk) -> bytes:
    return teacher.file(index, chunk.cells.open())


def _count_files(folder: str) -> int:
    if not files.exists(folder):
        return 0
    return sum(name.endswith(".parquet") for name in files.children(folder))
