"""Add the whole job to a user's progress, so that a bar can show the time that is left."""

from ndspark.compress.execution.runner import Progress

# Each step's usual share of the work. The last two are repeated for every model that is built.
_ONCE = {"Sampling": 8, "Weighing": 15, "Measuring": 22}
_EACH = {"Fitting": 35, "Evaluating": 10}
_ROWS_PER_SHARE = {"Answering": 2000, "Distilling": 300}  # roughly, beside a light model's others
WHOLE = "Whole job"


class JobProgress:
    def __init__(
        self, progress: Progress | None, models: int, *, fits: bool, distill: int = 0
    ) -> None:
        self._progress, self._shares = progress, _ONCE | _EACH | ({} if fits else {"Fitting": 0})
        self._total = sum(self._shares[name] * (models + (name == "Evaluating")) for name in _EACH)
        self._total += sum(_ONCE.values())
        self._shares |= {name: distill // rows for name, rows in _ROWS_PER_SHARE.items()}
        self._total += self._shares["Answering"] + self._shares["Distilling"] * models
        self._done, self._reached = 0.0, dict[str, float]()

    def __call__(self, step: str, done: int, total: int) -> None:
        if self._progress:
            share, before = done / total if total else 1.0, self._reached.get(step, 0.0)
            self._done += self._shares[step] * (share - before if share >= before else share)
            self._reached[step] = share
            self._progress(WHOLE, min(int(100 * self._done / self._total), 99), 100)
            self._progress(step, done, total)

    def finish(self) -> None:
        if self._progress:
            self._progress(WHOLE, 100, 100)
