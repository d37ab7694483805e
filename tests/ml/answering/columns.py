"""Compute `predict`'s new columns with no Spark, and compare them with transformers' pipelines."""

import numpy as np
import onnxruntime as ort
import pyarrow as pa
import pytest
import transformers as tf

from ndspark.ml.answering.new_columns import NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.spark_ext import cells
from ndspark.spark_ext.versions import to_arrow_schema


def computed(model, data, outputs=None, existing=(), **options):
    """Return the new columns as an Arrow table. `data` has a list of cells for each column."""
    options, outline = ScoringOptions(**options), ModelOutline(model)
    feeder = outline.make_feeder(list(data), options)
    new = NewColumns.choose(outline, feeder, outputs, existing, options)

    def decode(columns):
        valid = np.array([cell is not None for cell in columns[0]])
        kept = [[column[row] for row in np.flatnonzero(valid)] for column in columns]
        return dict(zip(data, kept, strict=True)), valid

    session, schema = ort.InferenceSession(model.SerializeToString()), new.schema()
    batches = [
        pa.record_batch(chunk.arrays, names=schema.names)
        for chunk in new.compute(session, [list(data.values())], decode, schema)
    ]
    return pa.Table.from_batches(batches, to_arrow_schema(schema))  # This checks the types too.


def assert_same_objects(model, source, processor, photos):
    pipeline = tf.pipeline("object-detection", model=source, image_processor=processor)
    everything = pipeline(photos, threshold=0)
    scores = sorted(found["score"] for objects in everything for found in objects)
    widest_gap = np.diff(scores).argmax()
    threshold = (scores[widest_gap] + scores[widest_gap + 1]) / 2
    ours = computed(model, {"image": photos}, threshold=threshold)["objects"].to_pylist()
    for objects, expected in zip(ours, pipeline(photos, threshold=threshold), strict=True):
        for found, theirs in zip(objects, expected, strict=True):
            assert source.config.id2label[found["label"]] == theirs["label"]
            assert found["score"] == pytest.approx(theirs["score"], abs=1e-5)
            assert found["box"] == pytest.approx(theirs["box"], abs=1)  # It drops the fractions.


def assert_same_masks(model, source, processor, photos):
    pipeline = tf.pipeline("image-segmentation", model=source, image_processor=processor)
    masks = cells.to_numpy(computed(model, {"image": photos}, ["mask"])["mask"].combine_chunks())
    for mask, segments in zip(masks, pipeline(photos), strict=True):
        assert len(segments) > 1
        for segment in segments:
            ours = mask == source.config.label2id[segment["label"]]
            np.testing.assert_array_equal(ours, np.asarray(segment["mask"]) > 0)
