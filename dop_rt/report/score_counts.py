"""Count each label's scores, so that the page can tell exactly how many rows a threshold keeps."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable

SLIDER_STOPS = (
    *(hundredths / 100 for hundredths in range(100)),
    *(0.993, 0.995, 0.997, 0.998, 0.999, 0.9995, 0.9998, 0.9999, 0.99995, 0.99999, 1.0),  # scores crowd near 1
)


class ScoreCounts:
    """The scores of all rows, by label. The label None has each row's top score."""

    def __init__(self) -> None:
        self._scores: defaultdict[str | None, array[float]] = defaultdict(lambda: array("d"))

    def add(self, label: str | None, score: float) -> None:
        self._scores[label].append(score)

    def compute_histogram(self, label: str | None, thresholds: Iterable[float]) -> list[tuple[float, int]]:
        """Return (lower edge, count) for the non-empty bins. The edges are `SLIDER_STOPS` and `thresholds`."""
        edges = sorted({*SLIDER_STOPS, *thresholds})
        counts = Counter(max(0, bisect_right(edges, score) - 1) for score in self._scores.get(label, ()))
        return [(edges[index], count) for index, count in sorted(counts.items())]
