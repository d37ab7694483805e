"""The sentence that comes first wherever a result is shown. It says what the result has lost."""

from ndspark.compress.plan.trial import Trial


def headline(result: Trial, metric: str | None) -> str:
    """`metric` names what the result's drop is of, if that is more than its agreement."""
    if result.is_original:
        return "Loss: none. The result is the original."
    before, after = result.before, result.after
    parts = []
    if after["drop"] is not None and metric is not None:
        parts.append(f"{after['drop']:.2f} points of {metric}, measured")
    if before["eval_func"] is not None:
        score = "no number" if after["eval_func"] is None else f"{after['eval_func']:.5g}"
        parts.append(f"eval_func went from {before['eval_func']:.5g} to {score}")
    if worst := result.quality.worst_loss:
        parts.append(f"about {worst.points:.2f} points of {worst.measure} in {worst.output!r}")
        if worst.counts_answers:
            parts[-1] += ", estimated without labels"
    return f"Loss: {'; '.join(parts) or 'not measured, as there was no data'}."
