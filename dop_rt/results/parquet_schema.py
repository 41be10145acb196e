"""The columns of a Parquet results file, and the conversion between their values and the JSON fields of a row."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from dop_rt.results.formats import SHARD_FIELDS, Row

COLUMN_TYPES = {
    "path": pa.string(),
    "label": pa.string(),
    "labels": pa.list_(pa.string()),
    "score": pa.float64(),
    "cosine": pa.float64(),
    "top": pa.list_(pa.struct({"label": pa.string(), "score": pa.float64()})),
    "style": pa.string(),
    "views": pa.int32(),
    "backbone": pa.string(),
    "embedding": pa.list_(pa.float32()),  # older readers fail on a fixed-size list that is null, as in an error row
    "error": pa.string(),
    "run": pa.string(),
    "shard": pa.string(),
    "member": pa.string(),
    "row": pa.int64(),
    "columns": pa.string(),  # JSON text, unless the values of all rows fit one struct
    "file": pa.string(),
    "content": pa.string(),
    "stamp": pa.string(),
    "label_checksum": pa.string(),
}
_PREDICTION_COLUMNS = ("label", "labels", "score", "cosine", "top", "style", "views", "label_checksum")
_FILE_NAME_COLUMNS = ("path", "file", "shard", "member", "error")

# A file name that is not UTF-8 has surrogates, which a Parquet string cannot hold.
_SURROGATE_ESCAPE_BODY = r"ud[89a-f][0-9a-f]{2}"
_AMBIGUOUS_BACKSLASHES = re.compile(rf"(?<!\\)\\+(?={_SURROGATE_ESCAPE_BODY}|[\ud800-\udfff])")
_SURROGATE_ESCAPE = re.compile(rf"(?<!\\)(\\+)({_SURROGATE_ESCAPE_BODY})")


def get_builtin_types(
    has_predictions: bool, multi_label: bool, has_embeddings: bool, has_shards: bool
) -> dict[str, pa.DataType]:
    """Return the columns that dop-rt writes, in order. Any other column is the user's."""
    omitted_names = {
        *(() if has_predictions else _PREDICTION_COLUMNS),
        *(() if multi_label else ("labels",)),
        *(() if has_embeddings else ("embedding",)),
        *(() if has_shards else SHARD_FIELDS),
    }
    return {name: data_type for name, data_type in COLUMN_TYPES.items() if name not in omitted_names}


def is_convertible(data_type: pa.DataType) -> bool:
    """Return whether the values of a column survive `to_field_values` and `to_array`."""
    return _is_converted_to_text(data_type) or _is_json_type(data_type)


def to_field_values(name: str, array: pa.Array) -> list[Any]:
    """Return the values of the column `name` as JSON values. Its type must satisfy `is_convertible`."""
    values = (array.cast(pa.string()) if _is_converted_to_text(array.type) else array).to_pylist()
    if name in _FILE_NAME_COLUMNS:
        return [_unescape_surrogates(value) if isinstance(value, str) else value for value in values]
    if name == "columns":
        return [_parse_json_object(value) if isinstance(value, str) else value for value in values]
    return values


def to_array(name: str, values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Invert `to_field_values`. An embedding is base64-encoded, as in the journal."""
    if name == "embedding":
        return _decode_embeddings(values)
    if name in _FILE_NAME_COLUMNS:
        values = [_escape_surrogates(value) if isinstance(value, str) else value for value in values]
    elif name == "columns" and pa.types.is_string(data_type):
        values = [json.dumps(value) if isinstance(value, dict) else value for value in values]
    if _is_converted_to_text(data_type):
        return pa.array(values, pa.string()).cast(data_type)
    return pa.array(values, data_type)


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    arrays = [to_array(field.name, [row.get(field.name) for row in rows], field.type) for field in schema]
    return pa.table(arrays, schema=schema)


def _parse_json_object(text: str) -> object:
    """Return `text` itself unless it is a JSON object. In a file with no shards, `columns` may be the user's."""
    with suppress(ValueError, RecursionError):
        if text.startswith("{"):
            return json.loads(text)
    return text


def _is_converted_to_text(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_decimal(data_type)


def _is_json_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return all(_is_json_type(field.type) for field in data_type)
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.DictionaryType):
        return not pa.types.is_map(data_type) and _is_json_type(data_type.value_type)
    scalar_types = (pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.string_view())
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or data_type in scalar_types


def _decode_embeddings(texts: Sequence[str | None]) -> pa.Array:
    vectors = [base64.b64decode(text or "") for text in texts]
    offsets = np.cumsum([0, *map(len, vectors)], dtype=np.int32) // np.dtype(np.float32).itemsize
    is_null = pa.array([text is None for text in texts], pa.bool_())
    return pa.ListArray.from_arrays(offsets, np.frombuffer(b"".join(vectors), np.float32), mask=is_null)


def _escape_surrogates(text: str) -> str:
    if "\\" in text:
        text = _AMBIGUOUS_BACKSLASHES.sub(lambda match: match[0] * 2, text)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _unescape_surrogates(text: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        pair_count, is_escape = divmod(len(match[1]), 2)
        return "\\" * pair_count + (chr(int(match[2][1:], 16)) if is_escape else match[2])

    return _SURROGATE_ESCAPE.sub(decode_escape, text) if "\\" in text else text
