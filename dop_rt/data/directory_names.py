"""Encode a label as a directory name that is valid on every file system, and decode it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from urllib.parse import unquote

from dop_rt.errors import UsageError

NONE_OF_THESE = "(none of these)"
"""The display name, and the directory name, for an image with no label."""

_MAX_NAME_BYTES = 255
_UNSAFE_CHARACTER = re.compile(
    r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]|%(?=[0-9a-f]{2})|\A[. ]|[. ]\Z'
    # The first character of a Windows device name, or of a name that dop-rt reserves.
    rf"|\A(?=(?:(?:con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$) *(?:\.|\Z)"
    rf"|(?:__macosx|{re.escape(NONE_OF_THESE)})\Z)).",
    re.IGNORECASE,
)


def make_directory_name(label: str | None, has_collision: bool = False) -> str:
    """Return `label` with the characters that a directory name cannot contain percent-encoded.

    Args:
        label: The label name, or None for "none of these".
        has_collision: Whether another label differs only in case or Unicode normalization, which many file systems
            ignore. The characters that such a file system would fold are then encoded too.

    Raises:
        UsageError: The name is empty or exceeds 255 bytes.
    """
    if label is None:
        return NONE_OF_THESE
    unsafe_indices = {match.start() for match in _UNSAFE_CHARACTER.finditer(label)}
    name = "".join(
        _quote_character(character)
        if index in unsafe_indices or (has_collision and _fold_name(character) != character)
        else character
        for index, character in enumerate(label)
    )
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise UsageError(
            f"the label {label[:40]!r} is too long for a directory name; write it as `short name = prompt text`"
        )
    return name


def make_directory_names(labels: Iterable[str | None]) -> dict[str | None, str]:
    """Return a directory name for each label. The names are distinct even on a case-insensitive file system."""
    folded_names = {label: _fold_name(make_directory_name(label)) for label in labels}
    counts = Counter(folded_names.values())
    return {label: make_directory_name(label, has_collision=counts[name] > 1) for label, name in folded_names.items()}


def parse_directory_name(name: str) -> str | None:
    """Invert `make_directory_name`. A name that it cannot have produced, such as `100%beef`, is returned unchanged."""
    if name == NONE_OF_THESE:
        return None
    try:
        return unquote(name, errors="surrogatepass")
    except UnicodeError:
        return name


def _quote_character(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFD", name.casefold())
