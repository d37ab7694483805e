"""Run a trial: look at the labels, observe the rows once, and reduce what was seen."""

import warnings

from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml.evaluation import reducing, survey
from ndspark.ml.evaluation.findings import Findings
from ndspark.ml.evaluation.labels import LabelDecoder
from ndspark.ml.evaluation.observing import Observer, blaming
from ndspark.ml.evaluation.state import RECORDS, Measures
from ndspark.ml.evaluation.trial import Trial
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.metrics.tally import ALL
from ndspark.ml.scoring.chunks import feed, first_row
from ndspark.spark_ext import convert
from ndspark.spark_ext.errors import UserError, unwrapped
from ndspark.spark_ext.spark import traceless


def _fitted(trial: Trial, df: DataFrame, whole: DataFrame) -> Measures:
    """Fit the measures to the labels that there are."""
    families, label = trial.families(), trial.label
    if label is None or not families & {"classes", "boxes", "loss", "values"}:
        return trial.measures
    labels, text = survey.Labels(), isinstance(df.schema[label].dataType, T.StringType)
    named = "category" in df.columns or any("cross" in m.name for m in trial.metrics.values())
    if families & {"classes", "boxes"} or ("loss" in families and named) or text:
        labels = survey.classes(df, label)
    named = any(subject.card.classes for subject in trial.subjects)
    named |= any("classes" in metric.settings for metric in trial.metrics.values())
    if labels.stored and whole is not df and not named:
        # Then only the count of classes tells, and a filter may hide some.
        labels = survey.Labels(labels.values, survey.classes(whole, label).stored)
    example = survey.example(df, label) if "loss" in families else None
    measures = trial.fit(labels, example)
    try:
        for name in trial.metrics:
            for side, measure in enumerate(measures[name]):
                with blaming(side, len(trial.models)):
                    measure.check(labels.values)
    except UserError:  # if the inputs do not fit either, it is the wrong model or table
        for feeder in trial.feeders:
            if not feeder.pictures and (row := first_row(df, feeder.columns.values())):
                feeder.batches({name: [cell] for name, cell in row.items()})
        raise
    return measures


def _extras(trial: Trial, df: DataFrame) -> tuple[dict[str, Column], LabelDecoder]:
    extras, label_type, types = {}, None, {f.name: f.dataType for f in df.schema}
    if trial.label is not None and survey.is_annotations(types[trial.label]):
        extras["label"] = survey.annotations(df, trial.label)
    elif trial.label is not None:
        (extras["label"],), found = feed(df, [trial.label])
        label_type = found[trial.label]
    if trial.asked.by is not None:
        extras["slice"] = survey.slice_key(trial.asked.by)
    for name in ("path", "image_id", "id"):
        if isinstance(types.get(name), T.StringType | T.IntegralType):
            extras["name"] = convert.column(name)
    if trial.families() & {"boxes", "alike"}:
        whole = [name for name, kind in types.items() if isinstance(kind, T.IntegralType)]
        if "image_id" in whole:
            extras["order"] = convert.column("image_id")
        if {"height", "width"} <= {*whole}:
            extras |= {name: convert.column(name) for name in ("height", "width")}
    return extras, LabelDecoder(label_type, "classes" in trial.families(), trial.asked.errors)


@unwrapped()
def run(
    trial: Trial, df: DataFrame, whole: DataFrame | None = None, tasks: DataFrame | None = None
) -> Findings:
    """`whole` is the table that `df` filters, and `tasks` holds the same rows, better spread."""
    whole, rows = (df if other is None else other for other in (whole, tasks))
    asked = trial.asked
    slices = survey.slices(df, asked.by) if asked.by is not None else {}
    measures, scorers = _fitted(trial, df, whole), []
    for side, (model, feeder) in enumerate(zip(trial.models, trial.feeders, strict=True)):
        outputs = dict.fromkeys(n for each in measures.values() for n in each[side].outputs)
        plan = model.plan(feeder, outputs, asked.batch_size)
        scorers.append(model.send(df.sparkSession, plan, asked.provider, asked.errors).checked(df))
    selected, types = feed(df, [name for scorer in scorers for name in scorer.columns])
    extras, decoder = _extras(trial, df)
    numbers = [name for name, each in measures.items() if each[0].gates]
    # One model gets an interval only for its slices, and only of the metric that orders them.
    spread = numbers if len(scorers) > 1 else numbers[: bool(slices)]
    shown = "divergence" if "divergence" in measures else next(iter(measures))
    task = Observer(scorers, measures, types, [*extras], decoder, [*slices], spread, shown)
    named = (column.alias(name) for name, column in extras.items())
    observed = rows.select(*selected, *named).mapInArrow(task.__call__, RECORDS)
    try:
        observed = traceless.persist(observed) if spread else observed
        state = reducing.totals(observed, measures)
        if not state.counts[ALL]:
            failed = f"no row could be scored. One failed so: {state.failure}"
            raise UserError(failed if state.failure else survey.NO_ROWS)
        groups = [ALL, *range(len(slices))]
        estimates = {
            name: [
                {group: state.tally(name, side).estimate(measure, group) for group in groups}
                for side, measure in enumerate(each)
            ]
            for name, each in measures.items()
        }
        for name in numbers:
            found, why = estimates[name][0][ALL], measures[name][0].undefined
            if why and not found.weight:
                raise UserError(why)
            for measure, own in zip(measures[name], estimates[name], strict=True):
                if doubt := measure.doubt(own[ALL].totals):
                    warnings.warn(doubt, stacklevel=1)
        if spread:
            state.merge(reducing.spreads(observed, measures, {n: estimates[n] for n in spread}))
    finally:
        if spread:
            observed.unpersist()
    state.tallies.clear()
    texts = any(feeder.wiring.text for feeder in trial.feeders)
    counted = ["skipped", *["errors"] * (asked.errors == "null"), *["cut"] * texts]
    models = [
        {
            "model": name,
            "sha256": model.sha256,
            "bytes": sum(path.stat().st_size for path in model.files),
            "parameters": count_parameters(model.outline),
        }
        for name, model in zip(trial.names, trial.models, strict=True)
    ]
    return Findings(measures, estimates, state, asked.by, [*slices.values()], counted, models)
