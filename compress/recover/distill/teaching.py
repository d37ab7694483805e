"""Run the teacher once on the training rows, and store its outputs for any number of students."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.cache import hash_values
from ndspark.compress.analysis.influence import Influence
from ndspark.compress.data.crops import image_inputs
from ndspark.compress.data.rows import Cells, Chunk
from ndspark.compress.execution.broadcast import LocalBroadcast
from ndspark.compress.execution.training import TrainingRows, TrainingRowsRequest
from ndspark.compress.recover.distill.augmentation import can_augment
from ndspark.compress.recover.distill.backend import LocalBackend
from ndspark.compress.recover.distill.hidden_states import (
    choose_hidden_states,
    measure_hidden_states,
)
from ndspark.compress.recover.distill.mirroring import mirror_error
from ndspark.compress.recover.distill.polling import polling
from ndspark.compress.recover.distill.setup import TrainingSetup
from ndspark.compress.recover.distill.targets import DistillationTargets
from ndspark.compress.recover.distill.teacher_outputs import TeacherOutputs, TeacherOutputWriter
from ndspark.spark_ext import files

# Raise this when a change to the stored outputs or to training outdates those in a cache.
_VERSION = 2
_FOLDER_PREFIX = "lessons"  # The folders of teacher outputs in released caches have this name.

# A step takes 64 rows. If that would mean more than about 2,000 steps, steps grow instead.
_STEP_ROWS, _STEPS = 64, 2000

# A short run has smaller steps, so that it has enough of them, as long as a step's rows take much
# longer than the optimiser does.
_FEWEST_STEPS, _FEWEST_STEP_ROWS, _HEAVY_STEP_MACS = 200, 16, 3e10

# With up to 8 epochs, each has its own augmentation. With more, two epochs share one, up to 32.
_UNSHARED_AUGMENTATIONS, _MOST_AUGMENTATIONS = 8, 32

# If the teacher has more MACs in a picture, two epochs always share an augmentation. A pass of such
# a teacher takes longer than it does to train a student with a smaller picture.
_HEAVY_MACS = 1e9

_MOST_HELD_OUT_ROWS = 2048

# These bound the rows of one task that runs the teacher, and the bytes of their inputs.
_MOST_TASK_ROWS, _MOST_TASK_BYTES = 2048, 2**26


@dataclass(frozen=True)
class TrainingData:
    """The teacher's stored outputs, and how training goes through them."""

    targets: DistillationTargets
    training: TeacherOutputs
    held_out: TeacherOutputs
    distinct_rows: int
    held_out_rows: int
    records: int  # in one epoch. A record is a row of the stored table, and holds about one batch.
    records_per_step: int
    mirror_error: float  # the teacher's own score on mirror images, or infinity if none are used


class _Writing(NamedTuple):
    """The rows of one table, and how their teacher's outputs are written."""

    writer: TeacherOutputWriter
    rows: TrainingRows
    tasks: int


def run_teacher(setup: TrainingSetup, influences: Mapping[str, Influence]) -> TrainingData:
    """Store the teacher's outputs for the training rows, unless the cache has them already."""
    workspace = setup.workspace
    counts = workspace.row_counts
    setup.progress("Answering", 0, 1)
    selected = _select_rows(setup)
    distinct_rows = sum(rows.distinct_rows for rows in selected)
    targets = _choose_targets(setup, influences)

    step_rows = _count_step_rows(setup)
    # A step has at least two records, so that two processes can share it.
    record_rows = min(step_rows // 2, 2 * counts.batch)
    augmentations = _count_augmentations(setup, distinct_rows)
    # The feeder batches texts by their tokens (None), and some exports take only one row (1).
    batch_size = workspace.rows.chunks[0].batch_size
    if batch_size is not None and batch_size > 1:
        batch_size = record_rows
    jobs = []
    for (backend, feeder, _), rows in zip(setup.sources, selected, strict=True):
        is_local = isinstance(backend, LocalBackend)
        network = LocalBroadcast(setup.network) if is_local else workspace.network
        writer = TeacherOutputWriter(
            network, feeder, targets, batch_size, record_rows, augmentations, workspace.seed
        )
        jobs.append(_Writing(writer, rows, _count_tasks(setup, rows.distinct_rows, augmentations)))
    held_out = _store_held_out(setup, jobs[0].writer)

    directions = digest_arrays({state.tensor: state.directions for state in targets.hidden_states})
    of_rows = [(rows.fingerprint, rows.distinct_rows, tasks) for _, rows, tasks in jobs]
    key = [_VERSION, of_rows, batch_size, record_rows, augmentations]
    name = setup.cache.entry_name(_FOLDER_PREFIX, "", *key, directions)
    training = TeacherOutputs(_store(setup, jobs, name), augmentations)
    return TrainingData(
        targets,
        training,
        held_out,
        distinct_rows,
        held_out_rows=min(setup.held_out.count, _MOST_HELD_OUT_ROWS),
        records=len(training),
        records_per_step=step_rows // record_rows,
        mirror_error=_measure_mirror_error(setup, targets, distinct_rows * augmentations),
    )


def digest_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a hash of these arrays and their names."""
    hashes = [
        hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()
        for array in arrays.values()
    ]
    return hash_values(*arrays, *hashes)


def _select_rows(setup: TrainingSetup) -> list[TrainingRows]:
    """Select the rows of each table. Queries get up to half, and the corpus gets the rest."""
    selected: list[TrainingRows] = []
    remaining = setup.rows
    for backend, feeder, held_out in reversed(setup.sources):
        limit = max(remaining // (len(setup.sources) - len(selected)), 1)
        request = TrainingRowsRequest(limit, held_out, setup.workspace.seed, setup.is_resumable)
        selected.insert(0, backend.select_rows(feeder, request))
        remaining -= selected[0].distinct_rows
    return selected


def _choose_targets(
    setup: TrainingSetup, influences: Mapping[str, Influence]
) -> DistillationTargets:
    """Match the scored tensors, and a few hidden states."""
    chosen = choose_hidden_states(setup.network, setup.scored, setup.shapes, influences)
    if not chosen:
        return DistillationTargets(setup.workspace.scored_tensors)
    measure = functools.partial(measure_hidden_states, setup.workspace, chosen)
    return DistillationTargets(setup.workspace.scored_tensors, setup.runner.run(measure))


def _measure_mirror_error(
    setup: TrainingSetup, targets: DistillationTargets, stored_rows: int
) -> float:
    """Measure it only if training will meet some of the stored outputs again."""
    if setup.rows <= stored_rows or not image_inputs(setup.row):
        return math.inf
    return setup.runner.run(functools.partial(mirror_error, setup.workspace, targets.hidden_states))


def _count_step_rows(setup: TrainingSetup) -> int:
    rows = max(_STEP_ROWS, 2 ** int(math.log2(setup.rows / _STEPS)))
    while (
        rows > _FEWEST_STEP_ROWS
        and setup.rows < _FEWEST_STEPS * rows
        and rows * setup.macs > _HEAVY_STEP_MACS
    ):
        rows //= 2
    return rows


def _count_augmentations(setup: TrainingSetup, distinct_rows: int) -> int:
    """Return how many versions of each row the teacher runs on, counting the unchanged one."""
    if not can_augment(setup.row):
        return 1
    epochs = max(round(setup.rows / distinct_rows), 1)
    if image_inputs(setup.row) and setup.macs > _HEAVY_MACS:
        return min(max(epochs // 2, 1), _MOST_AUGMENTATIONS)
    if epochs <= _UNSHARED_AUGMENTATIONS:
        return epochs
    return min(max(epochs // 2, _UNSHARED_AUGMENTATIONS), _MOST_AUGMENTATIONS)


def _count_tasks(setup: TrainingSetup, distinct_rows: int, augmentations: int) -> int:
    """Return how many tasks share the rows, so that each has bounded work and memory."""
    row_bytes = sum(array.nbytes for array in setup.row.values())
    task_rows = min(
        _MOST_TASK_ROWS // min(augmentations, 4),  # Each augmentation runs the teacher again.
        16 * setup.workspace.row_counts.chunk,  # The heavier the model, the smaller a chunk is.
        _MOST_TASK_BYTES // max(row_bytes, 1),
    )
    return math.ceil(distinct_rows / max(task_rows, 1))


def _store(setup: TrainingSetup, jobs: Sequence[_Writing], name: str) -> str:
    """Have each task write one file into a folder of this name, and return the folder."""
    folder = files.join(str(setup.cache.folder), name)
    timings, tasks = setup.runner.timings, sum(job.tasks for job in jobs)
    if not setup.cache.get(f"{name}.json"):  # This entry marks the folder as complete.
        count_files = functools.partial(_count_files, folder)
        with (
            polling(count_files, lambda done: setup.progress("Answering", done, tasks)),
            timings.waiting(),
        ):
            seconds, first_part = [], 0
            for writer, rows, parts in jobs:
                write = functools.partial(_write_part, writer, folder, first_part)
                seconds += rows.run_on_parts(write, parts)
                first_part += parts
        timings.record_round(seconds, setup.runner.parallelism)
        setup.cache.put(f"{name}.json", True)
    setup.progress("Answering", tasks, tasks)
    return folder


def _write_part(
    writer: TeacherOutputWriter, folder: str, first_part: int, part: int, cells: Cells
) -> None:
    writer.write_part(folder, first_part + part, cells)


def _store_held_out(setup: TrainingSetup, writer: TeacherOutputWriter) -> TeacherOutputs:
    """Store the teacher's outputs for the held-out rows, without augmentation or hidden states."""
    workspace = setup.workspace
    targets = DistillationTargets(workspace.scored_tensors)
    writer = replace(writer, teacher=workspace.network, targets=targets, augmentations=1)
    chunks = setup.held_out.chunks[: max(_MOST_HELD_OUT_ROWS // workspace.row_counts.chunk, 1)]
    contents = setup.runner.run_all(
        [
            functools.partial(_encode_chunk, writer, index, chunk)
            for index, chunk in enumerate(chunks)
        ]
    )
    name = f"held-{hashlib.sha256(b''.join(contents)).hexdigest()[:40]}"
    folder = files.join(str(setup.cache.folder), name)
    for index, content in enumerate(contents):
        path = files.join(folder, f"{index}.parquet")
        if not files.exists(path):
            files.write_bytes(path, content)
    return TeacherOutputs(folder)


def _encode_chunk(writer: TeacherOutputWriter, index: int, chunk: Chunk) -> bytes:
    return replace(writer, feeder=chunk.feeder.open()).encode_part(index, chunk.cells.open())


def _count_files(folder: str) -> int:
    if not files.exists(folder):
        return 0
    return sum(name.endswith(".parquet") for name in files.children(folder))
