"""Find the domain and the class of each image: by its directories, a `.cls` member, or a Parquet column."""

import posixpath
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.input_scanner import InputScanner, expand_paths
from dop_rt.data.locations import may_exist, redact_url
from dop_rt.data.shards.archive_index import CLASS_EXTENSION
from dop_rt.data.shards.buffered_source import FailedSource
from dop_rt.data.shards.shard import Shard
from dop_rt.data.source_lookup import register_shard
from dop_rt.errors import ImageError, UsageError
from dop_rt.utils.logging import logger

_DEFAULT_DOMAIN = "all"
_DEFAULT_LABEL_COLUMN = "label"
_DOMAIN_COLUMN = "domain"

_Parents = tuple[str, ...]  # the directories of an image from the dataset's root; the last one is its class


def scan_dataset(
    root: str, split: str | None, image_column: str | None, label_column: str | None
) -> dict[str, tuple[str, str]]:
    """Return each image's domain and class name by its path. If `split` directories exist, only those are used.

    Raises:
        UsageError: The dataset is unreadable, or an image does not fit its layout.
    """
    name = redact_url(root)
    if not may_exist(root):
        raise UsageError(f"{name} does not exist; pass a directory, or tar, zip or Parquet shards")
    scanner = InputScanner(image_column=image_column)
    parents_by_path: dict[str, _Parents] = {}
    shards = []
    for input_path in expand_paths([root]):
        for item in scanner.scan_path(input_path):
            if isinstance(item, PreloadedImage):
                raise UsageError(f"{item.path}: {item.content}")
            if isinstance(item, FailedSource):
                raise UsageError(f"{item.key}: {item.error}")
            if isinstance(item, Shard):
                shards.append(item)
            else:
                path = item if isinstance(item, str) else str(item.key)
                parents_by_path[path] = _list_parents(path, redact_url(input_path))
    if not any(parents_by_path.values()):  # a dataset may lie beside the archive that it was extracted from
        for shard in shards:
            parents_by_path.update(_scan_shard(shard, label_column or _DEFAULT_LABEL_COLUMN))
    for path in [path for path, parents in parents_by_path.items() if not parents]:
        logger.warning("%s was skipped: it is not in a class directory", path)
        del parents_by_path[path]
    return _split_parents(name, parents_by_path, split)


def _list_parents(path: str, directory: str) -> _Parents:
    return Path(path).relative_to(directory).parts[:-1] if Path(path).is_relative_to(directory) else ()


def _scan_shard(shard: Shard, label_column: str) -> dict[str, _Parents]:
    register_shard(shard)
    try:
        return dict(_scan_parquet(shard, label_column) if shard.is_parquet else _scan_archive(shard))
    except ImageError as error:
        raise UsageError(f"{shard.path}: {error}") from None


def _scan_parquet(shard: Shard, label_column: str) -> Iterator[tuple[str, _Parents]]:
    from dop_rt.data.shards.parquet import open_parquet
    from dop_rt.data.shards.parquet_schema import read_class_names

    with open_parquet(shard.file) as parquet_file:
        schema = parquet_file.schema_arrow
    names_by_column = {column: read_class_names(schema, column) for column in (label_column, _DOMAIN_COLUMN)}

    def get_name(columns: dict[str, object], column: str) -> str | None:
        value, names = columns.get(column), names_by_column[column]
        if names and isinstance(value, int):
            return names[value] if 0 <= value < len(names) else None  # Hugging Face marks an unlabelled row with -1
        return None if value in (None, "") else str(value)

    unlabelled_count = 0
    for cell in shard.iter_members():
        columns = cell.get_row_fields().get("columns", {})
        if label_column not in columns or isinstance(columns[label_column], list | dict):
            choices = ", ".join(repr(name) for name, value in columns.items() if not isinstance(value, list | dict))
            fix = f"set --label-column to one of {choices}" if choices else "add one"
            raise ImageError(f"it has no column {label_column!r} with one class in each row; {fix}")
        if class_name := get_name(columns, label_column):
            domain = get_name(columns, _DOMAIN_COLUMN) if label_column != _DOMAIN_COLUMN else None
            yield cell.key, (domain or _DEFAULT_DOMAIN, class_name)
        else:
            unlabelled_count += 1
    if unlabelled_count:
        logger.warning("%s rows of %s were skipped: they have no label", f"{unlabelled_count:,}", shard.path)


def _get_sample_key(member_name: str) -> tuple[str, str]:
    """WebDataset's members belong to one sample if their names are equal up to the first dot of the base name."""
    directory, base_name = posixpath.split(member_name)
    return directory, base_name.partition(".")[0]


def _scan_archive(shard: Shard) -> Iterator[tuple[str, _Parents]]:
    image_names, class_by_sample = [], {}
    for member in shard.iter_members(reads_content=True):
        if member.name.lower().endswith(CLASS_EXTENSION):
            class_by_sample[_get_sample_key(member.name)] = member.read_bytes().decode(errors="replace").strip()
        else:
            image_names.append(member.name)
    for name in image_names:
        path = f"{shard.path}/{name}"
        if not class_by_sample:
            yield path, tuple(name.split("/")[:-1])
        elif class_name := class_by_sample.get(_get_sample_key(name)):
            yield path, (class_name,)
        else:
            logger.warning("%s was skipped: it has no %s member", path, CLASS_EXTENSION)


def _split_parents(root: str, parents_by_path: dict[str, _Parents], split: str | None) -> dict[str, tuple[str, str]]:
    split_parents_by_path = {
        path: (*parents[:-2], parents[-1]) for path, parents in parents_by_path.items() if parents[-2:-1] == (split,)
    }
    parents_by_path = split_parents_by_path or parents_by_path
    if not parents_by_path:
        raise UsageError(f"{root} has no images in class directories; use the layout <domain>/<class>/ or <class>/")

    # An archive may unpack into a top-level directory, such as `images`, that contains everything.
    names_by_level = zip(*(parents[:-2] for parents in set(parents_by_path.values())), strict=False)
    common_prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_level)))
    expected_depth = len(next(iter(parents_by_path.values())))
    for path, parents in parents_by_path.items():
        if len(parents) != expected_depth or len(parents) > common_prefix_length + 2:
            raise UsageError(f"{path} does not fit the layout; put every image in <domain>/<class>/ or in <class>/")
    return {
        path: (parents[-2] if len(parents) > 1 else _DEFAULT_DOMAIN, parents[-1])
        for path, parents in parents_by_path.items()
    }
