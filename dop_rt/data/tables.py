"""Read delimited tables as editors and spreadsheets save them, detecting the separator and header."""

import csv
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from dop_rt.data.text_files import read_lines
from dop_rt.errors import UsageError

_SEPARATORS = "\t;,|"  # a tie goes to the earlier one, because a cell is more likely to contain a comma than a tab
_MAX_DETECTION_LINES = 200  # the separator and the header are detected in this many lines
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?\s*')  # Excel's optional first line

Row = tuple[int, list[str]]
"""The number of the row's first line, counted from 1, and its cells."""


class Table(NamedTuple):
    """A delimited table whose rows are parsed lazily."""

    separator: str
    header: list[str]  # case-folded and stripped; empty if there is no header
    rows: Iterator[Row]  # the non-empty rows below the header, padded to its length
    title_rows: list[Row]  # the non-empty rows above the header
    header_line_number: int  # 0 if there is no header


class _Layout(NamedTuple):
    """The result of parsing the first lines with one separator."""

    score: tuple[float, ...]  # compared lexicographically; higher is a better fit
    header_row: Row


def read_table(path: str | os.PathLike[str], columns: Collection[str], errors: str = "strict") -> Table:
    """Apply `parse_table` to a file, which stays open until `Table.rows` is exhausted or garbage-collected."""
    return parse_table(read_lines(path, errors), columns, str(path))


def parse_table(lines: Iterable[str], columns: Collection[str], file_name: str) -> Table:
    """Detect the separator and the header, and parse the remaining rows lazily.

    Args:
        lines: The lines, with their line terminators.
        columns: The expected column names, in lower case. The header is the first row that contains the most of them.
        file_name: The name to use in error messages.

    Raises:
        UsageError: A row is not valid CSV. For rows below the header, iterating over `Table.rows` raises it.
    """
    lines = iter(lines)
    first_lines = list(islice(lines, _MAX_DETECTION_LINES))
    separators = _SEPARATORS
    if first_lines and (directive := _SEPARATOR_DIRECTIVE.fullmatch(first_lines[0])):
        separators = directive[1]
        first_lines[0] = "\n"  # preserves the line numbers
    layouts = {separator: _detect_layout(first_lines, separator, columns) for separator in separators}
    separator = max(layouts, key=lambda candidate: layouts[candidate].score)
    header_line_number, header = layouts[separator].header_row
    # If the header has no space after its separators, a leading space may be part of a file name.
    skip_initial_space = not header or any(cell.startswith(" ") for cell in header)
    rows = _iter_rows(chain(first_lines, lines), separator, file_name, header_line_number, skip_initial_space)
    padded_rows = ((line_number, cells + [""] * (len(header) - len(cells))) for line_number, cells in rows)
    title_rows = list(_iter_rows(first_lines[: max(header_line_number - 1, 0)], separator, file_name))
    return Table(separator, _normalize_header(header), padded_rows, title_rows, header_line_number)


def _normalize_header(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').casefold() for cell in cells]


def _detect_layout(lines: list[str], separator: str, columns: Collection[str]) -> _Layout:
    rows: list[Row] = []
    with suppress(UsageError):  # a wrong separator breaks the quoting, and `lines` may end inside a quoted cell
        rows.extend(_iter_rows(lines, separator, file_name=""))
    if not rows:
        return _Layout((), (0, []))
    match_counts = [sum(name in columns for name in set(_normalize_header(cells))) for _, cells in rows]
    match_count = max(match_counts)
    header_index = match_counts.index(match_count)
    header_row = rows[header_index] if match_count else (0, [])
    width_counts = Counter(len(cells) for _, cells in rows[header_index:])
    width = len(header_row[1]) or width_counts.most_common(1)[0][0]
    is_multi_column = width > 1 and (match_count > 0 or width_counts[width] > len(rows) / 2)
    is_single_column_csv = width == 1 and separator == ","
    return _Layout((match_count, is_multi_column, len(rows), width_counts[width], is_single_column_csv), header_row)


def _iter_rows(
    lines: Iterable[str], separator: str, file_name: str, header_line_number: int = 0, skip_initial_space: bool = False
) -> Iterator[Row]:
    """Yield the non-empty rows that start after `header_line_number`."""
    first_line_number = max(header_line_number, 1)
    lines = islice(lines, first_line_number - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_initial_space, strict=True)
    line_number = first_line_number
    try:
        for cells in reader:
            if line_number > header_line_number and any(map(str.strip, cells)):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{file_name}, line {line_number}: {error}; check the quotes, or save the file again as CSV"
        ) from None
