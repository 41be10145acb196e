"""What the formats of a labels file share: the entry type, the size limits, and the syntax of comments and titles."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dop_rt.errors import UsageError

MAX_ENTRIES = 100_000  # twice `MAX_LABELS`, because repeated labels are merged only after parsing
MAX_CELLS = 1_000_000

_COMMENT = re.compile(r"#(?![^\W_])")
_HASHTAG = re.compile(r"#[^\W\d_]")


class LabelEntry(NamedTuple):
    """One label as a file lists it, before validation."""

    source_location: str
    text: str
    synonyms: Sequence[str] = ()  # if empty, `text` has the syntax of `parse_label`
    is_bare_line: bool = False  # whether `text` is an unquoted line, in which a leading number may be an index


def check_limit(count: int, max_count: int, unit: str, file_name: str) -> None:
    """Raise `UsageError` if `count` exceeds `max_count`. Call it before any work that is proportional to `count`."""
    if count > max_count:
        raise UsageError(f"{file_name} has more than {max_count:,} {unit}; list only the labels, each once")


def is_comment(text: str) -> bool:
    """Return whether `text` starts with a `#` that no letter or digit follows. `#1 pencil` is a label."""
    return _COMMENT.match(text) is not None


def reject_hashtag(line: str, source_location: str) -> None:
    """Raise `UsageError` for a line such as `#sunset`, which may be a label or a label that is commented out."""
    if _HASHTAG.match(line):
        raise UsageError(
            f"{source_location}: {line.strip()[:40]!r} may be a label or a comment; "
            "put a label in double quotes, and a space after the # of a comment"
        )


def is_title(text: str, precedes_blank_line: bool) -> bool:
    """Return whether `text`, which is above a header or a list, is formatted as a title and not as a label."""
    return text.endswith(":") or (precedes_blank_line and text[:1].isupper() and " " in text)


def make_title_error(text: str, source_location: str) -> UsageError:
    return UsageError(
        f"{source_location}: {text[:40]!r} may be a label or a title; "
        "format a label like the lines below it, and start a title with '# '"
    )
