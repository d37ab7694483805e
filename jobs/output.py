"""What a job prints: progress on stderr, then its result on stdout, as text or as JSON."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import MofNCompleteColumn, Progress, TaskID

# A bar's time left is estimated over this period. Rich's 30 seconds can be less than one step.
_SPEED_ESTIMATE_SECONDS = 3600
FAILED_EXIT_CODE = 3  # The job ran to its end, but its result failed a gate or has collapsed.


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(stage, done, total)`, which shows one bar for each stage."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns,
        console=console,
        redirect_stdout=False,
        speed_estimate_period=_SPEED_ESTIMATE_SECONDS,
    ) as bars:
        stages: dict[str, TaskID] = {}

        def report(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage)
            bars.update(stages[stage], completed=done, total=total)

        yield report


def show(facts: Mapping[str, Any], as_json: bool, *text: RenderableType) -> None:
    """Print the facts as JSON, or else the text. Nothing in the text is read as markup."""
    if as_json:
        print(json.dumps(facts))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for part in text:
        console.print(part, soft_wrap=isinstance(part, str))
