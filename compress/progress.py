"""Estimate the progress of the whole job, so that a bar can show the time that is left."""

from ndspark.compress.execution.runner import Progress

WHOLE = "Whole job"

# How much work each step usually is, in arbitrary units.
_STEP_WORK = {"Sampling": 8, "Weighing": 15, "Measuring": 22, "Fitting": 35, "Evaluating": 10}
_ROWS_PER_UNIT = {"Answering": 2000, "Distilling": 300}  # These two grow with the distilled rows.


class JobProgress:
    """A progress callback that passes each step on to the user's, and adds the whole job's."""

    def __init__(self, callback: Progress | None, models: int, *, fits: bool, distill: int) -> None:
        """`models` is how many the job expects to build. `fits` says whether it refits layers."""
        self._callback = callback
        self._work = dict(_STEP_WORK)
        if not fits:
            self._work["Fitting"] = 0
        for step, rows in _ROWS_PER_UNIT.items():
            self._work[step] = distill // rows
        # The int8 baseline is evaluated too.
        repeats = {"Fitting": models, "Distilling": models, "Evaluating": models + 1}
        self._total = sum(
            workspace * repeats.get(step, 1) for step, workspace in self._work.items()
        )
        self._done = 0.0
        self._last_share: dict[str, float] = {}

    def __call__(self, step: str, done: int, total: int) -> None:
        if self._callback is None:
            return
        share = done / total if total else 1.0
        last_share = self._last_share.get(step, 0.0)
        if share < last_share:  # The step has started again, for the next model.
            last_share = 0.0
        self._done += self._work[step] * (share - last_share)
        self._last_share[step] = share
        self._callback(WHOLE, min(int(100 * self._done / self._total), 99), 100)
        self._callback(step, done, total)

    def finish(self) -> None:
        if self._callback is not None:
            self._callback(WHOLE, 100, 100)
