"""Escape text reversibly, so that it fits on one line and a spreadsheet does not evaluate it as a formula."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
LITERAL_BACKSLASH_PATHS = os.sep == "\\"
"""On Windows a backslash in a path is a separator, and never starts an escape sequence."""

_ESCAPE_BODY = r"[tnr]|x(?:[0189][0-9a-f]|7f)|u(?:202[89]|d[89a-f][0-9a-f]{2})"  # the part after the backslash
_AMBIGUOUS_BACKSLASHES = re.compile(rf"(?<!\\)\\+(?={_ESCAPE_BODY}|{UNPRINTABLE.pattern})")
_ESCAPE_SEQUENCE = re.compile(rf"(?<!\\)(\\+)({_ESCAPE_BODY})")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "'")


def escape_unprintable(text: str) -> str:
    """Replace control characters, and a file name's non-UTF-8 bytes, with backslash escape sequences."""
    return text if text.isprintable() else UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_cell(text: str, literal_backslashes: bool = False) -> str:
    """Escape unprintable characters, and prefix an apostrophe if a spreadsheet would read `text` as a formula.

    Unless `literal_backslashes` is set, a backslash that would be read as an escape sequence is doubled.
    """
    if "\\" in text and not literal_backslashes:
        text = _AMBIGUOUS_BACKSLASHES.sub(lambda match: match[0] * 2, text)
    prefix = "'" if text.lstrip().startswith(_FORMULA_PREFIXES) else ""
    return prefix + escape_unprintable(text)


def unescape_cell(cell: str, literal_backslashes: bool = False) -> str:
    """Invert `escape_cell`. A leading apostrophe that precedes no formula, as in `'90s`, is part of the text."""
    if "'" not in cell and "\\" not in cell:
        return cell
    unescaped = _ESCAPE_SEQUENCE.sub(_decode_escape_sequence, cell)
    has_prefix = unescaped.startswith("'") and unescaped[1:].lstrip().startswith(_FORMULA_PREFIXES)
    text = cell if literal_backslashes else unescaped
    return text[1:] if has_prefix else text


def _decode_escape_sequence(match: re.Match[str]) -> str:
    backslashes, body = match.groups()
    pair_count, is_escape = divmod(len(backslashes), 2)
    return "\\" * pair_count + (f"\\{body}".encode().decode("unicode_escape") if is_escape else body)


class LabelMatcher:
    """Restores label names that a spreadsheet has reformatted: `007` to `7`, `1` to `1.0`, or `true` to `TRUE`."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = set(labels)
        keys = {label: self._normalize_text(label) for label in self.labels}
        key_counts = Counter(keys.values())
        self._labels_by_key = {key: label for label, key in keys.items() if key_counts[key] == 1}

    def restore(self, text: str) -> str:
        """Return the only label that `text` matches, or `text` itself if it matches none or several."""
        if text in self.labels or not self.labels:
            return text
        return self._labels_by_key.get(self._normalize_text(text), text)

    @staticmethod
    def _normalize_text(text: str) -> str:
        try:
            return repr(float(text.replace(",", ".")))
        except ValueError:
            return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
