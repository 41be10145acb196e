"""Parse `min_score`, and decide whether a label passes the thresholds."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real

from dop_rt.errors import UsageError

MinScore = float | Mapping[str, float]
"""The score threshold of every label, or the thresholds by label name."""

OTHER_LABELS = ""  # in a `MinScore` mapping, the key of the labels that have no key of their own

# A results file has six decimals. Comparing at that precision gives a row the same labels as its prediction.
SCORE_DECIMALS = 6
_ROUNDING_ERROR = 0.5 / 10**SCORE_DECIMALS
_MAX_ECHOED_LENGTH = 80
_MAX_LISTED_LABELS = 10


def get_default_min_score(multi_label: bool) -> float:
    return 0.5 if multi_label else 0.0


def parse_min_score(value: object, default: MinScore) -> MinScore:
    """Return `value` as a float if every label has the same threshold, and otherwise as a dict with `OTHER_LABELS`.

    Args:
        value: None, a number, a mapping from label names to numbers, or a list of `[LABEL=]X` strings.
        default: Applies to the labels that `value` has no threshold for. It is the result of an earlier call.

    Raises:
        UsageError: A threshold is not a number from 0 to 1.
    """
    items: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple) and all(isinstance(argument, str) for argument in value):
        items = map(_parse_argument, value)
    else:
        items = [] if value is None else [(OTHER_LABELS, value)]
    min_scores = dict(_validate_item(label, min_score) for label, min_score in items)
    if OTHER_LABELS not in min_scores:
        min_scores = _to_dict(default) | min_scores
    other_min_score = min_scores[OTHER_LABELS]
    return min_scores if len(min_scores) > 1 else other_min_score


def _to_dict(min_score: MinScore) -> dict[str, float]:
    return dict(min_score) if isinstance(min_score, Mapping) else {OTHER_LABELS: min_score}


def _parse_argument(argument: str) -> tuple[str, float]:
    label, separator, number = argument.rpartition("=")  # a label can contain "=", and a number cannot
    with suppress(ValueError):
        if label.strip() or not separator:
            return label.strip(), float(number)
    raise UsageError(f"min_score must be a number or LABEL=NUMBER, not {argument[:_MAX_ECHOED_LENGTH]!r}")


def _validate_item(label: object, min_score: object) -> tuple[str, float]:
    if not isinstance(label, str):
        raise UsageError(f'a key of min_score must be a label name, or "" for all other labels, not {label!r}')
    name = f"min_score of {label[:_MAX_ECHOED_LENGTH]!r}" if label else "min_score"
    if not isinstance(min_score, Real) or isinstance(min_score, bool):
        raise UsageError(f"{name} must be a finite number, not {min_score!r:.{_MAX_ECHOED_LENGTH}}")
    if min_score < 0 or not min_score <= 1:
        raise UsageError(f"{name} must be at least 0 and at most 1, not {min_score!r}")
    return label, float(min_score)


def _compute_lower_bound(threshold: float) -> float:
    """Return the lowest value that reaches `threshold` when both are rounded to `SCORE_DECIMALS`."""
    return round(threshold, SCORE_DECIMALS) - _ROUNDING_ERROR


class Thresholds:
    """The thresholds of one label set. Predictions, the server, results files and the report all apply these.

    Args:
        min_score: The result of `parse_min_score`.
        min_cosine: The cosine threshold of every label.

    Attributes:
        default_min_score: The threshold of the labels that are not in `label_min_scores`.
        label_min_scores: The thresholds that were given by label name.
        lowest_passing_score: No label passes with a lower score.
    """

    def __init__(self, min_score: MinScore, min_cosine: float = -1.0) -> None:
        self.min_cosine = min_cosine
        self.label_min_scores = _to_dict(min_score)
        self.default_min_score = self.label_min_scores.pop(OTHER_LABELS)
        self._default_bound = _compute_lower_bound(self.default_min_score)
        self._label_bounds = {label: _compute_lower_bound(value) for label, value in self.label_min_scores.items()}
        self._cosine_bound = _compute_lower_bound(min_cosine)
        self.lowest_passing_score = min([self._default_bound, *self._label_bounds.values()])

    def get_min_score(self, label: str) -> float:
        return self.label_min_scores.get(label, self.default_min_score)

    def get_min_scores(self, label_names: Sequence[str]) -> dict[str, float]:
        """Return the threshold of each of `label_names`, after `validate_labels`."""
        self.validate_labels(label_names)
        return {label: self.get_min_score(label) for label in label_names}

    def passes_score(self, label: str, score: float) -> bool:
        return score >= self._label_bounds.get(label, self._default_bound)

    def passes_cosine(self, cosine: float) -> bool:
        return cosine >= self._cosine_bound

    def validate_labels(self, label_names: Collection[str]) -> None:
        """Raise `UsageError` if a threshold is for a label that is not in `label_names`."""
        if self.label_min_scores and (unknown_labels := sorted(self.label_min_scores.keys() - set(label_names))):
            from difflib import get_close_matches

            label = unknown_labels[0][:_MAX_ECHOED_LENGTH]
            suggestions = get_close_matches(label, label_names, 1) or list(label_names)
            hint = ", ".join(map(repr, suggestions[:_MAX_LISTED_LABELS]))
            hint += ", ..." if len(suggestions) > _MAX_LISTED_LABELS else ""
            hint = f"one of {hint}" if len(suggestions) > 1 else hint
            raise UsageError(f"min_score names {label!r}, which is not a label; use {hint}")
