"""The names that a table stores for its class numbers, and how far they can be trusted."""

from collections.abc import Iterable, Mapping

LabelNames = Mapping[int, str]  # This has the name of each of the table's own class numbers.


class DeclaredNames(dict[int, str]):
    """The names that a column declares for its numbers, as Hugging Face's `ClassLabel` does.

    Some of these classes may not occur. A list of such labels is a list of classes, and never a 0
    or 1 for each class. The label -1 means that there is none.
    """


class UnprovenNames(dict[int, str]):
    """The names that a column has in its files, where the user may since have renumbered it."""


class UnpairedNames(dict[int, str]):
    """The values of a column `category` that does not pair up one to one with the labels.

    It may be about something else. Or the table may join two that number their classes differently.
    """

    def __init__(self, pairs: Iterable[tuple[int, str]]) -> None:
        self.pairs = sorted(pairs)
        super().__init__(self.pairs)
