"""Choose the columns of a Parquet shard: the one with the images, and the small ones that rows keep."""

import json
import math
from collections import Counter
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dop_rt.data.shards.member import NoImagesError
from dop_rt.errors import ImageError

_DEFAULT_IMAGE_COLUMN = "image"
_MAX_SMALL_VALUE_BYTES = 1024  # on average; a caption is smaller, and an embedding is larger


def _is_binary(data_type: pa.DataType) -> bool:
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type)


def has_subfield(data_type: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(data_type) and data_type.get_field_index(name) >= 0


def _is_image_type(data_type: pa.DataType) -> bool:
    return _is_binary(data_type.field("bytes").type if has_subfield(data_type, "bytes") else data_type)


def find_default_image_column(schema: pa.Schema) -> str | None:
    """Return the column named `image`, or else the only Hugging Face image column, or else the only binary one."""
    names = [field.name for field in schema if _is_image_type(field.type)]
    if _DEFAULT_IMAGE_COLUMN in names:
        return _DEFAULT_IMAGE_COLUMN
    names = [field.name for field in schema if field.name in names and pa.types.is_struct(field.type)] or names
    return names[0] if len(names) == 1 else None


def choose_image_column(schema: pa.Schema, requested_name: str | None) -> str:
    """Return `requested_name`, or by default `find_default_image_column`. Raise `ImageError` if it holds no images."""
    names = [field.name for field in schema if _is_image_type(field.type)]
    if not names:
        raise NoImagesError("no column holds images; it must be binary, or Hugging Face's {bytes, path}")
    name = requested_name or find_default_image_column(schema)
    if name is None or name not in names:
        cause = f"it has no image column {name!r}" if name else "it has several image columns"
        raise ImageError(f"{cause}; set --image-column to one of {', '.join(map(repr, names))}")
    return name


def list_small_columns(parquet_file: pq.ParquetFile) -> list[str]:
    """Return the top-level columns that hold no binary data, and whose values are small."""
    metadata, names = parquet_file.metadata, parquet_file.schema_arrow.names
    byte_counts = Counter[str]()
    binary_names = set()
    for index in range(metadata.num_columns):
        leaf = metadata.schema.column(index)
        name = leaf.path if leaf.path in names else leaf.path.partition(".")[0]
        if leaf.physical_type.endswith("BYTE_ARRAY") and leaf.logical_type.type == "NONE":
            binary_names.add(name)
            continue
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(index)
            byte_counts[name] += max(chunk.total_uncompressed_size, chunk.num_values * 4)  # it may be run-length coded
    max_bytes = _MAX_SMALL_VALUE_BYTES * (metadata.num_rows + 1)
    return [name for name in names if name not in binary_names and byte_counts[name] <= max_bytes]


def read_class_names(schema: pa.Schema, column: str) -> list[str] | None:
    """Return the names of a Hugging Face `ClassLabel` column by index, or None if `column` is not one."""
    with suppress(KeyError, TypeError, ValueError):
        return list(map(str, json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    return None


def convert_to_json(value: Any) -> Any:
    """Return a Parquet value in JSON's types. NaN becomes None, and a date or a decimal becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: convert_to_json(item) for key, item in value.items()}
    return list(map(convert_to_json, value)) if isinstance(value, list | tuple) else str(value)
