"""The options that every way of running a model over a table shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.tasks import zero_shot
from ndspark.ml.tasks.answers import DEFAULT_THRESHOLD
from ndspark.spark_ext.errors import UserError, unknown

LONG_TEXTS = ("cut", "mean", "chunks")


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """How a model is fed and run, for `predict`, `register_model`, `evaluate`, `compare` and jobs.

    Each of those spells the options out as keywords, and groups them on its first line. Below
    that, only this object is passed on. So to add an option, add a field here and a keyword to
    each public signature that offers it, and read the field where it has its effect.

    Evaluation uses it like this:

        options = ScoringOptions.from_arguments(locals())  # The first line of `evaluate`.
        feeder = model.make_feeder(df.columns, options, label=label)
        plan = model.make_plan(feeder, output_names, options)  # Nothing so far needs Spark.
        scorer = model.make_scorer(df, plan, options)  # Send this to the executors.

    A job's first line is `jobs.scoring.options_from_flags(locals())`, which also parses `--input`.
    """

    inputs: Inputs = None
    """`{model input: column}`, or one column. By default an input takes the column of its name.

    `register_model` has no columns, and keeps the names of its function's arguments here.
    """

    pre: ModelSource | None = None
    """A graph that runs before the model."""

    errors: str = "raise"
    """What a row that cannot be scored does: "raise" ends the job, and "null" skips the row."""

    batch_size: int | None = None
    """The rows in each run of the model. By default it is as many as suit a CPU."""

    provider: str | None = None
    """An onnxruntime execution provider. By default it is the CPU's."""

    threshold: float = DEFAULT_THRESHOLD
    """The probability that a label or an object must pass to be part of an answer."""

    prefix: str | None = None
    """What is put before each text, in place of the model's default prompt."""

    long_texts: str = "cut"
    """What becomes of a text past the model's limit: one of `LONG_TEXTS`."""

    candidate_labels: Sequence[str] | None = None
    """The classes among which an entailment model chooses, as a zero-shot classifier.

    They may be given as one string, with commas between them, and are kept as a tuple.
    """

    template: str | None = None
    """The hypothesis for each candidate label, in which `{}` stands for the label."""

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise UserError(f"the threshold is {self.threshold}, expected a number from 0 to 1.")
        if self.long_texts not in LONG_TEXTS:
            raise unknown("way to read long texts", self.long_texts, LONG_TEXTS)
        if not isinstance(self.prefix, str | None):
            raise UserError(f"the prefix is {self.prefix!r:.60}, expected a text.")
        if self.candidate_labels is not None:
            labels = zero_shot.parse_labels(self.candidate_labels)
            object.__setattr__(self, "candidate_labels", labels)  # The class is frozen.
        if self.template is not None:
            zero_shot.check_template(self.template, self.candidate_labels)
        if self.errors not in ("raise", "null"):
            raise UserError(f"errors is {self.errors!r}, expected 'raise' or 'null'.")
        if self.batch_size is not None and self.batch_size < 1:
            raise UserError(f"the batch size is {self.batch_size}, expected 1 or more.")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "ScoringOptions":
        """Pick the options out of a function's `locals()`. Any that it lacks keep their default."""
        names = [field.name for field in fields(cls) if field.name in arguments]
        return cls(**{name: arguments[name] for name in names})

    @property
    def skips_bad_rows(self) -> bool:
        """Whether a row that cannot be scored gets null outputs, so that the job goes on."""
        return self.errors == "null"
