"""What the page and the terminal both say of a report: its inputs, its changes and its methods."""

from collections import Counter

from ndspark.compress.plan.budgets import BUDGETS
from ndspark.compress.report.figures import Report
from ndspark.ml import wording


def sources(report: Report) -> dict[str, str]:
    """Return the model, the data and the goal, each under its title."""
    data = wording.data_sources(report["data"], report["label"], report["prefix"])
    data |= wording.search_sources(report["corpus"], report["corpus_prefix"], report["query_key"])
    return {"Model": report["model"], **data, "Goal": _goal(report)}


def _goal(report: Report) -> str:
    keep, noun = report["keep"], BUDGETS[report["budget"]].noun
    precisions = " or ".join(report["precision"])
    if isinstance(keep, str):
        goal = f"at most {keep}"
    elif keep is not None:
        goal = f"at most {keep * 100:g}% of the {noun}"
    elif report["max_drop"] is not None:
        points = "1 point" if report["max_drop"] == 1 else f"{report['max_drop']:g} points"
        goal = f"to minimise the {noun}, and lose at most {points}"
        if report["asked_for_cascade"]:
            goal = f"a cascade {goal}"
    elif report["methods"]:
        goal = "no size was given, so each layer's weights or forced share decide"
    else:
        return f"to quantise to {precisions}"
    return f"{goal}, in {precisions}" if precisions else goal


def describe_changes(report: Report) -> list[str]:
    """Say what became of the layers, and what the result needs in order to run."""
    layers = report["layers"]
    sentences = []
    if cascade := report["cascade"]:
        sentences.append(
            "A row goes on to the second model if the first one's answer leads by less than "
            f"{cascade['threshold']:.3g} in its logits. The changes below are the first model's."
        )
    for entry in report["positions"]:
        if entry["choices"]:
            sentences.append(f"Used {entry['method']}: {', then '.join(entry['choices'])}.")
        elif entry["reason"]:
            sentences.append(f"Did not use {entry['method']}: {entry['reason']}.")
    if len(report["methods"]) > len(report["positions"]):
        reasons = Counter(layer["reason"] for layer in layers if layer["reason"])
        sentences.append(f"Cut {len(layers) - reasons.total()} of {len(layers)} layers.")
        sentences += [f"Did not cut {count}: {reason}." for reason, count in reasons.items()]
    precisions = Counter(layer["precision"] for layer in layers if layer["precision"])
    for name, count in precisions.items():
        sentences.append(f"Quantised {count} of {len(layers)} layers to {name}.")
    reasons = Counter(layer["float_reason"] for layer in layers if layer["float_reason"])
    sentences += [f"Did not quantise {count}: {reason}." for reason, count in reasons.items()]
    if precisions:
        sentences.append(f"It suits these CPUs: {report['cpus']}.")
    if report["onnxruntime_only"]:
        sentences.append(f"Only onnxruntime has {', '.join(report['onnxruntime_only'])}.")
    return sentences


def describe_distillation(report: Report) -> list[str]:
    """Say what training did, if there was any."""
    facts = report["distillation"]
    if not facts:
        return []
    sentences = [
        f"Distilled on {facts['rows']:,} rows, {facts['distinct_rows']:,} distinct: the distance "
        f"from the original on held-out rows went from {facts['score_before']:.3g} to "
        f"{facts['score']:.3g}."
    ]
    last_phase = facts["phases"][-1]
    if last_phase["precision"] != "float":
        sentences.append(f"The last {last_phase['rows']:,} rows went through its rounding.")
    processes = max(phase["processes"] for phase in facts["phases"])
    if processes:  # There are none if an earlier run had finished the training.
        noun = "process" if processes == 1 else "processes"
        sentences.append(f"It trained in {processes} {noun}.")
    return sentences


def describe_measurements(report: Report) -> list[str]:
    """Say which rows, output and batch the figures come from."""
    sentences = []
    if report["rows"]["fit"]:
        sentences.append(describe_rows(report))
    sentences += _describe_search(report)
    if report["output"]:
        sentences.append(f"The output compared is {report['output']}.")
    if report["timed_shapes"]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in report["timed_shapes"].items())
        row = "a document" if report["corpus"] else "a row"
        batch = f"a batch of {report['timed_rows']:,}"
        if len(report["timed_batches"]) > 1:
            batch = f"batches at {len(report['timed_batches'])} of the table's lengths, such as"
        sentences.append(
            f"Latency is the model's time for {row} on one thread, without preprocessing, in "
            f"{batch}: {shapes}."
        )
    if report["cascade"]:
        sentences.append(
            "The cascade's latency and MACs are means over held-out rows. Harder rows take longer."
        )
    return sentences


def describe_rows(report: Report) -> str:
    """Say how many rows a model was fitted on, and how many its figures come from."""
    fit, measured = report["rows"]["fit"], report["rows"]["held_out"]
    if report["confirmation"]:  # Those held-out rows are kept apart, and give only the drop.
        measured -= report["confirmation"]["rows"]
    if queries := report["fitted_queries"]:
        return (
            f"Fitted on {fit - queries:,} documents and {queries:,} queries, and measured on "
            f"{measured:,} other queries."
        )
    if report["query_key"]:
        return (
            f"Fitted on {fit:,} rows, and measured on {report['after']['queries']:,} other queries "
            f"in {measured:,} rows."
        )
    return f"Fitted on {fit:,} rows, and measured on {measured:,} others."


def _describe_search(report: Report) -> list[str]:
    """Say among what an embedder's queries searched."""
    documents = report["documents"]
    if report["agreement_of"] != "search":
        return []
    if not report["corpus"]:
        among = "the rest of them"
        if documents:
            part = "a sample of" if documents["is_sample"] else "all"
            among = f"{part} {documents['searched']:,} rows of the data"
        return [f"Each of those searched {among}. A long text's query was its first words."]
    searched, pooled = documents["searched"], documents["pooled"]
    sentences = [f"They searched all {searched:,} distinct documents of the corpus."]
    if documents["is_sample"]:
        sentences = [
            f"They searched a sample of {searched:,} documents, which has all the labelled ones. "
            "The whole corpus is harder to search, so `ndspark compare` may show lower figures."
        ]
    if pooled < searched:
        sentences.append(
            f"Only the original embedded them all. The other models searched the {pooled:,} that "
            "it ranked highest for any query."
        )
    return sentences
