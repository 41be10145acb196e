"""Limit the total number of pixels that the threads of a process decode concurrently."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from dop_rt.errors import TooLargeError

MAX_PIXELS = 2**28
"""The limit for one image, and for all the large images that are being decoded."""

MAX_SMALL_IMAGE_PIXELS = 2**22
"""Images up to this size bypass the budget: a thread pool decodes too few of them at once to exhaust memory."""


class _PixelBudget:
    """A weighted semaphore with a capacity of `MAX_PIXELS`."""

    def __init__(self) -> None:
        self.should_reject = False
        self.reset()

    def reset(self) -> None:
        self._acquired_pixels = 0
        self._queue_lock = threading.Lock()  # admits one waiter at a time, so smaller images cannot starve a large one
        self._released = threading.Condition()

    @contextmanager
    def acquire(self, pixel_count: int) -> Iterator[None]:
        if self.should_reject:
            raise TooLargeError("this process decodes small images only")
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._has_capacity(pixel_count))
            self._acquired_pixels += pixel_count
        try:
            yield
        finally:
            with self._released:
                self._acquired_pixels -= pixel_count
                self._released.notify()

    def _has_capacity(self, pixel_count: int) -> bool:
        return not self._acquired_pixels or self._acquired_pixels + pixel_count <= MAX_PIXELS


_BUDGET = _PixelBudget()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_BUDGET.reset)  # the threads that hold the budget do not exist in the child


def reject_large_images() -> None:
    """Make large images raise `TooLargeError` in this process. Decode workers call this, as they share no budget."""
    _BUDGET.should_reject = True


def acquire_pixel_budget(pixel_count: int) -> AbstractContextManager[None]:
    """Return a context manager that blocks until `pixel_count` pixels fit in the budget. It is not reentrant."""
    return nullcontext() if pixel_count <= MAX_SMALL_IMAGE_PIXELS else _BUDGET.acquire(pixel_count)
