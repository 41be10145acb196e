"""Decode the text files that users edit: labels, corrections and results."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import webencodings

from dop_rt.errors import UsageError

_MAX_BOM_BYTES = 3


def read_lines(path: str | os.PathLike[str], errors: str = "strict") -> Iterator[str]:
    """Yield the lines of a file lazily, with their original line terminators and without the byte-order mark.

    Args:
        path: A UTF-8 file, or a UTF-16 file that starts with a byte-order mark.
        errors: The error handler, as for `open`.

    Raises:
        UsageError: The file has another encoding, or is not text.
    """
    with open(path, "rb") as binary_file, suppress(UnicodeDecodeError):
        _, encoding = webencodings.decode(binary_file.peek()[:_MAX_BOM_BYTES], webencodings.UTF8)
        with io.TextIOWrapper(binary_file, encoding.name, errors, newline="") as file:
            first_line = file.readline().removeprefix("\ufeff")
            for line in chain([first_line] if first_line else [], file):
                if "\0" in line:  # UTF-16 without a byte-order mark decodes as UTF-8 with many NUL characters
                    break
                yield line
            else:
                return
    raise UsageError(f"{path} is not UTF-8 text; save it with the UTF-8 encoding")
