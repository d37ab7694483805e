"""Run models on one thread of onnxruntime or OpenVINO, and time them in turn."""

import time
from collections import defaultdict

from benchmarks.compression.datasets import evenly_spaced
from ndspark.ml.graph.running.runtime import make_session

# Without the hint, OpenVINO computes in bfloat16 on a CPU that has it.
OPENVINO_SETTINGS = {
    "INFERENCE_NUM_THREADS": 1,
    "NUM_STREAMS": 1,
    "INFERENCE_PRECISION_HINT": "f32",
}


def open_model(path, batches):
    """Return a function from feeds to named outputs. `batches` are those that it will be given."""
    if path.suffix == ".xml":
        return _open_on_openvino(path, batches)
    session = make_session(str(path), threads=1)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def _open_on_openvino(path, batches):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    shapes = [{name: feed.shape for name, feed in batch.feeds.items()} for batch in batches]
    if all(shape == shapes[0] for shape in shapes):
        model.reshape(shapes[0])  # OpenVINO is faster with fixed shapes.
    # Pinning the thread to a core would make it wait there for other programs.
    compiled = core.compile_model(model, "CPU", OPENVINO_SETTINGS | {"ENABLE_CPU_PINNING": False})
    request = compiled.create_infer_request()

    def run(feeds):
        results = request.infer(feeds, share_inputs=True)
        return {name: value for port, value in results.items() for name in port.get_names()}

    return run


def timed_sample(batches, count):
    """Choose batches that are evenly spread from the shortest rows to the longest."""
    by_length = sorted(batches, key=lambda batch: batch.mask.shape[1:])
    # Batches differ in size, so the spread is even in tokens, and not in batches.
    owners = [batch for batch in by_length for _ in range(batch.mask.size)]
    return [owners[index] for index in evenly_spaced(len(owners), count)]


def _warm_up(run, batches):
    """Run each shape once, since OpenVINO compiles kernels for it. Return a run's mean seconds."""
    by_shape = {tuple(feed.shape for feed in batch.feeds.values()): batch for batch in batches}
    start = time.process_time()
    for batch in by_shape.values():
        run(batch.feeds)
    return (time.process_time() - start) / len(by_shape)


def time_in_turn(runs, samples, duration):
    """Return each model's milliseconds for a token, or for a row if the rows are not text.

    `runs` and `samples` hold each model's function and its batches. The models take turns after
    every batch, so that a change in the machine's speed affects all alike. They go through their
    batches for about `duration` seconds in all, and at least twice. A model with more batches than
    the others shares them out among its turns, and so runs each only once.

    The clock is the whole process's CPU time, since OpenVINO may compute on a thread of its own.
    """
    turns = min(map(len, samples.values()))
    step_seconds = sum(_warm_up(run, samples[name][:turns]) for name, run in runs.items())
    steps = turns * max(2, round(duration / step_seconds / turns))
    seconds, positions = defaultdict(float), defaultdict(int)
    for step in range(steps):
        for name, run in runs.items():
            sample = samples[name]
            for batch in sample[step::steps] if len(sample) > turns else [sample[step % turns]]:
                start = time.process_time()
                run(batch.feeds)
                seconds[name] += time.process_time() - start
                positions[name] += batch.mask.size
    return {name: 1e3 * seconds[name] / positions[name] for name in runs}
