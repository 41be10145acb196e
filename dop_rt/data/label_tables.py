"""Find the column and the rows that contain the labels in a table."""

import re
from collections.abc import Iterable, Sequence

from dop_rt.data.label_entries import (
    MAX_CELLS,
    LabelEntry,
    check_limit,
    is_comment,
    is_title,
    make_title_error,
    reject_hashtag,
)
from dop_rt.data.tables import Row, Table, parse_table
from dop_rt.errors import UsageError
from dop_rt.utils.logging import logger

SYNSET_ID = re.compile(r"n[0-9]{8}")
NUMBER = re.compile(r"[-+#]?[0-9][0-9.,]*")


def _expand_spellings(*names: str) -> frozenset[str]:
    return frozenset(name.replace(" ", separator) for name in names for separator in (" ", "_", "-", ""))


_PREFERRED_HEADINGS = _expand_spellings("label", "labels", "display name", "class name", "class names", "class label")
LABEL_HEADINGS = _PREFERRED_HEADINGS | _expand_spellings(
    *("name", "names", "class", "classes", "category", "categories", "label name", "category name"),
    *("tag", "tags", "keyword", "keywords"),
)
_ID_HEADINGS = _expand_spellings(
    "id", "index", "idx", "number", "code", "sku", "#", "class id", "label id", "category id", "path"
)
_KNOWN_HEADINGS = LABEL_HEADINGS | _ID_HEADINGS
_AMBIGUOUS_HEADING = "tag"  # as plausible a label as a heading
_HEADING_TEXT = re.compile(r"(?!(?:n/?a|nan|none|null|unknown|inf|infinity)$)[^\W\d]\D*", re.IGNORECASE)  # not a value
_IDENTIFIER = re.compile(r"[0-9./\\]|^[^a-z]*$")  # a number, a path or an upper-case code
_MAX_TITLE_ROWS = 5


def parse_label_table(lines: list[str], file_name: str) -> Table:
    """Parse `lines` as a table whose header, if any, has a known label or ID heading."""
    return parse_table(lines, _KNOWN_HEADINGS, file_name)


def parse_table_entries(lines: list[str], file_name: str) -> list[LabelEntry]:
    """Return the labels in a delimited table. Raise `UsageError` if its layout is ambiguous."""
    table = parse_label_table(lines, file_name)
    check_limit(len(table.header) * len(lines), MAX_CELLS, "cells", file_name)
    header, rows = table.header, _drop_comments(table.rows)
    if header and _is_header_valid(table, rows, file_name):
        _log_skipped_rows([*_drop_comments(table.title_rows), (table.header_line_number, header)], file_name)
    elif header:
        table = parse_table(lines, (), file_name)
        header, rows = [], _drop_comments(table.rows)
    is_single_column = all(len(_drop_blank_cells(cells)) == 1 for _, cells in rows)
    if is_single_column:
        for line_number, _ in rows:
            reject_hashtag(lines[line_number - 1], f"{file_name}, line {line_number}")
    if not header:
        if table.separator == "|" and any(" = " in cells[0] for _, cells in rows):  # one column, with synonyms
            rows = [(line_number, [lines[line_number - 1]]) for line_number, _ in rows]
        if len(rows) == 1:  # all the labels are on one line
            line_number, cells = rows[0]
            rows = [(line_number, [cell]) for cell in _drop_blank_cells(cells)]
        header, rows = _infer_header(rows, file_name)
    for line_number, cells in rows:
        if header and _drop_blank_cells(cells[len(header) :]):
            raise UsageError(f"{file_name}, line {line_number}: there are more cells than headings; quote the label")
    located_rows = [(f"{file_name}, line {line_number}", cells) for line_number, cells in rows]
    entries = extract_row_entries(header, located_rows, file_name)
    if is_single_column and not header and not any(lines[number - 1].startswith('"') for number, _ in rows):
        return [entry._replace(is_bare_line=True) for entry in entries]
    return entries


def extract_row_entries(header: list[str], rows: list[tuple[str, list[str]]], file_name: str) -> list[LabelEntry]:
    """Return the entries of the label column. Each of `rows` is a source location and the row's cells.

    Raises:
        UsageError: The label column is empty, or several columns are equally likely to be it.
    """
    column_count = max((len(cells) for _, cells in rows), default=0)
    check_limit(column_count * len(rows), MAX_CELLS, "cells", file_name)
    columns = [
        [" ".join(cells[index].split()) if index < len(cells) else "" for _, cells in rows]
        for index in range(column_count)
    ]
    filled_indices = [index for index, column in enumerate(columns) if any(column)]
    if not filled_indices:
        return []
    headings = header + [""] * (column_count - len(header))
    named_indices = [index for index, heading in enumerate(headings) if heading in LABEL_HEADINGS]
    if named_indices and set(named_indices).isdisjoint(filled_indices):
        raise UsageError(f"{file_name}: the column {headings[named_indices[0]]!r} is empty; put the labels in it")
    synset_indices = [index for index in filled_indices if all(map(SYNSET_ID.fullmatch, columns[index]))]
    text_indices = [
        index for index in filled_indices if index not in synset_indices and not _is_numeric(columns[index])
    ]
    candidates = (
        [index for index in text_indices if headings[index] in _PREFERRED_HEADINGS]
        or [index for index in text_indices if headings[index] in LABEL_HEADINGS]
        or [index for index in text_indices if headings[index] not in _ID_HEADINGS]
        or [index for index in filled_indices if headings[index] in LABEL_HEADINGS]
        or filled_indices
    )
    if len(candidates) > 1:
        choices = " or ".join(
            f"column {index + 1} ({(headings[index] or columns[index][0])[:40]!r})" for index in candidates[:3]
        )
        raise UsageError(f"{file_name}: the labels may be in {choices}; give only the correct one the heading 'label'")
    label_index = candidates[0]
    labels = columns[label_index]
    if synset_indices and synset_indices != candidates:
        labels = [f"{synset} {label}" for synset, label in zip(columns[synset_indices[0]], labels, strict=True)]
    return [
        LabelEntry(location, label)
        for (location, cells), label in zip(rows, labels, strict=True)
        if _drop_blank_cells(cells[: label_index + 1])  # skip a row that has only a note to the right of the labels
    ]


def _drop_blank_cells(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _drop_comments(rows: Iterable[Row]) -> list[Row]:
    return [
        (line_number, cells)
        for line_number, cells in rows
        if not (is_comment(cells[0]) and (cells[0].startswith("# ") or len(_drop_blank_cells(cells)) == 1))
    ]


def _log_skipped_rows(rows: Sequence[Row], file_name: str) -> None:
    texts = ", ".join(repr(_drop_blank_cells(cells)[0][:40]) for _, cells in rows)
    logger.info("%s: the labels start after line %d; skipped as a title or header: %s", file_name, rows[-1][0], texts)


def _is_numeric(cells: Sequence[str]) -> bool:
    filled_cells = _drop_blank_cells(cells)
    return bool(filled_cells) and all(NUMBER.fullmatch(cell.strip()) for cell in filled_cells)


def _is_header_valid(table: Table, rows: Sequence[Row], file_name: str) -> bool:
    """Return whether the detected header, above `rows`, is one: a word such as `path` or `tag` may be a label instead.

    Raises:
        UsageError: Both interpretations are plausible.
    """
    headings, title_rows = _drop_blank_cells(table.header), _drop_comments(table.title_rows)
    known_headings = _KNOWN_HEADINGS.intersection(headings)
    if len(title_rows) > _MAX_TITLE_ROWS or (title_rows and _is_numeric(headings[:1])):
        return False
    if len(known_headings) > 1:
        return True
    (heading,) = known_headings
    if heading in _ID_HEADINGS:
        index = table.header.index(heading)
        has_identifiers = all(_IDENTIFIER.search(cells[index]) for _, cells in rows)
        if len(headings) == 1 or not has_identifiers or any(map(NUMBER.fullmatch, headings)):
            return False
    if heading == _AMBIGUOUS_HEADING and len(headings) > 1:
        return False
    is_wider_than_titles = all(len(headings) > len(_drop_blank_cells(cells)) for _, cells in title_rows)
    if heading != _AMBIGUOUS_HEADING and (
        is_wider_than_titles or _is_title_block(title_rows, table.header_line_number)
    ):
        return True
    raise UsageError(
        f"{file_name}, line {table.header_line_number}: {heading!r} may be a label or a heading; "
        "start the file with the heading 'label', and remove any title"
    )


def _is_title_block(rows: Sequence[Row], next_line_number: int) -> bool:
    precedes_blank_line = next_line_number > rows[-1][0] + 1
    return all(is_title(_drop_blank_cells(cells)[0].strip(), precedes_blank_line) for _, cells in rows)


def _infer_header(rows: list[Row], file_name: str) -> tuple[list[str], list[Row]]:
    """Return the header and the data rows of a table that has no known heading, without its title rows.

    The first row is the header if it has text above a numeric column. Otherwise the header is empty.

    Raises:
        UsageError: A single cell above the table may be a label or a title.
    """
    is_multi_column = [len(_drop_blank_cells(cells)) > 1 for _, cells in rows]
    title_rows = []
    if sum(is_multi_column) > 1:
        title_row_count = is_multi_column.index(True)
        if title_row_count <= _MAX_TITLE_ROWS and all(is_multi_column[title_row_count:]):
            title_rows, rows = rows[:title_row_count], rows[title_row_count:]
    if len(rows) > 2 and len(_drop_blank_cells(rows[0][1])) > 1:
        for heading, *column in zip(*(cells for _, cells in rows), strict=False):
            if _is_numeric(column) and _HEADING_TEXT.fullmatch(heading.strip()):
                _log_skipped_rows([*title_rows, rows[0]], file_name)
                return rows[0][1], rows[1:]
    if title_rows:
        if not _is_title_block(title_rows, rows[0][0]):
            line_number, cells = title_rows[0]
            raise make_title_error(_drop_blank_cells(cells)[0], f"{file_name}, line {line_number}")
        _log_skipped_rows(title_rows, file_name)
    return [], rows
