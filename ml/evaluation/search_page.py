"""The part of the HTML page that shows a query's results."""

import itertools
from collections.abc import Sequence

from ndspark.ml.evaluation.examples import ShownResult
from ndspark.ml.evaluation.formatting import shorten
from ndspark.ml.html_page import escape, jpeg

_MAX_DOCUMENT_LENGTH = 130

STYLE = """
.nd-metrics .results { margin: 2px 0 0; padding-left: 16px; font-size: 13px }
.nd-metrics .results img { display: block; max-height: 64px; max-width: 100% }
.nd-metrics .change { display: block; margin-top: 6px }
"""


def result_lists(results: Sequence[ShownResult]) -> str:
    """Return a titled list for each kind of change, such as the results that were lost."""
    return "".join(
        f'<b class="change">{change}</b><ul class="results">{"".join(map(_item, group))}</ul>'
        for change, group in itertools.groupby(results, lambda result: result.change)
    )


def _item(result: ShownResult) -> str:
    document = result.document
    notes = [(document.name if document else result.key) or ""]
    if ranks := [str(rank) for rank in result.ranks if rank is not None]:
        notes.append(f"rank {' to '.join(ranks)}")
    if result.grade is not None:
        notes.append("relevant" if result.grade == 1 else f"relevant, grade {result.grade:g}")
    heading = f"<small>{escape(' · '.join(filter(None, notes)))}</small>"
    if document is None:
        return f"<li>{heading}It is not among the documents that were searched.</li>"
    text = escape(shorten(" ".join(document.texts), _MAX_DOCUMENT_LENGTH))
    return f"<li>{heading}{text}{jpeg(document.photo) if document.photo else ''}</li>"
