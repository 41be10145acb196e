"""Errors that a user can act on. Each message is one line that states the cause and the fix."""


class DopError(Exception):
    """The base class of every error that dop-rt raises deliberately."""


class UsageError(DopError, ValueError):
    """An option, setting or label is invalid."""


class ImageError(DopError):
    """One image cannot be classified."""


class TooLargeError(ImageError):
    """An image exceeds a pixel or memory limit."""


class BusyError(DopError):
    """The server's queue is full."""


class BundleError(DopError):
    """A bundle cannot be built or opened."""


class CorruptBundleError(BundleError):
    """A file of a bundle is missing or does not match its checksum."""


class EngineError(DopError):
    """An engine cannot run on this machine."""


class ParityError(EngineError):
    """An engine runs, but its embeddings differ from the reference."""


def format_error(error: BaseException, max_length: int = 300) -> str:
    """Return another library's `error` as one line of at most `max_length` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
