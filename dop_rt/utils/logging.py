"""The package's logger and progress bars. Both write to standard error."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("dop_rt")


def make_progress_bar(
    title: str, steps: Iterable[Any] | None = None, total: int | None = None, unit: str = "step"
) -> "tqdm[Any]":
    """Return a progress bar that is shown on a terminal, unless the level of the `dop_rt` logger is above INFO."""
    is_quiet = logger.level > logging.INFO
    return tqdm(steps, title, total, unit=unit, leave=False, disable=True if is_quiet else None)
