"""Write the images on which a method disagrees with the dataset as a results file, for `dop-rt report`."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from dop_rt.data.content_id import try_compute_content_id
from dop_rt.data.csv_escaping import escape_cell
from dop_rt.data.locations import is_url
from dop_rt.errors import UsageError
from dop_rt.results import ResultsReader, RunMetadata
from dop_rt.results.formats import CsvFormat, JsonLinesFormat, Row, get_format_name
from dop_rt.results.label_edits import format_checksum, is_label_edited
from dop_rt.results.path_resolver import PathResolver
from dop_rt.results.writer import lock_results
from dop_rt.runtime.prediction import Prediction
from dop_rt.utils.files import write_atomically

TOP_K = 5
_LABEL_FIELD = "dataset_label"


class Disagreement(NamedTuple):
    """An image whose predicted labels differ from the dataset's."""

    confidence: float  # the score of a wrong label, or 1 minus that of a missing one, whichever is greatest
    prediction: Prediction
    dataset_label: str | list[str]  # a list in multi-label mode


def check_replaceable(path: Path) -> None:
    """Raise `UsageError` unless `path` is absent, empty, or an unedited file of disagreements."""
    if not path.exists() or not path.stat().st_size:
        return
    with suppress(UsageError):
        parser = ResultsReader(path).open_parser()
        rows = ((parser.parse_row(number, record), parser.get_user_fields(record)) for number, record in parser)
        is_unedited = all(not is_label_edited(row) and list(fields) == [_LABEL_FIELD] for row, fields in rows)
        if is_unedited and not parser.truncated_line:  # any single line that starts with { looks truncated
            return
    raise UsageError(f"{path} exists and is not unedited output of dop-rt eval; choose another -o, or use --overwrite")


def write_disagreements(path: Path, disagreements: Iterable[Disagreement], metadata: RunMetadata) -> None:
    """Replace the results file at `path` and its sidecar. The most confident disagreement comes first.

    Raises:
        DopError: Another run is writing `path`.
    """
    format_name, path, resolver = get_format_name(path), path.resolve(), PathResolver(Path())
    rows = [
        _make_row(prediction, metadata.run, resolver) | {_LABEL_FIELD: dataset_label}
        for _, prediction, dataset_label in sorted(disagreements, key=attrgetter("confidence"), reverse=True)
    ]
    with lock_results(path) as sidecar:
        with write_atomically(path) as temporary_path:
            if format_name == "parquet":
                from dop_rt.results.parquet_file import write_rows  # deferred: it imports pyarrow

                write_rows(temporary_path, rows, metadata.multi_label, [_LABEL_FIELD])
            else:
                lines = (
                    _iter_csv_lines(rows, metadata) if format_name == "csv" else map(JsonLinesFormat().format_row, rows)
                )
                temporary_path.write_bytes("".join(lines).encode())
        if sidecar:
            sidecar.truncate(0)
            sidecar.write(replace(metadata, working_folder=os.getcwd(), home=str(path.parent)).to_bytes())


def _iter_csv_lines(rows: Iterable[Row], metadata: RunMetadata) -> Iterator[str]:
    top_k = min(TOP_K, len(metadata.labels))
    csv_format = CsvFormat(top_k, byte_order_mark=True, multi_label=metadata.multi_label, user_columns=[_LABEL_FIELD])
    format_cell = json.dumps if metadata.multi_label else escape_cell
    yield csv_format.header
    for row in rows:
        yield csv_format.format_row(row, {_LABEL_FIELD: format_cell(row[_LABEL_FIELD])})


def _make_row(prediction: Prediction, run_id: str, resolver: PathResolver) -> Row:
    image_path = str(prediction.path)
    return prediction.to_dict() | {
        "run": run_id,
        "file": image_path if is_url(image_path) else resolver.canonicalize(image_path),
        "content": try_compute_content_id(image_path),
        "label_checksum": format_checksum(prediction.label, prediction.labels),
    }
