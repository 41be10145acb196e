"""The entry point of `dop-rt`. It runs the command line, and ensures that Ctrl-C always stops it."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

_RETRY_DELAY_SECONDS = 0.02


class _InterruptHandler:
    """Defers a KeyboardInterrupt that would be swallowed: by a library during its import, or by a finalizer."""

    def __init__(self) -> None:
        self._is_pending = False
        self._original_unraisable_hook = sys.unraisablehook
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores SIGINT
            signal.signal(signal.SIGINT, self._handle_signal)
            sys.unraisablehook = self._handle_unraisable

    def raise_if_pending(self) -> None:
        if self._is_pending:
            self._is_pending = False
            raise KeyboardInterrupt

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        while frame and frame.f_code is not run.__code__:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                self._defer_interrupt()
                return
            frame = frame.f_back
        self._is_pending = True
        self.raise_if_pending()

    def _handle_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self._defer_interrupt()
        else:
            self._original_unraisable_hook(unraisable)

    def _defer_interrupt(self) -> None:
        self._is_pending = True
        timer = threading.Timer(_RETRY_DELAY_SECONDS, self._resend_signal)
        timer.daemon = True
        timer.start()

    def _resend_signal(self) -> None:
        if not self._is_pending:
            return
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:  # sent to the main thread, so that it also interrupts a blocking call there
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def run() -> None:
    """Run the command line. After Ctrl-C, exit with code 130."""
    interrupt_handler = _InterruptHandler()
    try:
        from dop_rt.cli import main

        interrupt_handler.raise_if_pending()
        try:
            main(prog_name="dop-rt")
        finally:
            interrupt_handler.raise_if_pending()
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    run()
