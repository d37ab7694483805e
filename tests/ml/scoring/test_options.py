"""Every public way to score offers the shared options, with the same defaults."""

import inspect
from dataclasses import asdict

import pytest

from ndspark.jobs.commands import predict as predict_job
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.inference import OnnxModel, compare, evaluate, predict, register_model


@pytest.mark.parametrize(
    "function", [predict, register_model, OnnxModel, evaluate, compare, predict_job.command]
)
def test_each_signature_has_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    defaults = asdict(ScoringOptions())
    if function in (evaluate, compare):  # They add no columns.
        for name in ("threshold", "long_texts", "candidate_labels", "template"):
            del defaults[name]
    assert {name: parameters[name].default for name in defaults} == defaults


def test_options_are_picked_out_of_other_arguments():
    options = ScoringOptions.from_arguments({"model": "m.onnx", "batch_size": 4, "errors": "null"})
    assert options == ScoringOptions(batch_size=4, errors="null")
