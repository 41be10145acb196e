"""The unit of a sort plan, and its outcome."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class LabelSource(IntEnum):
    """Where a task's labels come from. Among companions, the highest value wins."""

    MODEL = auto()
    EARLIER_CORRECTION = auto()
    RESULTS_EDIT = auto()
    CORRECTIONS_FILE = auto()


class SortTask(NamedTuple):
    """One image and the labels to sort it under."""

    source: str  # the absolute path of the original
    labels: tuple[str | None, ...]  # None is "none of these"; empty for an error row
    label_source: LabelSource
    content_id: str | None
    stamp: str | None
    row_path: str  # the row's `path`
    row_labels: tuple[str, ...]  # the row's labels, before any correction
    sorted_path: str | None = None  # the row's file, if that is a file that an earlier sort created from `source`
    corrected_path: str | None = None  # the path in the corrections file
    protection_reason: str | None = None  # why `source` must not be moved or linked
    member: str | None = None  # the row's `member`


class SortOutcome(Enum):
    SORTED = auto()
    PROTECTED = auto()  # it was copied, because it must not be moved
    RELABELLED = auto()  # an earlier run sorted it differently
    UP_TO_DATE = auto()
    SOURCE_CHANGED = auto()
    FAILED = auto()
    ERROR_ROW = auto()  # it has no label, because classification failed
