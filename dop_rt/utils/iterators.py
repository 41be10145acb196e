"""Iterator adapters for overlapping a producer with its consumer."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def prefetch[Item](items: Iterable[Item], depth: int) -> Iterator[Item]:
    """Yield `items` in order, each only after the next `depth` have been produced."""
    buffer = deque[Item]()
    for item in items:
        buffer.append(item)
        if len(buffer) > depth:
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()


@contextmanager
def defer_error[Item](items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """Yield an iterator that stops where `items` raises, and raise that exception when the block ends.

    The block can therefore finish the items that it has buffered.
    """
    errors: list[Exception] = []

    def iter_until_error() -> Iterator[Item]:
        try:
            yield from items
        except Exception as error:
            errors.append(error)

    yield iter_until_error()
    if errors:
        raise errors.pop()
