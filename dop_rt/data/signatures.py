"""Identify from a file's first bytes the formats that Pillow is not asked to identify."""

import re
from typing import IO

from dop_rt.errors import ImageError

HEADER_SIZE = 4096

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_UNSUPPORTED_SIGNATURES = {
    "PDF": rb"%PDF-",
    "SVG": rb"(?is)(?:\xef\xbb\xbf)?\s*(?:<(?:\?xml|!--|!DOCTYPE svg)(?:(?!<html).)*?)?<svg[\s>]",
    "PSD": rb"8BPS",
    "DICOM": rb"(?s).{128}DICM",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "XCF": rb"gimp xcf",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)",
    "JPEG XR": rb"II\xbc\x01",
    "FITS": rb"SIMPLE  =",
    "ICO": rb"\0\0\x01\0[\x01-\x20]\0",
    "video": (
        rb"(?s)....(?:ftyp(?:iso|mp4|qt  |M4V|3g|avc1|XAVC|MSNV|dash)|moov|mdat|wide)"  # MP4, QuickTime
        rb"|\x1aE\xdf\xa3|RIFF....AVI |0&\xb2u\x8ef|FLV\x01"  # Matroska and WebM, AVI, WMV, Flash
        rb"|\0\0\x01[\xb3\xba]|(?:G.{187}){4}|(?:....G.{187}){4}"  # MPEG program and transport streams, AVCHD
    ),
}


def read_header(stream: IO[bytes]) -> bytes:
    """Return the first `HEADER_SIZE` bytes of `stream`, and rewind it."""
    stream.seek(0)
    header = stream.read(HEADER_SIZE)
    stream.seek(0)
    return header


def reject_unsupported_format(header: bytes) -> None:
    """Raise an `ImageError` that names the format, if `header` is that of a known but unsupported one."""
    for format_name, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header):
            fix = "extract its frames as" if format_name == "video" else "convert the file to"
            raise ImageError(f"{format_name} is not a supported format; {fix} PNG or JPEG")
