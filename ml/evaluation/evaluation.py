"""The result of `evaluate`."""

import math
from typing import Any

from ndspark.ml.evaluation import page
from ndspark.ml.evaluation.findings import Findings
from ndspark.ml.evaluation.page import Table, figure
from ndspark.ml.html_page import TableCell
from ndspark.ml.metrics.tally import ALL

_FEW_ROWS = 30


class Evaluation(dict[str, Any]):
    """Each metric and count by its name. In a notebook it shows itself as a page."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._order = findings, _worst_first(findings)
        super().__init__(self._flat(ALL))
        if findings.by is not None:
            self["slices"] = [{"value": findings.values[g], **self._flat(g)} for g in self._order]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy or a pickle is the plain figures

    def _flat(self, group: int) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name in self._findings.names:
            flat |= self._findings.results(name, 0, group)
        return flat | self._findings.counts(group)

    def _slices(self) -> list[Table]:
        """A slice is worse only if its whole interval lies beyond the value for all rows."""
        found = self._findings
        if found.by is None or not found.numbers:
            return []
        first, *others = found.numbers
        overall, higher = found.value(first), found.measures[first][0].higher
        rows = []
        for group in self._order:
            low, high = found.around(first, group)
            state = "worse" if (high < overall if higher else low > overall) else ""
            if not state and (found.rows(group) < _FEW_ROWS or math.isinf(low)):
                state = "uncertain"
            value = TableCell(figure(found.value(first, 0, group)), page.between(low, high))
            rest = [TableCell(figure(found.value(name, 0, group))) for name in others]
            name = TableCell(page.slice_name(found.values[group]), f"{found.rows(group):,} rows")
            rows.append([name, value, *rest, TableCell(state, css_class=state)])
        note = (
            f"The worst first. The 95% intervals hold for all {len(rows)} slices together. "
            f"Worse means surely worse than all rows' {figure(overall)}."
        )
        return [Table(f"By {found.by}", [found.by, *found.numbers, ""], rows, note)]

    def _repr_html_(self) -> str:
        found = self._findings
        values = [[TableCell(name), TableCell(figure(found.value(name)))] for name in found.numbers]
        tables = [Table("Metrics", ["Metric", "Value"], values)] if values else []
        tables += self._slices()
        for name in found.numbers:
            each = sorted(self.get(f"{name}_by_class", {}).items(), key=lambda pair: pair[1])
            if rows := [[TableCell(str(key)), TableCell(figure(value))] for key, value in each]:
                tables.append(Table(f"{name} by class", ["Class", name], rows, "The worst first."))
        titles = [f"{name} {figure(found.value(name))}" for name in found.numbers]
        title = next(iter(titles), "Confusion matrix")
        return page.render(found, title, "", [page.counted(found)], [*tables, page.models(found)])


def _worst_first(found: Findings) -> list[int]:
    if not found.numbers:
        return found.groups
    first = found.numbers[0]
    sign = 1 if found.measures[first][0].higher else -1
    values = {group: sign * found.value(first, 0, group) for group in found.groups}
    return sorted(values, key=lambda g: math.inf if math.isnan(values[g]) else values[g])
