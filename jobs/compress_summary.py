"""A compression report for the terminal: a table of figures, and a few sentences."""

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ndspark.compress.report import figures, sentences
from ndspark.compress.report.figures import Report
from ndspark.ml import wording


def summary(report: Report) -> list[RenderableType]:
    """Return what to print for a result. The caller prints its warnings and failures."""
    on_stderr = [*report["failures"], *report["warnings"]]
    return [
        *(["This result has failed."] if report["failures"] else []),
        report["gains"],
        report["headline"],
        *filter(None, [report["point"]]),
        "",
        *wording.titled_lines(sentences.sources(report)),
        _figures_table(report),
        *sentences.describe_changes(report),
        *sentences.describe_distillation(report),
        *sentences.describe_measurements(report),
        *(note for note in report["notes"] if note not in on_stderr),
    ]


def _figures_table(report: Report) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for title in figures.compared_models(report):
        table.add_column(title, justify="right", overflow="fold")
    for figure in figures.figures(report):
        table.add_row(Text(figure.title), *figures.table_cells(figure, report))
    return table
