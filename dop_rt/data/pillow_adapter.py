"""Open images with Pillow under dop-rt's pixel limit, without changing Pillow's limit or formats for the host program.

`Image.MAX_IMAGE_PIXELS` is global, and its default rejects a phone's 200-megapixel photo. Calling the format plugins
directly does not avoid it, because the JPEG, TIFF, GIF and WebP plugins check it while they parse the header. They all
call `Image._decompression_bomb_check`, so the first decode wraps that function. The wrapper applies `MAX_PIXELS` inside
`override_pixel_limit`, and calls Pillow's check unchanged everywhere else.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import IO, Any

import pillow_heif
from PIL import Image, UnidentifiedImageError

from dop_rt.data.cicp import find_nclx_box
from dop_rt.data.decode_errors import check_pixel_count
from dop_rt.data.decode_limiter import MAX_PIXELS
from dop_rt.data.signatures import read_header

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "AVIF")
_BLOCK_SIZE = 2**26  # bytes

_is_limit_overridden = ContextVar("is_limit_overridden", default=False)


@contextmanager
def override_pixel_limit() -> Iterator[None]:
    """Make Pillow raise `TooLargeError` above `MAX_PIXELS`, and never warn, in this block and this thread only."""
    _install_size_check()
    token = _is_limit_overridden.set(True)
    try:
        yield
    finally:
        _is_limit_overridden.reset(token)


@cache  # threads that race here nest two wrappers, which is harmless
def _install_size_check() -> None:
    check_host_limit = Image._decompression_bomb_check

    def check_size(size: tuple[int, int], **options: Any) -> None:
        if _is_limit_overridden.get():
            check_pixel_count(max(1, size[0]) * max(1, size[1]), MAX_PIXELS)
        else:
            check_host_limit(size, **options)

    Image._decompression_bomb_check = check_size


class _AvifDecoder:
    """Wraps one image's decoder, because the AVIF plugin derives a limit from `Image.MAX_IMAGE_PIXELS` directly."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_frame(self, index: int, host_limit: int | None = None) -> Any:
        if host_limit is None:  # older versions of Pillow pass no limit
            return self._decoder.get_frame(index)
        return self._decoder.get_frame(index, MAX_PIXELS)


def open_image(stream: IO[bytes], path: str | None = None) -> Image.Image:
    """Identify an image by its content and parse its header. Call this inside `override_pixel_limit`.

    Args:
        stream: A seekable stream of the encoded image.
        path: The local file behind `stream`, if any. It lets pillow-heif read only the parts that it decodes.

    Raises:
        UnidentifiedImageError: The format is not supported, or the header is corrupt.
    """
    try:
        image: Any = Image.open(stream, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        stream.seek(0)
        if pillow_heif.is_supported(stream):
            with suppress(SyntaxError):  # how a Pillow plugin rejects a header
                return pillow_heif.HeifImageFile(stream, path)  # needs no `register_heif_opener`
        raise
    if image.format == "AVIF":
        image._decoder = _AvifDecoder(image._decoder)
        image.info["cicp"] = find_nclx_box(read_header(stream))
    return image


@cache
def set_large_block_size() -> None:
    """Make Pillow allocate large images in 64 MB blocks, for the whole process.

    glibc returns blocks of this size to the system when they are freed. It retains Pillow's default 16 MB blocks in
    per-thread arenas, which grow to gigabytes in a long run.
    """
    Image.core.set_block_size(max(Image.core.get_block_size(), _BLOCK_SIZE))  # type: ignore[attr-defined]
