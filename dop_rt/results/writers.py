"""Choose the writer of a results file. pyarrow is imported only for Parquet."""

from pathlib import Path

from dop_rt.results.formats import RowFormat
from dop_rt.results.parquet_journal import ParquetFormat
from dop_rt.results.writer import ResultsWriter


def create_writer(path: Path, row_format: RowFormat) -> ResultsWriter:
    if isinstance(row_format, ParquetFormat):
        from dop_rt.results.parquet_writer import ParquetResultsWriter

        return ParquetResultsWriter(path, row_format)
    return ResultsWriter(path, row_format)
