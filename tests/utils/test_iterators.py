import itertools

import pytest

from dop_rt.utils.iterators import defer_error, prefetch


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_prefetch_keeps_order_and_reads_depth_ahead(depth):
    assert list(prefetch(range(2), depth)) == [0, 1]
    counter = itertools.count()
    assert list(itertools.islice(prefetch(counter, depth), 5)) == [0, 1, 2, 3, 4]
    assert next(counter) == 5 + depth


def test_defer_error_raises_after_buffered_items():
    def iter_then_fail():
        yield from range(3)
        raise ConnectionError

    received = []
    with pytest.raises(ConnectionError), defer_error(iter_then_fail()) as items:
        received.extend(prefetch(items, 2))
    assert received == [0, 1, 2]
