"""The sentences that come first wherever a result is shown: what it gained, and what it lost."""

from ndspark.compress.evaluate.measures.base import OutputLoss
from ndspark.compress.evaluate.searches.outcome import SEARCH_MEASURE
from ndspark.compress.report.figures import Report, format_metric
from ndspark.ml import wording

_NOTICEABLE_RATIO = 1.05  # A smaller difference in speed may be noise.


def size_change(report: Report) -> str:
    """Return a phrase such as "3.7× smaller"."""
    ratio = report["before"]["bytes"] / report["after"]["bytes"]
    return _change(ratio, "smaller", "larger", "about the same size")


def speed_change(report: Report) -> str | None:
    """Return a phrase such as "2.1× faster", if the models were timed."""
    speedup = report["after"]["speedup"]
    return _change(speedup, "faster", "slower", "about as fast") if speedup else None


def _change(ratio: float, better: str, worse: str, same: str) -> str:
    if ratio >= _NOTICEABLE_RATIO:
        return f"{ratio:.1f}× {better}"
    return f"{1 / ratio:.1f}× {worse}" if 1 / ratio >= _NOTICEABLE_RATIO else same


def describe_gains(report: Report) -> str:
    """Say how the result's size and speed compare with the original's."""
    if report["is_original"]:
        return "Nothing was gained: the result is the original."
    before, after = report["before"], report["after"]
    sizes = " to ".join(wording.format_size(one["bytes"]) for one in (before, after))
    text = f"The result is {size_change(report)} ({sizes})"
    if speed := speed_change(report):
        times = " to ".join(wording.format_latency(one["latency_ms"]) for one in (before, after))
        text += f" and {speed} ({times} per row)"
    if cascade := report["cascade"]:
        text += f". It is a cascade, in which {cascade['share']:.1%} of the rows go on to the "
        text += "original" if cascade["second_is_original"] else "quantised original"
    return f"{text}."


def describe_losses(report: Report, worst: OutputLoss | None) -> str:
    """Say what the result lost. `worst` is the largest loss that was estimated without labels."""
    if report["is_original"]:
        return "Nothing was lost."
    before, after = report["before"], report["after"]
    sentences = []
    if after["rmse"] is not None:
        sentences.append(f"Its RMS error went from {before['rmse']:.4g} to {after['rmse']:.4g}.")
    elif _has_measured_drop(report):
        values = " to ".join(format_metric(report, one["value"]) for one in (before, after))
        sentences.append(f"Its {report['metric']} went from {values}: {_describe_drop(after)}.")
    elif after["agreement"] is not None:
        sentences.append(_describe_agreement(report))
    confirmation = report["confirmation"]
    if confirmation and confirmation["drop"] is not None:
        count = f"{confirmation['rows']:,} rows"
        if confirmation["queries"] and (report["corpus"] or report["query_key"]):
            count = f"{confirmation['queries']:,} queries"
        sentences.append(
            f"On {count} that took no part in choosing it, its "
            f"{report['metric'] or 'agreement'} is {_describe_drop(confirmation)}."
        )
    if before["eval_func"] is not None:
        score = "no number" if after["eval_func"] is None else f"{after['eval_func']:.5g}"
        sentences.append(f"Its eval_func went from {before['eval_func']:.5g} to {score}.")
    if worst and _adds_to_the_metric(worst, report):
        sentences.append(_describe_estimate(worst))
    if sentences:
        return " ".join(sentences)
    why = "no output can be compared" if report["mode"] == "data" else "there was no data"
    return f"What it lost was not measured, as {why}."


def define_point(report: Report, worst: OutputLoss | None) -> str | None:
    """Say what a point is, for the measure that the losses are given in."""
    if report["is_original"]:
        return None
    if _has_measured_drop(report):
        return wording.define_point(
            report["metric"], "original", is_relative=report["value_scale"] == 1
        )
    is_gradual = report["agreement_of"] != "answers" and report["after"]["rmse"] is None
    if (report["max_drop"] or is_gradual) and report["after"]["agreement"] is not None:
        return wording.define_point("agreement", "original", is_relative=False)
    if worst is None:
        return None
    return wording.define_point(
        worst.measure, "original", is_relative=worst.measure == "perplexity"
    )


def _describe_agreement(report: Report) -> str:
    after, kind = report["after"], report["agreement_of"]
    percent = f"{after['agreement']:.2f}%"
    if kind == "answers":
        return f"{percent} of its answers are the original's."
    subject = {
        "search": "Its searches agree",
        "order": "Its order agrees",
        "values": "Its values agree",
    }
    text = f"{subject[kind]} {percent} with the original's"
    if after["drop"] is not None:
        text += f": {_describe_drop(after)}"
    if after["overlap"] is not None:
        text += f". It keeps {after['overlap']:.0f}% of each top ten"
    return f"{text}."


def _describe_estimate(loss: OutputLoss) -> str:
    points = f"{loss.points:z.2f} points"
    if loss.measure == "cosine":
        return (
            f"Its {loss.output!r} has a mean cosine of {1 - loss.points / 100:.4f} with the "
            f"original's, which is a loss of {points}."
        )
    return (
        f"By an estimate from the original's outputs, without labels, its {loss.output!r} loses "
        f"{points} of {loss.measure}."
    )


def _has_measured_drop(report: Report) -> bool:
    after = report["after"]
    return None not in (after["drop"], after["value"], report["before"]["value"])


def _adds_to_the_metric(loss: OutputLoss, report: Report) -> bool:
    """Beside a metric, an estimate matters only if it is large or is of another output."""
    if not _has_measured_drop(report):
        says_the_same = report["agreement_of"] != "answers"
        has_agreement = report["after"]["agreement"] is not None and report["after"]["rmse"] is None
        return not (has_agreement and says_the_same and loss.output == report["output"])
    if loss.output != report["output"]:
        return True
    has_search = report["after"]["queries"] is not None  # It says more than a cosine does.
    return loss.points > loss.limit and (loss.measure == SEARCH_MEASURE or not has_search)


def _describe_drop(figures: Report) -> str:
    return wording.describe_drop(figures["drop"], figures["drop_low"], figures["drop_high"])
