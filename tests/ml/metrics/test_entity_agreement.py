"""What the page of `compare` says of a row on which two taggers differ."""

import numpy as np

from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.tasks.entities import ScoredText

TAGS = ("O", "B-PER", "I-PER", "B-LOC")
TEXT = "Ada Lovelace in London"
OFFSETS = np.array([[0, 3], [4, 12], [13, 15], [16, 22]])


def tagged(*classes):
    scores = np.eye(len(TAGS), dtype=np.float32)[list(classes)]
    whole_text = ScoredText(TEXT, scores, OFFSETS, np.arange(4))
    return Predictions(1, {"logits": [scores]}, whole_texts={"logits": [whole_text]})


def test_each_models_caption_names_its_own_entities():
    metric = EntityAgreement("logits", "logits", TAGS)
    baseline, candidate = tagged(1, 2, 0, 3), tagged(0, 0, 0, 0)
    candidate.baseline = baseline
    assert metric.row_errors(baseline).caption(0).prediction == "Ada Lovelace (PER), London (LOC)"
    assert metric.row_errors(candidate).caption(0).prediction == "no entity"
    assert metric.row_errors(candidate).errors.tolist() == [2]
