"""The sentences that a report adds for its reader."""

from ndspark.compress.evaluate.reference import Reference
from ndspark.compress.options import CompressionOptions
from ndspark.compress.plan.budgets import CostBaseline
from ndspark.compress.plan.trial import Trial
from ndspark.compress.report.facts import Facts
from ndspark.compress.stages.analyse import Analysis
from ndspark.compress.stages.working_model import draws_random_numbers
from ndspark.compress.techniques.base import WorkingModel


def job_notes(
    options: CompressionOptions,
    reference: Reference,
    working: WorkingModel,
    baseline: CostBaseline,
    analysis: Analysis,
) -> list[str]:
    """Return the notes that hold for every result of a job."""
    notes = []
    if reference.converted_because:
        notes.append(
            "The figures are against the model as it was converted to run, because "
            f"{reference.converted_because}"
        )
    if analysis.int8_baseline and analysis.int8_baseline.failure:
        notes.append(f"The int8 baseline is not shown: {analysis.int8_baseline.failure}")
    if options.data is None:
        notes.append("The weights alone were factorised. Data would do better: give --data.")
    if baseline.costs is None:
        notes.append("MACs and latency need the sizes of the inputs: give --shape.")
    elif baseline.stopwatch is None:
        notes.append("The model does not run on a batch of made-up inputs, so it was not timed.")
    if analysis.without_gradient:
        hidden = sum(layer.name not in analysis.influences for layer in working.free)
        notes.append(
            f"There is no gradient rule for {', '.join(analysis.without_gradient)}. The outputs of "
            f"{hidden} layers before that were weighted equally, not by their influence, so they "
            "fit less well."
        )
    if options.data is not None and draws_random_numbers(working.network):
        notes.append("The model draws random numbers, which count as error in every comparison.")
    if options.include_pre:
        notes.append("The file also holds the preprocessing graph, which the figures leave out.")
    if options.eval_func and options.cache is not None and not options.score_key:
        notes.append("The scores of eval_func were not cached, as it has no score_key.")
    return notes


def result_notes(result: Trial, report: Facts, options: CompressionOptions) -> list[str]:
    """Return the notes about one result, whose other facts are in `report`."""
    notes = list(result.notes)
    if result.is_int8_baseline:
        notes.append(
            "Nothing that was tried beat the int8 baseline, so the result is onnxruntime's own."
        )
    if options.cascade and not (result.cascade or result.is_original):
        notes.append(
            "One model alone is within the limit, and no cascade was cheaper. So the result is "
            "that model, and no row goes on."
        )
    if options.distill and not (result.distillation and result.distillation["kept"]):
        why = _why_not_distilled(result, report, options)
        notes.append(f"Distilling {why}, so the result is as without it.")
    if noise := report["batch_noise"]:
        notes.append(f"One scale spans a batch, which moves a row's outputs by up to {noise:.2%}.")
    accuracy = result.before["accuracy"]
    if report["output"] and accuracy is not None and accuracy < 50:
        notes.append(
            f"The original's output {report['output']!r} is right on only {accuracy:.0f}% "
            "of the rows. Check that the labels are its class numbers, and that the inputs are "
            "scaled for it."
        )
    return notes


def _why_not_distilled(result: Trial, report: Facts, options: CompressionOptions) -> str:
    if options.max_drop:
        return "gave no model that was confirmed"
    if result.distillation:
        return "did no better on the held-out rows"
    if any(site["choice"] for site in report["sites"]):
        return "found no cut, and no rounding that it can train through"
    return "had nothing to recover"
