"""Apply other thresholds to the rows of a results file, from the scores that the rows hold."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from dop_rt.config import KeyParts
from dop_rt.config.classifier_key import LABEL_THRESHOLDS_SEPARATOR
from dop_rt.errors import UsageError
from dop_rt.results.formats import Row
from dop_rt.results.label_edits import format_checksum, get_labels, is_label_edited
from dop_rt.results.metadata import RunMetadata, get_base_run_id
from dop_rt.results.reader import ResultsReader
from dop_rt.utils.logging import logger

# It takes the position of the adaptation's key in a run id, so the row is reclassified like one of another adaptation.
_STALE_SUFFIX = "-stale"


class ThresholdChange:
    """Converts the rows of a run that differs from the current one only in its thresholds.

    Args:
        previous: The run that wrote the rows. If its per-label thresholds are unknown, `min_score` is a float although
            `run` has their suffix.
        current: The run that resumes the file.
    """

    def __init__(self, previous: RunMetadata, current: RunMetadata) -> None:
        self.previous = previous
        self._current = current
        self._old, self._new = previous.thresholds, current.thresholds
        self._base_run_id = get_base_run_id(current.run)
        self._convertible_run_id = get_base_run_id(previous.run) + current.run.removeprefix(self._base_run_id)
        self._changed_count = self._stale_count = 0

        # The labels whose outcome may change in each direction, although their own score is not in a row.
        has_label_suffix = LABEL_THRESHOLDS_SEPARATOR in get_base_run_id(previous.run)
        are_unknown = has_label_suffix and not self._old.label_min_scores
        self._raised_labels, self._lowered_labels = set[str](), list[str]()
        for label in sorted(current.labels, key=self._new.get_min_score):
            difference = self._new.get_min_score(label) - self._old.get_min_score(label)
            if are_unknown or difference > 0:
                self._raised_labels.add(label)
            if are_unknown or difference < 0 or self._new.min_cosine < self._old.min_cosine:
                self._lowered_labels.append(label)

    def convert_row(self, row: Row) -> None:
        """Give `row` the current run id and labels, or mark it as stale. The user's labels are not modified."""
        if "error" in row:
            return
        is_edited = is_label_edited(row)
        labels = None
        if row["run"] == self._convertible_run_id:
            labels = get_labels(row) if is_edited else self._select_labels(row)
        if labels is None:
            row["run"] = self._base_run_id + _STALE_SUFFIX
            self._stale_count += 1
            return
        row["run"] = self._current.run
        if labels != get_labels(row):
            row["label"] = labels[0] if labels else None
            if self._current.multi_label:
                row["labels"] = labels
            row["label_checksum"] = format_checksum(row["label"], row.get("labels"))
            self._changed_count += 1

    def log_counts(self) -> None:
        logger.info("the new thresholds change the labels of %s existing rows", f"{self._changed_count:,}")
        if self._stale_count:
            logger.info("%s rows need scores that they do not hold, so they are reclassified", f"{self._stale_count:,}")

    def _select_labels(self, row: Row) -> list[str] | None:
        """Return the labels of `row` under the new thresholds, or None if the row does not determine them."""
        top, old_labels = row["top"], get_labels(row)
        if not top or top[0]["score"] != row["score"]:  # the user removed a column
            return None
        if not self._current.multi_label:
            top = top[:1]
        elif len(top) < len(self._current.labels) and self._may_change_unlisted_label(row):
            return None
        labels = []
        for rank, entry in enumerate(top):
            label, cosine = entry["label"], None if rank else row.get("cosine")
            if self._new.passes_score(label, entry["score"]):
                passes_cosine = self._passes_cosine(cosine, label in old_labels)
                if passes_cosine is None:
                    return None
                labels += [label] * passes_cosine
        if self._current.multi_label:
            listed_labels = {entry["label"] for entry in top}
            unlisted_labels = [label for label in old_labels if label not in listed_labels]
            labels += [label for label in unlisted_labels if self._new.passes_score(label, top[-1]["score"])]
        return None if labels != old_labels and self._may_be_example(row) else labels

    def _passes_cosine(self, cosine: float | None, has_passed: bool) -> bool | None:
        """Return None if it is unknown. A row has only the best label's `cosine`."""
        if cosine is not None:
            return self._new.passes_cosine(cosine)
        return self._new.min_cosine <= (self._old.min_cosine if has_passed else -1) or None

    def _may_change_unlisted_label(self, row: Row) -> bool:
        """Return whether a label below `--top-k` needs its own score, of which the last listed is an upper bound."""
        listed_labels, old_labels = {entry["label"] for entry in row["top"]}, set(get_labels(row))
        max_score = row["top"][-1]["score"]
        for label in old_labels - listed_labels:
            is_stricter = label in self._raised_labels or self._new.min_cosine > self._old.min_cosine
            if is_stricter and self._new.passes_score(label, max_score):
                return True
        for label in self._lowered_labels:  # by ascending threshold
            if not self._new.passes_score(label, max_score):
                break
            if label not in listed_labels and label not in old_labels:
                return True
        return False

    def _may_be_example(self, row: Row) -> bool:
        """An example keeps its labels under any threshold. Its scores are 0 or 1, unless it is "none of these"."""
        counts = self._current.example_label_counts
        is_unlabelled = row["label"] is None and not self._current.multi_label
        has_forced_scores = all(entry["score"] in (0, 1) for entry in row["top"])
        return (is_unlabelled and 0 in counts) or (has_forced_scores and bool(counts))


def find_threshold_change(reader: ResultsReader, current: RunMetadata) -> ThresholdChange | None:
    """Return the conversion of the rows of `reader`, or None unless only their thresholds differ from `current`'s.

    If the sidecar is missing, `reader.metadata` is set to the run that was recognized.
    """
    key_parts = current.key_parts
    run_id = next((str(record["run"]) for _, record in reader.open_parser() if record.get("run")), current.run)
    base_run_id = get_base_run_id(run_id)
    if not key_parts or base_run_id == get_base_run_id(current.run):
        return None
    if sidecar := reader.metadata:
        with suppress(UsageError):
            if key_parts.replace_thresholds(sidecar.min_score, sidecar.min_cosine).compute_base_run_id() == base_run_id:
                return ThresholdChange(sidecar, current)
        return None
    for min_score, min_cosine in _iter_likely_thresholds(key_parts):
        if base_run_id.startswith(key_parts.replace_thresholds(min_score, min_cosine).compute_base_run_id()):
            reader.metadata = replace(current, run=run_id, min_score=min_score, min_cosine=min_cosine)
            return ThresholdChange(reader.metadata, current)
    return None


def _iter_likely_thresholds(key_parts: KeyParts) -> Iterator[tuple[float, float]]:
    """Yield (min_score, min_cosine) pairs to compare with a run id, which is a hash of them."""
    current = key_parts.output.thresholds
    min_scores = [current.default_min_score, 0.0, 0.5, *(hundredths / 100 for hundredths in range(101))]
    return product(dict.fromkeys(min_scores), {current.min_cosine, -1.0})
