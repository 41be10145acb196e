"""One pass over a results file: statistics of all rows, and a bounded selection of images to review."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import chain, islice
from typing import NamedTuple

from dop_rt.config.thresholds import Thresholds, get_default_min_score
from dop_rt.data.corrections import Correction, Corrections
from dop_rt.report.grouped_top_k import GroupedTopK
from dop_rt.report.score_counts import SLIDER_STOPS, ScoreCounts
from dop_rt.results import ResultsReader
from dop_rt.results.formats import Row
from dop_rt.results.label_edits import is_label_edited

LabelPair = tuple[str, ...]  # two labels, sorted

_MAX_LISTED_FAILURES = 500
_MAX_LISTED_PAIRS = 20
_MAX_TRACKED_PAIRS = 1000
_MIN_CONFUSABLE_RATIO = 0.5  # the top two labels are confusable if second score / top score is at least this
_MIN_SAMPLE_SIZE = 50  # a smaller sample would not cover the range of scores
_STOPS_PER_BAND = 5


class Candidate(NamedTuple):
    """A label that its threshold decides. The bounds of its score differ if it ranks below --top-k."""

    label: str
    lower_bound: float
    upper_bound: float


class ImageEntry(NamedTuple):
    """A classified row. Entries sort by ascending confidence, then by row order."""

    confidence: float  # the top score; in a multi-label run, the minimum distance from a score to its threshold
    row_index: int
    row: Row
    labels: list[str]  # the predicted labels; empty for "none of these"
    top_scores: dict[str, float]  # by descending score
    candidates: list[Candidate]
    dataset_labels: list[str] | None  # in a row of `dop-rt eval -o`, whose `confidence` is its index
    confusable_pair: LabelPair | None
    correction: Correction | None


def _get_dataset_labels(row: Row) -> list[str] | None:
    if (value := row.get("dataset_label")) is None:
        return None
    return list(map(str, value if isinstance(value, list) else [value]))


class ResultsSummary:
    """Reads `results` once, and keeps the statistics and the images that the report shows.

    Args:
        results: The rows to summarize.
        corrections: The content of an existing corrections file.
        max_images: The maximum number of uncorrected images to select. Corrected images have a separate limit of
            the same size.
    """

    def __init__(self, results: ResultsReader, corrections: Corrections, max_images: int) -> None:
        self.results = results
        self.corrections = corrections
        self._max_images = max_images
        metadata = results.metadata
        self.multi_label = bool(metadata and metadata.multi_label)
        self.thresholds = metadata.thresholds if metadata else Thresholds(get_default_min_score(multi_label=False))
        self.has_dataset_labels = False

        self.classified_count = 0
        self.failure_count = 0
        self.failures: list[tuple[str, str]] = []  # (path, error message)
        # The label None means "none of these".
        self.label_counts: Counter[str | None] = Counter(dict.fromkeys(metadata.labels if metadata else (), 0))
        self.score_counts = ScoreCounts()
        self.pair_counts: Counter[LabelPair] = Counter()

        self._least_confident = GroupedTopK[ImageEntry](max_images)
        self._least_confident_by_label = GroupedTopK[ImageEntry](max_images)
        self._sample_size = max_images // 4 if max_images >= 4 * _MIN_SAMPLE_SIZE else 0
        self._sample_by_score = GroupedTopK[ImageEntry](self._sample_size)
        self._corrected_entries = GroupedTopK[ImageEntry](max_images)
        max_images_per_pair = max_images // (10 * _MAX_LISTED_PAIRS)  # the listed pairs share a tenth of the images
        self._least_confident_by_pair: defaultdict[LabelPair, GroupedTopK[ImageEntry]] = defaultdict(
            lambda: GroupedTopK(max_images_per_pair)
        )

        for row in results:
            if "error" in row:
                self._add_failure(row)
            else:
                self._add_prediction(row)

    def get_top_pairs(self) -> list[tuple[LabelPair, int]]:
        """Return the most frequent confusable pairs with their image counts."""
        return self.pair_counts.most_common(_MAX_LISTED_PAIRS)

    def select_entries(self) -> list[ImageEntry]:
        """Return the images to review, by ascending confidence.

        Half of `max_images` are the least confident overall. Then come the least confident of every listed pair, a
        sample of every label's range of scores, by which to choose its threshold, and the least confident of every
        label in round-robin order. Corrected images are added beyond that limit.
        """
        least_confident = list(self._least_confident)
        if self.has_dataset_labels:
            return sorted([*least_confident, *self._corrected_entries])
        candidates = chain(
            least_confident[: (self._max_images + 1) // 2],
            (entry for pair, _ in self.get_top_pairs() for entry in self._least_confident_by_pair[pair]),
            self._sample_by_score,
            self._least_confident_by_label,
            least_confident,
        )
        unique_candidates = {entry.row_index: entry for entry in candidates}
        return sorted([*islice(unique_candidates.values(), self._max_images), *self._corrected_entries])

    def _add_failure(self, row: Row) -> None:
        self.failure_count += 1
        if self.failure_count <= _MAX_LISTED_FAILURES:
            self.failures.append((row["path"], str(row["error"])))

    def _add_prediction(self, row: Row) -> None:
        if "labels" in row and not self.multi_label:
            self.multi_label = True
            self.thresholds = Thresholds(get_default_min_score(multi_label=True))
        entry = self._make_entry(row)
        self._update_statistics(entry)
        if entry.correction or is_label_edited(row):
            self._corrected_entries.add(entry, entry.confidence)
        else:
            self._add_review_candidate(entry)

    def _make_entry(self, row: Row) -> ImageEntry:
        predicted_scores = {} if row["label"] is None else {row["label"]: row["score"]}
        top_scores = {item["label"]: item["score"] for item in row["top"]} or predicted_scores
        top_score, second_score, *_ = *top_scores.values(), 0, 0
        get_min_score = self.thresholds.get_min_score
        is_confusable = (
            second_score > 0
            and second_score >= _MIN_CONFUSABLE_RATIO * top_score
            and (not self.multi_label or top_score >= get_min_score(next(iter(top_scores))))
        )
        confusable_pair = tuple(sorted(islice(top_scores, 2))) if is_confusable else None
        confidence: float
        if (dataset_labels := _get_dataset_labels(row)) is not None:
            self.has_dataset_labels = True
            confidence = self.classified_count
        elif self.multi_label and top_scores:
            confidence = min(abs(score - get_min_score(label)) for label, score in top_scores.items())
        else:
            confidence = row["score"]
        labels = row.get("labels", list(predicted_scores))
        correction = self._find_correction(row) if self.corrections else None
        candidates = self._list_candidates(row, labels, top_scores)
        return ImageEntry(
            confidence,
            self.classified_count,
            row,
            labels,
            top_scores,
            candidates,
            dataset_labels,
            confusable_pair,
            correction,
        )

    def _list_candidates(self, row: Row, labels: list[str], top_scores: dict[str, float]) -> list[Candidate]:
        """Omit the labels that the user, an example or --min-cosine decides."""
        if is_label_edited(row):
            return []
        thresholds, candidates = self.thresholds, []
        for rank, (label, score) in enumerate(islice(top_scores.items(), None if self.multi_label else 1)):
            fails_cosine = not rank and not thresholds.passes_cosine(row.get("cosine") or 0)
            is_rejected = fails_cosine or (self.results.metadata and thresholds.passes_score(label, score))
            if label in labels or not is_rejected:
                candidates.append(Candidate(label, score, score))
        for label in labels:
            if label not in top_scores:
                upper_bound = min(top_scores.values(), default=1.0)
                candidates.append(Candidate(label, min(thresholds.get_min_score(label), upper_bound), upper_bound))
        return candidates

    def _find_correction(self, row: Row) -> Correction | None:
        resolver = self.results.path_resolver
        return self.corrections.find_correction(resolver.canonicalize(resolver.resolve_file(row)), row.get("content"))

    def _update_statistics(self, entry: ImageEntry) -> None:
        self.classified_count += 1
        for label in entry.labels or (None,):
            self.label_counts[label] += 1
        for label in chain(entry.top_scores, entry.dataset_labels or ()):
            self.label_counts.setdefault(label, 0)
        # No threshold removes the user's label.
        scores = dict.fromkeys(entry.labels, 1.0) | {label: score for label, score, _ in entry.candidates}
        for label, score in scores.items():
            self.score_counts.add(label, score)
        if scores and self.multi_label:
            self.score_counts.add(None, max(scores.values()))
        if entry.confusable_pair:
            self.pair_counts[entry.confusable_pair] += 1

    def _add_review_candidate(self, entry: ImageEntry) -> None:
        self._least_confident.add(entry, entry.confidence)
        if entry.confusable_pair:
            self._least_confident_by_pair[entry.confusable_pair].add(entry, entry.confidence)
            if len(self._least_confident_by_pair) > 2 * _MAX_TRACKED_PAIRS:
                self._evict_rare_pairs()
        if self.multi_label:  # every label has two groups: above and below the threshold
            for label, score in entry.top_scores.items():
                distance = abs(score - self.thresholds.get_min_score(label))
                self._least_confident_by_label.add(entry, distance, (label, label in entry.labels))
        else:
            self._least_confident_by_label.add(entry, entry.confidence, entry.row["label"])
        if len(self.label_counts) <= self._sample_size:
            priority = hash((entry.row_index,))  # pseudo-random, and the same in every process
            for label, score, _ in entry.candidates:
                self._sample_by_score.add(
                    entry, priority, (label, bisect_right(SLIDER_STOPS, score) // _STOPS_PER_BAND)
                )

    def _evict_rare_pairs(self) -> None:
        """Keep images for only the most frequent pairs, because the pair count is quadratic in the label count."""
        for pair in sorted(self._least_confident_by_pair, key=self.pair_counts.__getitem__)[:-_MAX_TRACKED_PAIRS]:
            del self._least_confident_by_pair[pair]
