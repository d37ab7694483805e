"""A model's latency leaves out the work that a new worker does only once."""

import pickle
import subprocess
import sys

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.evaluation.chunk_scoring import ChunkScorer
from ndspark.ml.evaluation.labels import LabelDecoder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.scoring.executor import Scorer
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.spark.ship import ShippedFile
from tests.ml.scoring.rows import SAME

# This program scores one batch in a process that has not imported pandas, like a new Spark worker.
# Its clock jumps by a second when pandas is imported, and otherwise stands still.
NEW_WORKER = """
import pickle, sys, time
from pathlib import Path
from ndspark.ml.evaluation.partial_result import PartialResult
from ndspark.spark_ext.spark.ship import ShippedFile

chunk_scorer, batch = pickle.load(sys.stdin.buffer)
ShippedFile.path = lambda self: Path(self.name)
time.perf_counter = lambda: float("pandas" in sys.modules)
result = PartialResult()
start = time.perf_counter()
(chunk,) = chunk_scorer.score([batch], result)
print(chunk.predictions[0].count, time.perf_counter() - start, result.seconds[0])
"""


def test_the_first_model_is_not_charged_for_importing_pandas():
    model = Model(SAME)
    options = ScoringOptions()
    plan = model.make_plan(model.make_feeder(["x"], options), ["y"], options)
    scorer = Scorer((ShippedFile(str(model.files[0])),), plan, options)
    decoder = LabelDecoder(None, images_hold_classes=False, skips_bad_rows=False)
    types = {"x": T.ArrayType(T.FloatType())}
    chunk_scorer = ChunkScorer([scorer], types, [], decoder, [], cuts_texts=False)
    batch = pa.record_batch({"x": pa.array([[1, 2, 3, 4]] * 3, pa.list_(pa.float32()))})

    pickled = pickle.dumps((chunk_scorer, batch))
    done = subprocess.run([sys.executable, "-c", NEW_WORKER], input=pickled, capture_output=True)

    assert done.returncode == 0, done.stderr.decode()
    rows, seconds_in_all, seconds_of_model = map(float, done.stdout.split())
    assert (rows, seconds_in_all, seconds_of_model) == (3, 1, 0)
