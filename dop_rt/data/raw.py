"""Read camera RAW files with LibRaw."""

import os
import re
from contextlib import suppress
from io import BytesIO
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from PIL import Image
from PIL.ExifTags import Base as Tag

from dop_rt.data.tiff import TiffPage

if TYPE_CHECKING:
    from rawpy import RawPy

RAW_EXTENSIONS = (
    *(".dng", ".nef", ".nrw", ".cr2", ".cr3", ".crw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl"),
    *(".pef", ".srw", ".3fr", ".iiq", ".erf", ".kdc", ".dcr", ".mef", ".mrw"),
)
_SIGNATURE = re.compile(rb"IIR[OS]|MMOR|IIU\0|FUJIFILM|\0MRM|....ftypcrx |II....HEAPCCDR", re.DOTALL)
_SENSOR_PHOTOMETRICS = (32803, 34892)  # colour filter array, linear RAW
_EXIF_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # indexed by LibRaw's `flip`


class Preview(NamedTuple):
    """The camera's rendering that is embedded in a RAW file."""

    image: Image.Image
    orientation: int  # an EXIF orientation value


def has_raw_signature(header: bytes) -> bool:
    """Return whether `header` is that of a RAW format with its own signature. The others share TIFF's."""
    return _SIGNATURE.match(header) is not None


def is_camera_tiff(first_page: TiffPage, main_page: TiffPage) -> bool:
    """Return whether a TIFF file may hold sensor data, rather than only a rendered image in `main_page`.

    LibRaw would develop any deep or multi-band TIFF as sensor data, and an exported photo keeps the camera's `Make`.
    """
    tags = first_page.tags
    if Tag.DNGVersion in tags or main_page.tags.get(Tag.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS:
        return True
    if Tag.Make not in tags:
        return False
    is_canon_cr2 = tags.offset == 16 and Tag.PhotometricInterpretation not in tags
    may_have_other_data = first_page.is_thumbnail or Tag.SubIFDs in tags
    may_be_preview = main_page.bit_depth <= 8 and main_page.tags.get(Tag.SamplesPerPixel, 1) <= 3
    has_no_full_image = main_page.is_thumbnail or not all(main_page.size)
    return is_canon_cr2 or has_no_full_image or (may_have_other_data and may_be_preview)


def open_raw(stream: IO[bytes], path: str | None = None) -> "RawPy | None":
    """Open `stream` with LibRaw, or return None if it is not a supported RAW file.

    `has_raw_signature` or `is_camera_tiff` must hold: LibRaw treats any file of certain sizes as headerless RAW data.

    rawpy reads a stream into memory in full, which is costly for a large TIFF that only resembles a RAW file. It is
    therefore given `path`, the local file behind `stream`, if there is one.
    """
    import rawpy

    stream.seek(0)
    is_utf8_path = path is not None and os.fsencode(path) == path.encode(errors="replace")  # rawpy assumes UTF-8
    source: Any = path if is_utf8_path else stream
    with suppress(rawpy.LibRawFileUnsupportedError, rawpy.LibRawIOError):
        return rawpy.imread(source)
    return None


def extract_preview(raw_file: "RawPy", min_side: float) -> Preview | None:
    """Return the embedded preview if its shorter side reaches `min_side` or the sensor's shorter side."""
    import rawpy

    with suppress(rawpy.LibRawError, OSError):
        data = raw_file.extract_thumb().data
        sizes = raw_file.sizes
        image = Image.open(BytesIO(data), formats=["JPEG"]) if isinstance(data, bytes) else Image.fromarray(data)
        if min(image.size) >= min(min_side, sizes.width, sizes.height):
            is_already_rotated = image.height > image.width and sizes.width > sizes.height
            return Preview(image, 1 if is_already_rotated else _EXIF_ORIENTATIONS[sizes.flip & 7])
    return None


def render_sensor_data(raw_file: "RawPy", min_side: float) -> Image.Image:
    """Render the sensor data as upright sRGB. Use half size, which skips demosaicing, if that leaves `min_side`."""
    import rawpy

    half_size = min(raw_file.sizes.width, raw_file.sizes.height) >= 2 * min_side
    try:
        pixels = raw_file.postprocess(half_size=half_size, use_camera_wb=True)
    except rawpy.LibRawIOError as error:
        raise EOFError("truncated") from error
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
