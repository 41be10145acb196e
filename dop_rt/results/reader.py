"""Read the latest row of each image from a results file."""

from collections.abc import Iterator
from pathlib import Path

from dop_rt.errors import UsageError
from dop_rt.results.formats import Row, is_embedding_run
from dop_rt.results.label_edits import CHECKSUM_PATTERN
from dop_rt.results.metadata import RunMetadata, get_base_run_id
from dop_rt.results.path_resolver import PathResolver
from dop_rt.results.records import Record, RecordParser
from dop_rt.utils.logging import logger


class ResultsReader:
    """A results file. Each iteration rereads it lazily and yields rows with the JSON fields, except `embedding`.

    If the user edited `label` or `labels`, both hold the edit, and `is_label_edited(row)` is True. An error row has a
    `label` only if the user gave it one. An edited label need not be one of the run's.

    Args:
        path: The results file.
        root: The directory against which the rows' relative paths are resolved (`--root`).
        default_metadata: Used if the sidecar is missing, provided that its `run` matches the rows.

    Attributes:
        metadata: The sidecar of the last run that wrote to `path`, or None if that is unknown.
        is_multi_label: Whether `labels` is a built-in field.
        path_resolver: Locates the rows' images.

    Raises:
        UsageError: `path` is not a results file.
    """

    def __init__(self, path: Path, root: Path | None = None, default_metadata: RunMetadata | None = None) -> None:
        if not path.is_file():
            raise UsageError(f"{path} is not a file; pass a results file that dop-rt classify -o wrote")
        self.path = path
        first_record = next((record for _, record in RecordParser(path) if record.get("run")), {})
        self.metadata: RunMetadata | None = None
        for metadata in filter(None, (default_metadata, RunMetadata.load(path))):
            # A sidecar may belong to an earlier file with the same name.
            if get_base_run_id(first_record.get("run", metadata.run)) == get_base_run_id(metadata.run):
                self.metadata = metadata
        self._has_predictions = not is_embedding_run(first_record.get("run"))
        self.is_multi_label = _is_multi_label(first_record, self.metadata)
        self.path_resolver = PathResolver(path, self.metadata.home if self.metadata else "", root)

    def __iter__(self) -> Iterator[Row]:
        """Yield the last row of each image. A killed or running job leaves a replaced row beside its replacement.

        Raises:
            UsageError: The file has no predictions, or has an invalid row.
        """
        if not self._has_predictions:
            raise UsageError(f"{self.path} has embeddings but no labels; pass a file that dop-rt classify -o wrote")
        line_numbers = self._find_latest_line_numbers()
        parser = self.open_parser()
        return (_parse_row(parser, number, record) for number, record in parser if number in line_numbers)

    def open_parser(self) -> RecordParser:
        """Start a new pass over all records, including replaced ones."""
        return RecordParser(self.path, self.metadata, self.is_multi_label)

    def resolve_record_file(self, parser: RecordParser, record: Record) -> str:
        """Return the absolute path of the image of `record`, without the cost of parsing the whole row."""
        if parser.is_csv:
            record = record | {field: parser.get_path(record, field) for field in ("path", "file")}
        return self.path_resolver.resolve_file(record)

    def _find_latest_line_numbers(self) -> set[int]:
        parser = self.open_parser()
        line_number_by_image = {self._hash_image_path(parser, record): line_number for line_number, record in parser}
        if parser.truncated_line:
            logger.warning("the last line of %s is truncated and is skipped", self.path)
        if missing_column := parser.find_missing_ranked_column():
            logger.warning("%s has no column %s, so some top-k labels are skipped", self.path, missing_column)
        if not line_number_by_image:
            raise UsageError(f"{self.path} has no rows; write some with dop-rt classify -o")
        return set(line_number_by_image.values())

    def _hash_image_path(self, parser: RecordParser, record: Record) -> int:
        return hash(self.path_resolver.canonicalize(parser.get_path(record, "file") or parser.get_path(record, "path")))


def _parse_row(parser: RecordParser, line_number: int, record: Record) -> Row:
    record.pop("embedding", None)  # callers keep thousands of rows
    return parser.parse_row(line_number, record)


def _is_multi_label(record: Record, metadata: RunMetadata | None) -> bool:
    """Return whether `record`, a prediction, is from a multi-label run. Otherwise a `labels` field is the user's."""
    if checksum := CHECKSUM_PATTERN.fullmatch(str(record.get("label_checksum"))):
        return checksum["labels"] is not None
    if metadata:
        return metadata.multi_label
    return not record or str(record.get("labels")).startswith("[")
