"""Decode any supported input (file, bytes, Pillow image, array or tensor) to upright sRGB pixels."""

import hashlib
import os
from contextlib import closing, suppress
from functools import cached_property
from io import BytesIO
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from dop_rt.data import raw, tiff
from dop_rt.data.array_conversion import convert_array
from dop_rt.data.decode_errors import check_pixel_count, translate_decode_errors
from dop_rt.data.decode_limiter import MAX_PIXELS, acquire_pixel_budget
from dop_rt.data.deep_colour import is_deep_colour, open_deep_colour
from dop_rt.data.frames import MIN_REDUCED_SIDE, DeferredImage, compute_reduction_factor, convert_frame, select_frame
from dop_rt.data.jpeg_xl import open_jpeg_xl
from dop_rt.data.pillow_adapter import open_image, override_pixel_limit
from dop_rt.data.repair import list_repaired_files
from dop_rt.data.signatures import JPEG_XL_SIGNATURES, TIFF_SIGNATURES, read_header, reject_unsupported_format
from dop_rt.data.sources import BytesSource, FileSource, ImageSource
from dop_rt.errors import ImageError, TooLargeError


class _Tensor(Protocol):
    def detach(self) -> Any: ...


_EncodedImage = ImageSource | str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
ImageInput = _EncodedImage | Image.Image | NDArray[Any] | _Tensor | dict[str, Any]  # a dict is a Hugging Face cell
Pixels = NDArray[np.uint8]

DECODER_VERSION = 2
"""Part of the embedding store's keys. Increment it whenever an input that could be decoded gets different pixels."""

# The minimum shorter side, in multiples of `view_size`, of a JPEG draft or a RAW preview. It is lower than
# MIN_REDUCED_SIDE because it saves decoding time, and a crop of half the area is still not upsampled.
_MIN_DRAFT_SIDE = 1.5
_MAX_BYTES_PER_PIXEL = 8  # 16-bit RGBA; a larger pixel counts proportionally more towards the pixel limits


class DecodedImage:
    """An upright sRGB image. `pixels` is uint8 [height, width, 3]."""

    def __init__(self, pixels: Pixels) -> None:
        self.pixels = pixels
        self.height, self.width = pixels.shape[:2]

    @cached_property
    def digest(self) -> str:
        """The size and the SHA-256 of the pixels, independent of the file and its format."""
        return f"{self.width}x{self.height}:{hashlib.sha256(self.pixels.data).hexdigest()}"


def decode_image(
    source: ImageInput, view_size: int, max_decoded_pixels: float = MAX_PIXELS, copy: bool = True
) -> DecodedImage:
    """Decode `source`, and downscale it if it is much larger than `view_size`.

    Args:
        source: An `ImageSource`, a path, encoded bytes, a binary file, a Pillow image, an array or a tensor.
        view_size: The side of the model's input, in pixels.
        max_decoded_pixels: The maximum pixel count to decode. A large JPEG, HEIC or RAW file is measured at the
            reduced scale at which it is decoded.
        copy: If False, the result may share memory with an array or a tensor.

    Raises:
        TooLargeError: The image exceeds `MAX_PIXELS` or `max_decoded_pixels`, or does not fit in memory.
        ImageError: `source` is unreadable, corrupt or not an image.
    """
    with translate_decode_errors(), override_pixel_limit():
        return DecodedImage(_decode_input(source, view_size, max_decoded_pixels, copy))


def _decode_input(source: ImageInput, view_size: int, max_decoded_pixels: float, copy: bool) -> Pixels:
    if isinstance(source, np.ndarray):
        return _decode_array(source, view_size, copy)
    if isinstance(source, str | os.PathLike):
        source = FileSource(os.fspath(source))
    if isinstance(source, ImageSource):
        return _decode_source(source, view_size, max_decoded_pixels)
    if isinstance(source, Image.Image):
        with acquire_pixel_budget(source.width * source.height):
            return select_frame(source, view_size, max_decoded_pixels)
    if hasattr(source, "detach") and hasattr(source, "cpu"):
        tensor = source.detach().cpu()
        return _decode_array((tensor.float() if tensor.is_floating_point() else tensor).numpy(), view_size, copy)
    return _decode_source(BytesSource(_read_bytes(source)), view_size, max_decoded_pixels)


def _decode_array(array: NDArray[Any], view_size: int, copy: bool) -> Pixels:
    pixels = convert_array(array)
    if pixels.shape[2:] == (3,) and compute_reduction_factor(pixels.shape[:2], view_size) == 1:
        # The caller may reuse its buffer while the image waits in a batch.
        return pixels.copy() if copy else pixels
    return convert_frame(Image.fromarray(pixels), view_size)


def _read_bytes(source: Any) -> bytes:
    """Return the content of a bytes-like object or of a file that the caller has opened."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not hasattr(source, "read"):
        supported_types = "a path, bytes, an open file, a Pillow image, an array or a tensor"
        raise ImageError(f"an image must be {supported_types}, not {type(source).__name__}")
    if getattr(source, "closed", False) or not isinstance(source.read(0), bytes):
        raise ImageError('the file must be open in binary mode; use open(path, "rb")')
    with suppress(AttributeError, OSError):  # an unseekable stream is read from its current position
        source.seek(0)
    return source.read()


def _decode_source(source: ImageSource, view_size: int, max_decoded_pixels: float) -> Pixels:
    """Decode `source`, or else a repaired copy of it. If the repair fails too, raise the original error."""
    path = source.key if isinstance(source, FileSource) else None
    with source.open() as stream:
        try:
            return _decode_stream(stream, path, view_size, max_decoded_pixels)
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:
            decode_error = error.with_traceback(None)  # free the partly decoded image
    with source.open() as stream:  # Pillow closes the stream with the image
        repaired_files = list_repaired_files(stream)
    with suppress(OSError, ValueError, SyntaxError, RuntimeError):
        results = [_decode_stream(BytesIO(data), None, view_size, max_decoded_pixels) for data in repaired_files]
        if results and all(np.array_equal(results[0], pixels) for pixels in results[1:]):
            return results[0]
    raise decode_error


def _decode_stream(stream: IO[bytes], path: str | None, view_size: int, max_decoded_pixels: float) -> Pixels:
    """Select the decoder by the content of `stream`. `path` is the local file behind it, if any."""
    header = read_header(stream)
    if header.startswith(TIFF_SIGNATURES):
        return _decode_tiff(stream, path, view_size, max_decoded_pixels)
    if header.startswith(JPEG_XL_SIGNATURES):
        return _decode_deferred_image(open_jpeg_xl(stream.read()), view_size, max_decoded_pixels)
    if (
        raw.has_raw_signature(header)
        and (pixels := _decode_raw(stream, path, view_size, max_decoded_pixels)) is not None
    ):
        return pixels
    try:
        image = open_image(stream, path)
    except UnidentifiedImageError:
        reject_unsupported_format(header)
        raise
    with closing(image):
        if is_deep_colour(image, header):
            return _decode_deferred_image(open_deep_colour(image, stream), view_size, max_decoded_pixels)
        return _decode_opened_image(image, view_size, max_decoded_pixels)


def _decode_tiff(stream: IO[bytes], path: str | None, view_size: int, max_decoded_pixels: float) -> Pixels:
    """Decode a camera's file with LibRaw, an ordinary page with Pillow, and any other page with tifffile."""
    first_page, page = tiff.select_page(stream)
    is_camera_file = raw.is_camera_tiff(first_page, page)
    if is_camera_file and (pixels := _decode_raw(stream, path, view_size, max_decoded_pixels)) is not None:
        return pixels
    if not all(page.size):
        raise UnidentifiedImageError
    if page.is_thumbnail and min(page.size) < view_size:
        raise ImageError("only its thumbnail can be read: it is corrupt, or an unsupported RAW format; export a JPEG")
    if image := tiff.open_with_pillow(stream, page):
        with closing(image):
            return _decode_opened_image(image, view_size, max_decoded_pixels)
    return _decode_deferred_image(tiff.open_with_tifffile(stream, page), view_size, max_decoded_pixels)


def _decode_deferred_image(image: DeferredImage, view_size: int, max_decoded_pixels: float) -> Pixels:
    max_pixels = min(MAX_PIXELS, max_decoded_pixels)
    check_pixel_count(image.pixel_count, max_pixels)
    budget = max(image.pixel_count, image.pixel_count * image.bytes_per_pixel // _MAX_BYTES_PER_PIXEL)
    if budget > max_pixels:
        max_megabytes = max_pixels * _MAX_BYTES_PER_PIXEL / 1e6
        raise TooLargeError(
            f"the image has more than {max_megabytes:,.0f} MB of samples; scale it down or remove bands"
        )
    with acquire_pixel_budget(budget), closing(image.load()) as loaded_image:
        return convert_frame(loaded_image, view_size, image.orientation)


def _decode_raw(stream: IO[bytes], path: str | None, view_size: int, max_decoded_pixels: float) -> Pixels | None:
    """Decode a RAW file's preview if it is large enough, else its sensor data. Return None if it is not RAW."""
    raw_file = raw.open_raw(stream, path)
    if raw_file is None:
        return None
    with raw_file:
        if preview := raw.extract_preview(raw_file, _MIN_DRAFT_SIDE * view_size):
            return _decode_opened_image(preview.image, view_size, max_decoded_pixels, preview.orientation)
        pixel_count = raw_file.sizes.width * raw_file.sizes.height
        check_pixel_count(pixel_count, max_decoded_pixels)
        with acquire_pixel_budget(pixel_count), closing(raw_file):  # free the memory before releasing the budget
            return convert_frame(raw.render_sensor_data(raw_file, MIN_REDUCED_SIDE * view_size), view_size)


def _decode_opened_image(
    image: Image.Image, view_size: int, max_decoded_pixels: float, orientation: int | None = None
) -> Pixels:
    """Decode and close `image`.

    `draft` makes a large JPEG decode at a reduced scale, and a large HEIC decode from a thumbnail that fills a view.
    """
    full_pixel_count = image.width * image.height
    check_pixel_count(full_pixel_count, MAX_PIXELS)
    if (factor := compute_reduction_factor(image.size, view_size)) > 1:
        min_side = view_size if image.format == "HEIF" else _MIN_DRAFT_SIDE * view_size
        scale = min(1 / factor, min_side / min(image.size))
        image.draft(None, (int(image.width * scale), int(image.height * scale)))
    pixel_count = image.width * image.height
    check_pixel_count(pixel_count, max_decoded_pixels)
    # A progressive JPEG keeps all of its DCT coefficients in memory at any scale.
    budget = full_pixel_count if "progressive" in image.info else pixel_count
    with acquire_pixel_budget(budget), closing(image):  # free the memory before releasing the budget
        return select_frame(image, view_size, max_decoded_pixels, orientation)
