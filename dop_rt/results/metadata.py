"""The sidecar: an optional hidden file beside a results file, which describes the run that wrote the rows."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from dop_rt.config import KeyParts, MinScore, Thresholds


@dataclass(frozen=True)
class RunMetadata:
    """The content of the sidecar. The field names are its JSON keys, so renaming one invalidates existing sidecars."""

    run: str  # the run id in the rows
    labels: list[str]
    multi_label: bool = False
    min_score: MinScore = 0.0
    min_cosine: float = -1.0
    arguments: tuple[str, ...] = ()  # the arguments of `dop-rt classify`, without --overwrite and --examples
    working_folder: str = ""  # the working directory, against which relative paths in `arguments` are resolved
    home: str = ""  # the directory that contained the results file when it was written
    # These are not stored. A run that resumes a file needs them to convert rows that have other thresholds.
    key_parts: KeyParts | None = field(default=None, compare=False, repr=False)
    example_label_counts: frozenset[int] = field(default=frozenset(), compare=False)  # 0 is "none of these"

    @cached_property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.min_score, self.min_cosine)

    def to_bytes(self) -> bytes:
        return json.dumps({spec.name: getattr(self, spec.name) for spec in fields(self) if spec.compare}).encode()

    @classmethod
    def load(cls, results_path: Path) -> "RunMetadata | None":
        """Read the sidecar of `results_path`. Return None if it is missing or invalid."""
        try:
            values = json.loads(get_metadata_path(results_path).read_bytes())
            return cls(**values | {"arguments": tuple(values["arguments"])})
        except (OSError, ValueError, TypeError, KeyError):
            return None


def get_metadata_path(results_path: Path) -> Path:
    """Return the path of the sidecar of `results_path`, after resolving symbolic links."""
    results_path = results_path.resolve()
    return results_path.with_name(f".{results_path.name}.dop-rt.json")


def get_base_run_id(run_id: object) -> str:
    """Return `run_id` without the suffix that identifies few-shot or transductive adaptation."""
    return str(run_id).partition("-")[0]
