"""Counts crashes across the restarts of a worker process. It runs in its own process, so it imports no model code."""

from collections import Counter
from collections.abc import Hashable


class CrashCounter:
    """Counts, for each unit of work, the attempts that began and never finished."""

    def __init__(self) -> None:
        self._unfinished_counts: Counter[Hashable] = Counter()

    def begin_attempt(self, key: Hashable) -> int:
        """Record an attempt at `key`, and return the number of earlier attempts that did not finish."""
        self._unfinished_counts[key] += 1
        return self._unfinished_counts[key] - 1

    def finish_attempt(self, key: Hashable) -> None:
        """Record that the latest attempt at `key` finished. Earlier crashes stay counted."""
        self._unfinished_counts[key] -= 1
        if not self._unfinished_counts[key]:
            del self._unfinished_counts[key]
