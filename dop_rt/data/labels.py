"""Parse, normalize and validate labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dop_rt.config import Label
from dop_rt.data.label_entries import LabelEntry
from dop_rt.data.label_files import read_label_entries
from dop_rt.errors import UsageError
from dop_rt.utils.logging import logger

MAX_LABELS = 50_000
MAX_LABEL_LENGTH = 500  # characters: far beyond a text encoder's context length, and still fast to tokenize

_CAMEL_CASE = re.compile(r"(?:[A-Z][a-z]{2,}){2,}")
_NUMBERED_LINE = re.compile(r"(?P<number>[0-9]{1,6})(?P<marker>[.):]?\s++|;|,(?![0-9]{3}))(?P<name>[^=]+)")
_SYNSET_LINE = re.compile(r"n[0-9]{8}\s++([^=]+)")

Labels = Iterable[str | Label] | Mapping[str, str | Sequence[str]]
"""Label names or `Label`s, or a mapping from each name to its synonyms."""


def read_labels(path: str | Path) -> list[Label]:
    """Read a labels file.

    Args:
        path: A text file with one label per line, or a CSV, TSV, JSON or YAML file. It is UTF-8, or UTF-16 with a
            byte-order mark.

    Returns:
        The labels in file order, to pass to `Classifier`.

    Raises:
        UsageError: The file is too large, not plain text, malformed or ambiguous, or a label is blank or too long.
        OSError: The file cannot be read.
    """
    entries = read_label_entries(path)
    if unnumbered_texts := _strip_numbering(entries):
        logger.info("%s is a numbered list; the numbers are not part of the labels", path)
        entries = [entry._replace(text=text) for entry, text in zip(entries, unnumbered_texts, strict=True)]
    return [
        make_label(text, location, synonyms) if synonyms else parse_label(text, location)
        for location, text, synonyms, _ in entries
    ]


def _strip_numbering(entries: Sequence[LabelEntry]) -> list[str] | None:
    """Return the texts of a numbered list without their numbers, or None if `entries` are not one.

    The numbers count up from 0 or 1, and are not what distinguishes the labels (`1 star`, `2 stars`).

    Raises:
        UsageError: The numbers may be indices or quantities (`1 bedroom flat`, `2 storey house`).
    """
    matches = [match for entry in entries if (match := _NUMBERED_LINE.fullmatch(entry.text))]
    numbers = [int(match["number"]) for match in matches]
    names = [match["name"].strip() for match in matches]
    is_consecutive = numbers in (list(range(len(entries))), list(range(1, len(entries) + 1)))
    has_distinct_names = len({name.removesuffix("s") for name in names}) > 0.9 * len(names)
    if not is_consecutive or not has_distinct_names:
        return None
    if all(match["marker"] not in (" ", "\xa0") for match in matches):
        return names
    if len(entries) == 1 or not all(entry.is_bare_line for entry in entries):
        return None
    if numbers[0] == 0:  # the class indices of a TensorFlow Lite or Teachable Machine export
        return names
    raise UsageError(
        f"{entries[0].source_location}: the number in {entries[0].text[:40]!r} may be an index or part of the label; "
        "write indices as '1. ', or put each label in double quotes"
    )


def parse_label(line: str, source_location: str) -> Label:
    """Parse `name`, `name = synonym | synonym`, or ImageNet's `n01440764 name, synonym`. See `make_label`."""
    if match := _SYNSET_LINE.fullmatch(line):
        names = [name.strip() for name in match[1].split(",")]
        return make_label(names[0], source_location, names)
    name, separator, synonyms = line.partition(" = ")
    return make_label(name.strip(), source_location, synonyms.split("|") if separator else ())


def make_label(name: str, source_location: str, synonyms: Sequence[str] = ()) -> Label:
    """Create a label whose synonyms are split into words and deduplicated.

    Args:
        name: The name to report in the results.
        source_location: Where the label is defined, for error messages.
        synonyms: The texts to insert into the prompts. The default is `name`.

    Raises:
        UsageError: `name` or a synonym is blank, or a synonym exceeds `MAX_LABEL_LENGTH`.
    """
    texts = synonyms or [name]
    for text in texts:
        if len(text) > MAX_LABEL_LENGTH:
            raise UsageError(
                f"{source_location}: {text[:30]!r}... is too long; the limit is {MAX_LABEL_LENGTH} characters"
            )
    prompt_texts = tuple(dict.fromkeys(map(_split_words, texts)))
    if not name.strip() or not all(prompt_texts):
        raise UsageError(f"{source_location}: the label or one of its synonyms is blank; fill it in, or remove it")
    return Label(name, prompt_texts, source_location)


def _split_words(text: str) -> str:
    """Separate the words of `alarm_clock` and `AnnualCrop` with spaces, but leave `iPod` and `McDonald` unchanged."""
    words = text.replace("_", " ").split()
    return " ".join(re.sub(r"\B(?=[A-Z])", " ", word) if _CAMEL_CASE.fullmatch(word) else word for word in words)


def fold_case(text: str) -> str:
    """Return a key that ignores case, repeated whitespace, underscores and Unicode normalization."""
    return unicodedata.normalize("NFC", _split_words(text)).lower()


def normalize_spelling(name: str) -> str:
    """Return `fold_case(name)` without spaces, to match a label with a directory that is named after it."""
    return fold_case(name).replace(" ", "")


def validate_labels(labels: Labels, min_count: int = 2) -> list[Label]:
    """Convert `labels` to `Label`s in their original order, and merge duplicates.

    A repeated name is merged into its first occurrence, which gains its synonyms.

    Raises:
        UsageError: A label is invalid, two different names have the same prompt texts, or the number of labels is
            below `min_count` or above `MAX_LABELS`.
    """
    first_labels: dict[str, Label] = {}
    synonyms_by_name: defaultdict[str, dict[str, None]] = defaultdict(dict)  # each value is an ordered set
    for label in _iter_labels(labels):
        first_labels.setdefault(label.name, label)
        synonyms_by_name[label.name] |= dict.fromkeys(label.synonyms)
        if len(first_labels) > MAX_LABELS:
            raise UsageError(f"{label.source_location}: too many labels; the limit is {MAX_LABELS:,}")
    merged_labels = [label._replace(synonyms=tuple(synonyms_by_name[name])) for name, label in first_labels.items()]
    prompt_keys = (frozenset(map(fold_case, label.synonyms)) for label in merged_labels)
    kept_indices = deduplicate_labels(merged_labels, prompt_keys, fold_case, _format_prompt_conflict)
    unique_labels = [merged_labels[index] for index in kept_indices]
    if len(unique_labels) < min_count:
        cause = "".join(f"{label.source_location}: {label.name!r} is the only label; " for label in unique_labels)
        raise UsageError(f"{cause}provide at least two different labels, or one with --multi-label")
    return unique_labels


def _iter_labels(labels: Labels) -> Iterator[Label]:
    if isinstance(labels, str | bytes | Path):
        raise UsageError('labels must be a list such as ["dog", "horse"]; for a file, use dop_rt.read_labels(path)')
    for number, label in enumerate(labels, 1):
        if isinstance(label, Label):
            yield label
        elif isinstance(label, str):
            value: Any = labels[label] if isinstance(labels, Mapping) else ()
            synonyms = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            if not all(isinstance(synonym, str) for synonym in synonyms):
                raise UsageError(f"the synonyms of label {number} must be strings, not {value!r}")
            yield make_label(str(label), f"label {number}", synonyms)
        else:
            raise UsageError(f"label {number} must be a string, not {label!r}")


def deduplicate_labels(
    labels: Sequence[Label],
    prompt_keys: Iterable[Hashable],
    normalize_name: Callable[[str], str],
    format_conflict: Callable[[Label, Label], str],
) -> list[int]:
    """Return the indices of the labels to keep. Two labels with identical prompts would halve each other's score.

    Args:
        labels: The labels, with distinct names.
        prompt_keys: One key per label. Keys are equal if the model cannot distinguish the labels' prompts.
        normalize_name: A duplicate is merged into the first label with its key if this makes their names equal.
        format_conflict: Returns the error message for a duplicate and the first label, if their names differ.

    Raises:
        UsageError: Two labels have equal keys and different normalized names.
    """
    first_indices: dict[Hashable, int] = {}
    merges = []
    for index, (label, key) in enumerate(zip(labels, prompt_keys, strict=True)):
        first = labels[first_indices.setdefault(key, index)]
        if first is label:
            continue
        if normalize_name(first.name) != normalize_name(label.name):
            raise UsageError(f"{label.source_location}: {format_conflict(label, first)}")
        merges.append(f"{label.name!r} into {first.name!r}")
    if merges:
        logger.warning("merged labels that the model cannot distinguish: %s", format_first_items(merges))
    return list(first_indices.values())


def _format_prompt_conflict(label: Label, first: Label) -> str:
    return (
        f"{label.name!r} has the same prompt text as {first.name!r}, {label.synonyms[0]!r}, "
        "so the model cannot distinguish them; change one of the texts, or remove one of the labels"
    )


def format_first_items(items: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `items` with commas, and append the number of omitted items."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
