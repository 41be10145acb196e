"""Streaming top-k selection, round-robin across groups, in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import count, islice


class GroupedTopK[Item]:
    """Iterates over the lowest-scoring item of every group, then the second-lowest of every group, and so on.

    Within a round, items are ordered by score, then by insertion order.

    Args:
        k: The maximum number of items to yield.
    """

    def __init__(self, k: int) -> None:
        self._k = k
        self._adds_until_prune = k
        self._insertion_indices = count()
        self._groups: defaultdict[Hashable, list[tuple[float, int, Item]]] = defaultdict(list)
        self._score_limits: dict[Hashable, float] = {}  # an item that reaches its group's limit cannot be selected

    def add(self, item: Item, score: float, group: Hashable = None) -> None:
        if score >= self._score_limits.get(group, math.inf):
            return
        self._groups[group].append((score, next(self._insertion_indices), item))
        self._adds_until_prune -= 1
        if self._adds_until_prune < 0:
            self._prune()

    def __iter__(self) -> Iterator[Item]:
        return (item for *_, item in self._select())

    def _prune(self) -> None:
        """Drop the items beyond the last selected round. Adding items can only lower the number of rounds."""
        round_count = 1 + max((round_index for round_index, *_ in self._select()), default=-1)
        for group, entries in self._groups.items():
            if len(entries) > round_count > 0:
                del entries[round_count:]
                self._score_limits[group] = entries[-1][0]
        self._adds_until_prune = 4 * (self._k + len(self._groups))

    def _select(self) -> Iterator[tuple[int, float, int, Item]]:
        """Sort every group in place, and return the first k (round index, score, insertion index, item) tuples."""
        for entries in self._groups.values():
            entries.sort()
        ranked_entries = (
            (round_index, *entry) for entries in self._groups.values() for round_index, entry in enumerate(entries)
        )
        return islice(sorted(ranked_entries), self._k)
