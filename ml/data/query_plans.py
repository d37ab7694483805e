"""Tell from its plan whether a DataFrame gives the same rows, in the same order, in every process.

Ranks that each compute a DataFrame share it out by position. If their copies differ, they repeat
some rows and lose others, and no rank can see that in its own copy.
"""

import contextlib
import io
import re
from dataclasses import dataclass

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ndspark.ml.data.options import LoaderOptions
from ndspark.spark_ext import convert

# A step of the formatted plan has a line such as "(3) Sort", and then its details.
_STEP = re.compile(r"^\(\d+\) (\w+)(.*?)(?=^\(\d+\) |\Z)", re.MULTILINE | re.DOTALL)
_RANDOM_CALL = re.compile(r"\b(?:randn?|randstr|uniform|uuid|shuffle)\(.*")
# A seed that the user leaves out is 64 random bits. People choose far shorter ones.
_DRAWN_SEED = re.compile(r"(?<![\w.#])-?\d{14,}\b(?!\.)")
_SORT_KEY = re.compile(r"(?:\[|, )([^,\[]+?) (?:ASC|DESC) NULLS (?:FIRST|LAST)")
_CHECKPOINT = re.compile(r"RDD\[\d+\] at (localC|c)heckpoint ")
_PYTHON_STEPS = ("BatchEvalPython", "ArrowEvalPython")
# These steps add or drop columns, and leave the rows as they are.
_COLUMN_STEPS = ("Project", "AdaptiveSparkPlan", "ColumnarToRow", *_PYTHON_STEPS)
_CACHE_STEPS = ("InMemoryRelation", "InMemoryTableScan")
_LIMIT_STEPS = ("CollectLimit", "GlobalLimit", "LocalLimit")
_ORDER_KEEPING_STEPS = ("Filter", "Sample", *_COLUMN_STEPS, *_CACHE_STEPS, *_LIMIT_STEPS)


@dataclass(frozen=True)
class CopyDifference:
    """How two processes' copies of a DataFrame may differ."""

    in_values: bool = False  # Some column is random, which does no harm by itself.
    in_rows: str | None = None  # It says why the rows or their order may differ.

    @property
    def refusal(self) -> str | None:
        if self.in_rows is None:
            return None
        return (
            f"each process computes its own copy of this DataFrame, which {self.in_rows}. The "
            "processes would then repeat some rows and lose others. Write it once with "
            "write_table, and give all of them the table."
        )


@dataclass(frozen=True)
class _Step:
    name: str
    details: str

    @property
    def is_random(self) -> bool:
        return self.name == "Sample" or bool(_RANDOM_CALL.search(self.details))

    @property
    def has_drawn_seed(self) -> bool:
        calls = [self.details] if self.name == "Sample" else _RANDOM_CALL.findall(self.details)
        return any(map(_DRAWN_SEED.search, calls))

    @property
    def sorts_all_rows(self) -> bool:
        is_global_sort = self.name == "Sort" and "], true, " in self.details
        return is_global_sort or self.name == "TakeOrderedAndProject"


def compare_copies(df: DataFrame, options: LoaderOptions, file_count: int) -> CopyDifference:
    """Say how another process's copy may differ from this one, which took so many files."""
    steps = _plan_steps(df)
    if any(step.name == "Scan" and _CHECKPOINT.search(step.details) for step in steps):
        return CopyDifference(in_rows="comes from a checkpoint, whose order nothing can vouch for")
    has_random_udf = any(s.name in _PYTHON_STEPS for s in steps) and not _is_deterministic(df)
    is_random = [s.has_drawn_seed or (has_random_udf and s.name in _PYTHON_STEPS) for s in steps]
    if any(is_random):
        later_steps = steps[is_random.index(True) :]
        selects_by_value = options.filter is not None or options.part or options.balance
        if selects_by_value or any(s.name not in _COLUMN_STEPS + _CACHE_STEPS for s in later_steps):
            return CopyDifference(in_rows="chooses or orders its rows at random, with no seed")
    shuffles = [index for index, step in enumerate(steps) if step.name == "Exchange"]
    if shuffles and not _is_ordered_after_shuffles(df, steps[shuffles[0] :]):
        return CopyDifference(
            in_rows="has no fixed order: it is joined, grouped, repartitioned or sorted, and does "
            "not end with a sort by columns that tell all its rows apart"
        )
    if shuffles and options.shuffle and file_count > 1:
        return CopyDifference(
            in_rows="is sorted into several files. Spark picks their bounds from a random sample, "
            "and a loader's shuffled order depends on them"
        )
    return CopyDifference(in_values=any(is_random))


def _plan_steps(df: DataFrame) -> list[_Step]:
    """Return the steps of the physical plan, each after its inputs."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        df.select("*").explain("formatted")  # Once `df` has run, its own plan lists steps twice.
    return [_Step(*match) for match in _STEP.findall(printed.getvalue())]


def _is_deterministic(df: DataFrame) -> bool:
    """Ask Spark, which refuses a join whose condition is not deterministic. Nothing is run."""
    one_row = df.sparkSession.range(1)
    try:
        _ = one_row.join(one_row.toDF("other"), df.exists()).schema
    except AnalysisException as error:
        return "NON_DETERMINISTIC" not in str(error)
    return True


def _is_ordered_after_shuffles(df: DataFrame, steps: list[_Step]) -> bool:
    """Tell whether these steps, from the first shuffle on, end in a sort that leaves no ties.

    The order in which rows come out of a shuffle depends on which executor answers first.
    """
    sorts = [index for index, step in enumerate(steps) if step.sorts_all_rows]
    if not sorts:
        return False
    before, sort, after = steps[: sorts[-1]], steps[sorts[-1]], steps[sorts[-1] + 1 :]
    if any(step.is_random or step.name in _LIMIT_STEPS for step in before[1:]):
        return False  # Which rows those keep depends on the order that they get.
    for step in after:
        if step.name not in _ORDER_KEEPING_STEPS and "SinglePartition" not in step.details:
            return False
    keys = _SORT_KEY.findall(sort.details)  # Each is like "id#7L".
    names = [key.rpartition("#")[0] for key in keys]
    if "_nondeterministic" in names:  # This is a seeded random number, which has no ties.
        return True
    is_still_there = all(key in steps[-1].details for key in keys)
    if not keys or not is_still_there or not set(names) <= set(df.columns):
        return False
    counts = df.groupBy(*map(convert.column, names)).agg(F.count("*").alias("_ndspark_rows"))
    return counts.where("_ndspark_rows > 1").isEmpty()
