"""The last stage of a job: assemble the report of each result, as plain data."""

import copy
from collections.abc import Sequence

from ndspark.compress.evaluate.reference import Reference
from ndspark.compress.execution.stage_timings import StageTimings
from ndspark.compress.options import CompressionOptions, Keep
from ndspark.compress.report import facts, headline, notes
from ndspark.compress.report.facts import Facts
from ndspark.compress.report.layers import LayerReporter
from ndspark.compress.stages.analyse import Analysis
from ndspark.compress.stages.sample import SampledModel
from ndspark.compress.stages.search import SearchOutcome
from ndspark.compress.techniques.choosing import Techniques


def report(
    model_name: str,
    options: CompressionOptions,
    keeps: Sequence[Keep],
    techniques: Techniques,
    reference: Reference,
    sampled: SampledModel,
    analysis: Analysis,
    outcome: SearchOutcome,
    timings: StageTimings,
) -> list[Facts]:
    """Return a report for each result, from what the earlier stages returned."""
    working, workspace, _, evaluation, baseline, budget, _, skipped = sampled
    results, search, int8_baseline, prevented_fusions = outcome
    asked = options.for_techniques(has_keep=bool(keeps))
    job_facts = {
        **facts.source_facts(model_name, options),
        **facts.request_facts(options, asked, techniques),
        **facts.measurement_facts(workspace, analysis, evaluation, baseline.stopwatch),
        **facts.search_facts(evaluation),
        **facts.int8_baseline_facts(int8_baseline, analysis),
        **facts.timing_facts(timings),
    }
    job_notes = notes.job_notes(options, reference, working, baseline, analysis)
    layers = LayerReporter(
        working,
        techniques,
        analysis.curves,
        skipped,
        search.planner,
        baseline.costs,
        is_timed=budget.is_timed,
        is_blind=job_facts["mode"] == "blind",
        has_max_drop=bool(options.max_drop),
    )
    reports = []
    for index, result in enumerate(results):
        one = copy.deepcopy(job_facts)
        one["keep"] = keeps[index] if keeps else None
        one |= layers.facts(result.cascade.first if result.cascade else result)
        one |= facts.result_facts(result, one["sites"], prevented_fusions, vnni=asked.vnni)
        one |= facts.cascade_facts(result, options)
        one |= facts.curve_facts(result, results, search, budget.whole)
        one["gains"] = headline.describe_gains(one)
        one["headline"] = headline.describe_losses(one, result.quality.worst_loss)
        one["point"] = headline.define_point(one, result.quality.worst_loss)
        one["notes"] = [*result.failures, *result.warnings]
        one["notes"] += [*notes.result_notes(result, one, options), *job_notes]
        reports.append(one)
    return reports
