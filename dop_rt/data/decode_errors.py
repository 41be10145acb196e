"""Report decoding failures as one-line `ImageError`s."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import UnidentifiedImageError

from dop_rt.errors import ImageError, TooLargeError, format_error


def check_pixel_count(pixel_count: int, max_pixels: float) -> None:
    """Raise `TooLargeError` if `pixel_count` exceeds `max_pixels`."""
    if pixel_count > max_pixels:
        raise TooLargeError(f"the image has more than {max_pixels / 1e6:.3g} megapixels; scale it down")


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert any exception in the block to an `ImageError` that names the cause."""
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError("not an image in a supported format, or its header is corrupt") from None
    except Exception as error:  # decoders raise almost any exception type on a corrupt file
        if _is_out_of_memory(error):
            raise TooLargeError("there is not enough memory to decode the image; free some, or scale it down") from None
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(f"the file cannot be read: {error.strerror.lower()}") from error
        if "truncated" in str(error).lower():
            raise ImageError("the image file is truncated") from error
        raise ImageError(f"the image is corrupt: {format_error(error)}") from error


def _is_out_of_memory(error: Exception) -> bool:
    message = str(getattr(error, "strerror", None) or error)  # `strerror` excludes the file name
    return isinstance(error, MemoryError) or re.search(r"(?i)\bmemory\b", message) is not None
