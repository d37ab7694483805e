"""Tiny models with cards, whose outputs are easy to work out by hand."""

import pickle

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep

LIMIT = 12
TABLE = np.random.default_rng(0).normal(size=(22, 5)).astype(np.float32)


def parsed(text, **weights):
    """Return a model from ONNX's text syntax, with these initializers."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g ' + text)
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(f"w{w}" for w in rng.integers(0, 20, rng.integers(15))) for _ in range(count)]


def ids(sentence):
    """Return the token ids that the tokeniser of `text` should give."""
    return [1, *(int(word[1:]) + 2 for word in sentence.split())][:LIMIT]


def text(task, shape="N,T", weight="real = Cast<to = 1>(attention_mask)"):
    """Return a text model. With no task it has no card.

    Its `logits` are each token's row of `TABLE`, and its `embedding` is their mean, weighted by
    the value `real` that the nodes in `weight` compute.
    """
    rows = shape.split(",")[0]
    model = parsed(
        f"""(int64[{shape}] input_ids, int64[{shape}] attention_mask)
            => (float[{rows},5] embedding, float[{shape},5] logits) {{
        logits = Gather(table, input_ids)
        {weight}
        weights = Unsqueeze(real, two)
        kept = Mul(logits, weights)
        total = ReduceSum<keepdims = 0>(kept, one)
        count = ReduceSum<keepdims = 0>(weights, one)
        embedding = Div(total, count) }}""",
        table=TABLE,
        one=[1],
        two=[2],
    )
    vocabulary = {"[PAD]": 0, "[CLS]": 1} | {f"w{i}": i + 2 for i in range(20)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A [CLS] $B", [("[CLS]", 1)]
    )
    if task:
        prep = TextPrep(tokenizer.to_str(), {"input_ids": 0, "attention_mask": 0}, LIMIT)
        Card(task, text=prep).write(model)
    return model


def detector():
    """Return a detector of one box, whose coordinates are all the picture's mean brightness."""
    model = parsed(
        """(float[N,3,4,4] pixel_values) => (float[N,1,4] boxes)
        { mean = ReduceMean<axes = [1,2]>(pixel_values) boxes = Squeeze(mean, one) }""",
        one=[1],
    )
    Card("detect", image=ImagePrep("exact", (4, 4))).write(model)
    return model


def run_plan(model, cells, outputs=None, **options):
    """Return the outputs and the facts of each row, by a plan that has been pickled."""
    outline, options = ModelOutline(model), ScoringOptions(**options)
    feeder = outline.make_feeder(list(cells), options)
    plan = pickle.loads(pickle.dumps(outline.make_plan(feeder, outputs or feeder.results, options)))
    found, batches = plan.run(runtime.make_session(model), cells)
    return found, plan.facts(batches)
