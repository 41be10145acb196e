"""Find the labels that negate another label. A text encoder embeds "not a dog" next to "dog"."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dop_rt.config import Label, OutputConfig
from dop_rt.data.labels import fold_case
from dop_rt.errors import UsageError

_NEGATORS = "not|no|without|neither|(?:anything|everything) (?:but|except|other than)"
_MAY_NEGATE = re.compile(r"no|without|neither|ything", re.IGNORECASE)  # a fast filter: a substring of every negator
_NEGATION = re.compile(rf"(?:(?P<prefix>.+?) )??(?P<negator>{_NEGATORS}) (?P<predicate>.+)")
_NON_PREFIX = re.compile(r"non ?(?P<predicate>\w{3,})")  # with more words, as in "non-alcoholic beer", it is a modifier
_COMPOUND_WORD = re.compile(r"(?i:non|no-)[a-z]+")  # "nonstarter" and "no-hitter" are nouns in a longer label set
_PROHIBITION_SIGN = re.compile(r"no (?:entry|\w+ing|.*turn) (?:sign|symbol|zone|area)s?")
_INTRODUCTION = re.compile(
    r"^(?:(?:this|it|there) (?:is|are) )?"
    r"(?:(?:an? |the )?(?:photo|picture|image) (?:of |with |containing |(?=without |not )))?"
)
_WORD_SEPARATOR = re.compile(r"[-\u2010-\u2015]|(?<=[a-z])(?=[A-Z])")
_FUNCTION_WORDS = frozenset({"a", "an", "the", "any", "with"})
_SUFFIX_PAIRS = (("", "s"), ("", "es"), ("y", "ies"), ("person", "people"), ("man", "men"), ("child", "children"))


class _Negation(NamedTuple):
    """A parsed text such as "person without a hat"."""

    prefix: str  # the words before the negator; empty if the whole text is negated
    predicate: str  # the words after it
    is_certain: bool  # whether it is a negation even if it matches no label, unlike "no entry"


def find_negations(labels: Sequence[Label], output: OutputConfig) -> dict[int, int]:
    """Return a mapping from the index of each negation in `labels` to the index of the label that it negates.

    Only a label's prompt texts make it a negation, so `not_dog = cat | horse` is an ordinary label.

    Raises:
        UsageError: A negation cannot be scored as the complement of another label under `output`.
    """
    candidates = [
        (index, negation)
        for index, label in enumerate(labels)
        for text in label.synonyms
        if _MAY_NEGATE.search(text)
        and (len(labels) == 2 or not _COMPOUND_WORD.fullmatch(text))
        and (negation := _parse_negation(text))
    ]
    if not candidates:
        return {}
    indices_by_key = {
        _compute_match_key(_normalize_text(text)): index
        for index, label in enumerate(labels)
        for text in (*label.synonyms, label.name)
    }
    negations = {}
    for index, negation in candidates:
        key = _compute_match_key(f"{negation.prefix} {negation.predicate}".strip())
        matching_indices = (indices_by_key[form] for form in _iter_inflections(key) if form in indices_by_key)
        if (negated_index := next(matching_indices, index)) != index:
            _check_complement(labels[index], negation, labels[negated_index], len(labels), output)
            negations[index] = negated_index
    for index, negation in candidates:
        if negation.is_certain and index not in negations:
            fix = "add the negated label, use --multi-label to leave unmatched images unlabelled"
            raise _make_negation_error(labels[index], "negates none of the other labels", fix)
    return negations


def _check_complement(
    label: Label, negation: _Negation, negated: Label, label_count: int, output: OutputConfig
) -> None:
    if negation.prefix:
        fix = f"use the labels {negation.predicate!r} and 'not {negation.predicate}'"
        raise _make_negation_error(label, f"negates only part of {negated.name!r}", fix)
    if label_count > 2 and not output.multi_label:
        fix = f"use --multi-label, keep only it and {negated.name!r}"
        raise _make_negation_error(label, f"overlaps every label except {negated.name!r}", fix)
    if output.min_cosine != OutputConfig.min_cosine:
        raise _make_negation_error(label, "has no meaningful cosine", "replace --min-cosine with --min-score")


def _make_negation_error(label: Label, cause: str, fix: str) -> UsageError:
    return UsageError(
        f"{label.source_location}: the model ignores negation, and {label.name!r} {cause}; "
        f"{fix}, or replace its text with a description of what is visible"
    )


def _parse_negation(text: str) -> _Negation | None:
    text = _normalize_text(text)
    if match := _NON_PREFIX.fullmatch(text):
        return _Negation("", match["predicate"], is_certain=False)
    if _PROHIBITION_SIGN.fullmatch(text) or not (match := _NEGATION.fullmatch(text)):
        return None
    prefix = match["prefix"] or ""
    return _Negation(prefix, match["predicate"], is_certain=not prefix and match["negator"] != "no")


def _normalize_text(text: str) -> str:
    """Return the lower-case words of `text`, without final punctuation or an introduction such as "a photo of"."""
    return _INTRODUCTION.sub("", fold_case(_WORD_SEPARATOR.sub(" ", text)).rstrip(".!"))


def _compute_match_key(text: str) -> str:
    """Return a key of the normalized `text` that ignores its introduction, articles and spaces."""
    words = _INTRODUCTION.sub("", text).split()
    content_words = [word for word in words if word not in _FUNCTION_WORDS] or words
    return "".join(content_words)


def _iter_inflections(key: str) -> Iterator[str]:
    """Yield `key`, and then its possible singular and plural forms."""
    yield key
    for singular, plural in _SUFFIX_PAIRS:
        if key.endswith(plural):
            yield key.removesuffix(plural) + singular
        if key.endswith(singular):
            yield key.removesuffix(singular) + plural
