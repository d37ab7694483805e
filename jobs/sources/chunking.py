"""Group a stream of items into chunks of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def chunks(
    items: Iterable[Item],
    size_of: Callable[[Item], int],
    *,
    max_items: int = 8192,
    max_size: int = 2**21,
) -> Iterator[list[Item]]:
    """Yield lists of items. A list ends at `max_items`, or once its sizes add up to `max_size`."""
    chunk: list[Item] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= max_size or len(chunk) == max_items:
            yield chunk
            chunk = []
            total = 0
    if chunk:
        yield chunk
