"""Results files: row formats, reading, writing and resuming. This package does not import torch."""

from dop_rt.results.metadata import RunMetadata
from dop_rt.results.reader import ResultsReader

__all__ = ["ResultsReader", "RunMetadata"]
