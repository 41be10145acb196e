"""Detect the format of a labels file (one label per line, a table, JSON or YAML), and parse its entries."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dop_rt.data.label_entries import (
    MAX_CELLS,
    MAX_ENTRIES,
    LabelEntry,
    check_limit,
    is_comment,
    is_title,
    make_title_error,
    reject_hashtag,
)
from dop_rt.data.label_tables import (
    LABEL_HEADINGS,
    NUMBER,
    SYNSET_ID,
    extract_row_entries,
    parse_label_table,
    parse_table_entries,
)
from dop_rt.data.text_files import read_lines
from dop_rt.errors import UsageError, format_error
from dop_rt.utils.logging import logger

_MAX_FILE_MB = 16
_MAX_YAML_MB = 2
_MAX_LINES = 1_000_000  # including blank lines, and the other data in a JSON file
_FORMAT_BY_EXTENSION = {".csv": "CSV", ".tsv": "CSV", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_LIST_KEYS = {"names", "labels", "classes", "categories", "class_names", "candidate_labels", "id2label", "label2id"}
_NULL_VALUES = (None, "", "~", "null")

_UNSUPPORTED_SIGNATURES = {
    "an RTF document": ("{\\rtf",),
    "an HTML page": ("<!doctype html", "<html"),
    "an XML document": ("<?xml",),
    "a PDF document": ("%pdf-",),
    "a Git LFS pointer": ("version https://git-lfs",),
}

_BULLET = re.compile(r"(?:[-*+\u2013\u2014]\s+|[•◦▪●·‣\uf0b7]\s*)(?:\[[ xX]\]\s+)?")
_CODE_FENCE = re.compile(r"```\w*\s*")
_QUOTED_LINE = re.compile(r'"([^"]+)",?')
_COLLECTION_START = re.compile(r"""[{\[]\s*(["'{\[]|$|[0-9]+\s*:)""")
_YAML_LIST_KEY = re.compile(rf"(?:{'|'.join(_LIST_KEYS)}):\s*(\[.*|#.*)?")
_YAML_ITEM_END = re.compile(r"[,\r\n]\s*")
_CELL_SEPARATOR = re.compile(r"\t|;(?! )|(?<![0-9]),(?! )|,(?![0-9 ])")  # excludes punctuation in prose and numbers


def read_label_entries(path: str | Path) -> list[LabelEntry]:
    """Return the entries of a labels file.

    The extension determines the format. A file with any other extension has one label per line, unless its content is
    clearly in another format.

    Raises:
        UsageError: The file is too large, not plain text, malformed or ambiguous.
    """
    file_name, lines = str(path), _read_limited_lines(path)
    _reject_unsupported_format(lines, file_name)
    extension_format = _FORMAT_BY_EXTENSION.get(Path(path).suffix.lower())
    file_format = extension_format or _detect_format(lines, file_name)
    if file_format and not extension_format:
        logger.info("%s is read as %s, not as one label per line", file_name, file_format)
    if extension_format == "CSV":
        _check_line_limits(lines, file_name)
    entries = _PARSERS[file_format](lines, file_name) if file_format else _parse_text_entries(lines, file_name)
    check_limit(len(entries), MAX_ENTRIES, "entries", file_name)
    synonym_count = sum(len(entry.synonyms) + entry.text.count("|") + entry.text.count(",") for entry in entries)
    check_limit(synonym_count, MAX_CELLS, "synonyms", file_name)
    return entries


def _read_limited_lines(path: str | Path) -> list[str]:
    """Return the lines, with Markdown code fences blanked. A pipe has no size, so its length is checked as well."""
    file_name, lines, length = str(path), [], 0
    _check_size(Path(path).stat().st_size, _MAX_FILE_MB, file_name)
    for line in islice(read_lines(path), _MAX_LINES + 1):
        lines.append("\n" if _CODE_FENCE.fullmatch(line) else line)
        length += len(line)
        _check_size(length, _MAX_FILE_MB, file_name)
    check_limit(len(lines), _MAX_LINES, "lines", file_name)
    return lines


def _check_line_limits(lines: list[str], file_name: str) -> None:
    """Bound the work of parsing `lines` as a table or as one label per line."""
    check_limit(len(lines) - sum(map(str.isspace, lines)), MAX_ENTRIES, "lines", file_name)
    check_limit(sum(map("".join(lines).count, "\t;,|")), MAX_CELLS, "cells", file_name)


def _reject_unsupported_format(lines: list[str], file_name: str) -> None:
    first_line = next(filter(None, map(str.strip, lines)), "").lower()
    for description, signatures in _UNSUPPORTED_SIGNATURES.items():
        if first_line.startswith(signatures):
            raise UsageError(f"{file_name} is {description}; save the labels as plain text, one per line")


def _check_size(size: int, max_mb: int, file_name: str) -> None:
    if size > 1e6 * max_mb:
        raise UsageError(f"{file_name} is larger than {max_mb} MB; use a text file with only the labels, one per line")


def _get_content_lines(lines: list[str]) -> dict[int, str]:
    """Return the stripped lines by line number, without blank lines and comments."""
    stripped_lines = enumerate(map(str.strip, lines), 1)
    return {line_number: line for line_number, line in stripped_lines if line and not is_comment(line)}


def _detect_format(lines: list[str], file_name: str) -> str | None:
    """Return a key of `_PARSERS`, or None for one label per line."""
    content = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
    first_line = content[0] if content else ""
    if _COLLECTION_START.match(first_line) or (len(content) == 1 and first_line[0] + first_line[-1] == "[]"):
        with suppress(ValueError, RecursionError):
            json.loads("".join(lines))
            return "JSON"
        return "YAML"  # it also parses the `repr` of a Python list or dict
    if first_line == "---" or any(map(_YAML_LIST_KEY.fullmatch, content)):
        return "YAML"
    _check_line_limits(lines, file_name)
    if not content or any(" = " in line for line in content):
        return None
    table = parse_label_table(lines, file_name)
    has_header = len(table.header) > 1 and len(table.title_rows) < 3
    if has_header and (table.separator != "," or _CELL_SEPARATOR.search(content[-1])):
        return "CSV"
    separator_counts = {len(_CELL_SEPARATOR.findall(line.rstrip(",;"))) for line in content}
    has_uniform_columns = len(separator_counts) == 1 and 0 not in separator_counts
    return "CSV" if has_uniform_columns and not SYNSET_ID.match(first_line) else None


def _parse_text_entries(lines: list[str], file_name: str) -> list[LabelEntry]:
    """Parse one label per line, removing bullets, headings and surrounding quotes."""
    content = _get_content_lines(lines)
    if not content:
        return []
    first_number = min(content)
    first_line = content[first_number]
    is_known_heading = first_line.lower().rstrip(":") in LABEL_HEADINGS
    unbulleted_numbers = [number for number, line in content.items() if not _BULLET.match(line)]
    if len(content) - len(unbulleted_numbers) > 1:  # a bulleted list, in which a line without a bullet may be a heading
        heading_numbers = {number for number in unbulleted_numbers if content[number].endswith(":")}
        if unbulleted_numbers == [first_number]:
            if not is_known_heading and not is_title(first_line, lines[first_number].isspace()):
                raise make_title_error(first_line, f"{file_name}, line {first_number}")
            heading_numbers = {first_number}
        content = {number: line for number, line in content.items() if number not in heading_numbers}
        return [_make_line_entry(line, f"{file_name}, line {number}", True) for number, line in content.items()]
    if is_known_heading:
        if first_line.isalpha() and first_line.lower() not in _LIST_KEYS:  # "label" and "tag" are plausible labels
            logger.warning("%s: %r is read as a label; if it is a heading, remove it", file_name, first_line)
        else:
            del content[first_number]
    return [_make_line_entry(line, f"{file_name}, line {number}", False) for number, line in content.items()]


def _make_line_entry(line: str, source_location: str, strip_bullet: bool) -> LabelEntry:
    reject_hashtag(line, source_location)
    bullet = _BULLET.match(line) if strip_bullet else None
    text = line[bullet.end() :] if bullet else line
    quoted = _QUOTED_LINE.fullmatch(text)
    return LabelEntry(source_location, quoted[1] if quoted else text, is_bare_line=not quoted and not bullet)


def _parse_json_entries(lines: list[str], file_name: str) -> list[LabelEntry]:
    try:
        return _extract_entries(json.loads("".join(lines), parse_int=str, parse_float=str), file_name)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{file_name} is not valid JSON: {format_error(error)}") from None


def _parse_yaml_entries(lines: list[str], file_name: str) -> list[LabelEntry]:
    import yaml

    _check_size(sum(map(len, lines)), _MAX_YAML_MB, file_name)
    text = "".join(lines).replace("\xa0", " ")  # text pasted from a web page has non-breaking spaces
    check_limit(len(_YAML_ITEM_END.findall(text)), MAX_ENTRIES, "entries", file_name)
    try:
        data = yaml.load(text, yaml.BaseLoader)  # it loads every scalar as a string, which preserves `no` and `007`
        _check_expanded_size(data, file_name)
        return _extract_entries(data, file_name)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{file_name}, line {line_number}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{file_name} is not valid YAML: {format_error(error)}") from None


def _check_expanded_size(data: Any, file_name: str) -> None:
    """Apply the YAML size limit to `data` with its aliases expanded."""
    pending_values, size = [data], 0
    while pending_values:
        value = pending_values.pop()
        size += len(value or "")
        _check_size(size, _MAX_YAML_MB, file_name)
        if isinstance(value, list | dict):
            pending_values += [*value, *value.values()] if isinstance(value, dict) else value


def _extract_entries(data: Any, file_name: str) -> list[LabelEntry]:
    """Return the entries of a parsed JSON or YAML document whose numbers are strings."""
    check_limit(len(data) if isinstance(data, list | dict) else 0, MAX_ENTRIES, "entries", file_name)
    if isinstance(data, list):
        items = [(f"{file_name}, item {number}", item) for number, item in enumerate(data, 1)]
        return _extract_list_entries(items, file_name)
    if not isinstance(data, dict):
        raise UsageError(
            f"{file_name} contains no list or mapping of labels; for one label per line, use the extension .txt"
        )
    nested_keys = [key for key, value in data.items() if isinstance(value, list | dict)]
    list_keys = nested_keys if len(data) == 1 else [key for key in nested_keys if key.lower() in _LIST_KEYS]
    if "id2label" in list_keys:
        return _extract_entries(data["id2label"], file_name)
    if len(list_keys) == 1:
        return _extract_entries(data[list_keys[0]], file_name)
    if list_keys:
        raise UsageError(f"{file_name}: the labels may be under {' or '.join(list_keys)}; keep only one of these keys")
    return _extract_mapping_entries(data, file_name)


def _extract_mapping_entries(data: dict[str, Any], file_name: str) -> list[LabelEntry]:
    """Accept indices to labels, labels to indices, synset IDs to names, or labels to synonyms."""
    locations = {key: f"{file_name}, key {key[:40]!r}" for key in data}
    if all(map(_is_index, data)):
        return _extract_list_entries([(locations[key], data[key]) for key in sorted(data, key=int)], file_name)
    if all(map(_is_index, data.values())):
        return [LabelEntry(locations[key], key) for key in sorted(data, key=lambda key: int(data[key]))]
    synonyms = {key: _parse_synonyms(value, locations[key]) for key, value in data.items()}
    if all(map(SYNSET_ID.fullmatch, data)):
        return [LabelEntry(locations[key], f"{key} {', '.join(synonyms[key])}") for key in data]
    return [LabelEntry(locations[key], key, synonyms[key]) for key in data]


def _extract_list_entries(items: list[tuple[str, Any]], file_name: str) -> list[LabelEntry]:
    """Accept strings, or lists or records, which are read as table rows. Each item is (source location, value)."""
    if all(isinstance(item, list) for _, item in items):
        check_limit(sum(len(item) for _, item in items), MAX_CELLS, "cells", file_name)
        rows = [(location, list(map(_convert_to_cell, item))) for location, item in items]
        return extract_row_entries([], rows, file_name)
    if all(isinstance(item, dict) for _, item in items):
        first_record, last_record = items[0][1], items[-1][1]
        if keys := [key for key in first_record if key in last_record]:
            check_limit(len(keys) * len(items), MAX_CELLS, "cells", file_name)
            rows = [(location, [_convert_to_cell(item.get(key)) for key in keys]) for location, item in items]
            return extract_row_entries([key.lower() for key in keys], rows, file_name)
    entries = []
    for location, item in items:
        if isinstance(item, dict) and len(item) == 1:  # YAML's `- sofa: couch`
            entries += [LabelEntry(location, key, _parse_synonyms(value, location)) for key, value in item.items()]
        elif isinstance(item, str):
            entries.append(LabelEntry(location, item.strip()))
        else:
            raise UsageError(f"{location}: a label must be a string; quote it, or remove it")
    return entries


def _parse_synonyms(value: Any, source_location: str) -> list[str]:
    if value in _NULL_VALUES:
        return []
    synonyms = value if isinstance(value, list) else [value]
    if not all(isinstance(synonym, str) and not NUMBER.fullmatch(synonym) for synonym in synonyms):
        raise UsageError(
            f"{source_location}: the value is not a label's prompt text; put the list of labels under the key 'labels'"
        )
    return synonyms


def _is_index(value: Any) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 20


def _convert_to_cell(value: Any) -> str:
    return value if isinstance(value, str) else ""


_PARSERS: dict[str, Callable[[list[str], str], list[LabelEntry]]] = {
    "CSV": parse_table_entries,
    "JSON": _parse_json_entries,
    "YAML": _parse_yaml_entries,
}
