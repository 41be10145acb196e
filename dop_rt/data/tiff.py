"""Select the page of a TIFF file, and read with tifffile the pages that Pillow rejects or misreads."""

import logging
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from dop_rt.data.array_conversion import convert_alpha, convert_to_uint8
from dop_rt.data.colour import GDAL_NODATA_TAG
from dop_rt.data.frames import MAX_FRAMES, DeferredImage
from dop_rt.data.pillow_adapter import open_image
from dop_rt.errors import ImageError

if TYPE_CHECKING:  # importing a plugin registers it with Pillow
    import tifffile
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8  # PhotometricInterpretation
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2  # ExtraSamples
_JPEG_COMPRESSION, _WEBP_COMPRESSION = 7, 50001
_NULL_HANDLER = logging.NullHandler()
_GDAL_METADATA_TAG = 42112
_GDAL_BAND_PATTERN = r'(?i)sample="(\d+)" role="(?:colorinterp|description)">(red|green|blue)<'


class TiffPage(NamedTuple):
    """The header of one page of a TIFF file."""

    page_index: int
    tags: "ImageFileDirectory_v2"

    @property
    def size(self) -> tuple[int, int]:
        return self.tags.get(Tag.ImageWidth, 0), self.tags.get(Tag.ImageLength, 0)

    @property
    def bit_depth(self) -> int:
        return max(self.tags.get(Tag.BitsPerSample, (1,)))

    @property
    def is_thumbnail(self) -> bool:
        """Whether the page is marked as a reduced-resolution copy of another."""
        return self.tags.get(Tag.NewSubfileType) == 1


def _iter_pages(stream: IO[bytes]) -> Iterator[TiffPage]:
    """Yield the first `MAX_FRAMES` pages of a stream with a TIFF signature, whatever their pixel format."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    stream.seek(0)
    header = stream.read(16)
    header = header if b"+" in header[2:4] else header[:8]
    offset = ImageFileDirectory_v2(header).next
    for page_index in range(MAX_FRAMES):
        tags = ImageFileDirectory_v2(header)
        stream.seek(offset)
        tags.load(stream)
        yield TiffPage(page_index, tags)
        if not tags or not (offset := tags.next):
            return


def select_page(stream: IO[bytes]) -> tuple[TiffPage, TiffPage]:
    """Return the first page and the page to decode, which is the largest if the first is marked as a thumbnail."""
    pages = _iter_pages(stream)
    first_page = next(pages)
    candidates = [first_page, *pages] if first_page.is_thumbnail else [first_page]
    return first_page, max(candidates, key=lambda page: page.size[0] * page.size[1])


def open_with_pillow(stream: IO[bytes], page: TiffPage) -> Image.Image | None:
    """Open `page`, or return None if Pillow cannot read it correctly."""
    if _is_misread_by_pillow(page):
        return None
    with suppress(UnidentifiedImageError, SyntaxError):  # how Pillow rejects the first page and a later one
        image = open_image(stream)
        image.seek(page.page_index)
        return image
    return None


def _is_misread_by_pillow(page: TiffPage) -> bool:
    """Return whether Pillow may open `page` but then misreads it, logs an error or lacks its codec."""
    tags = page.tags
    photometric = tags.get(Tag.PhotometricInterpretation, _BLACK_IS_ZERO)
    band_count = tags.get(Tag.SamplesPerPixel, 1)
    if band_count > 6 or tags.get(Tag.Compression) == _WEBP_COMPRESSION:
        return True
    if photometric == _PALETTE:
        return max(tags.get(Tag.ColorMap, (0,))) <= 255
    if page.bit_depth > 8:
        return photometric == _WHITE_IS_ZERO or band_count > 1
    return Tag.PhotometricInterpretation in tags and photometric <= _BLACK_IS_ZERO and band_count > 2


def open_with_tifffile(stream: IO[bytes], selected_page: TiffPage) -> DeferredImage:
    """Parse the header of a page. `stream` must stay open until the image is loaded."""
    import tifffile

    logging.getLogger("tifffile").addHandler(_NULL_HANDLER)  # it warns of common GDAL_NODATA values, once for each file
    stream.seek(0)
    page = tifffile.TiffFile(stream, name="image").pages[selected_page.page_index].aspage()
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ImageError("this TIFF sample format is not supported; convert the file to integer or float samples")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise ImageError(f"the TIFF compression {name} is not supported; convert the file to Deflate or LZW")
    is_jpeg_ycbcr = page.photometric == _YCBCR and page.compression == _JPEG_COMPRESSION  # the codec returns RGB
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _LAB) and not is_jpeg_ycbcr:
        name = getattr(page.photometric, "name", page.photometric)
        raise ImageError(f"the TIFF colour space {name} is not supported; convert the file to RGB")
    return DeferredImage(
        pixel_count=max(page.imagewidth * page.imagelength, page.tilewidth * page.tilelength),
        bytes_per_pixel=page.samplesperpixel * max(page.imagedepth, page.tiledepth) * page.dtype.itemsize,
        load=partial(_load_page, page),
        orientation=page.tags.valueof(Tag.Orientation, 1),
    )


def _load_page(page: "tifffile.TiffPage") -> Image.Image:
    if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > page.parent.filehandle.size:
        raise EOFError("truncated")  # tifffile would fill missing tiles with zeros
    # [plane, depth, height, width, sample]: either `plane` or `sample` has size 1.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    bands = planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)
    alpha_types = [_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA]
    extra_samples = dict(enumerate(page.extrasamples, bands.shape[2] - len(page.extrasamples)))
    alpha_index = next((index for index, sample_type in extra_samples.items() if sample_type in alpha_types), None)
    image = _convert_colour_bands(page, bands[..., :alpha_index])
    if alpha_index is not None and page.photometric not in (_CMYK, _LAB):
        alpha_band = "a" if extra_samples[alpha_index] == _ASSOCIATED_ALPHA else "A"
        alpha = Image.fromarray(convert_alpha(bands[..., alpha_index]))
        image = Image.merge(image.mode + alpha_band, [*image.split(), alpha]).convert(image.mode + "A")
    image.info["icc_profile"] = page.iccprofile
    return image


def _convert_colour_bands(page: "tifffile.TiffPage", bands: NDArray[Any]) -> Image.Image:
    """Return an 8-bit image of the grey or colour bands in `bands` [height, width, band]."""
    if page.photometric == _PALETTE:
        palette = np.asarray(page.colormap).T
        palette = (
            palette >> 8 if palette.max() > 255 else palette
        )  # some writers store 8-bit entries, as libtiff allows
        return Image.fromarray(palette.astype(np.uint8).take(bands[..., 0], axis=0))
    if page.photometric in (_CMYK, _LAB):  # ink and chroma have a fixed scale
        mode, band_count = ("CMYK", 4) if page.photometric == _CMYK else ("LAB", 3)
        levels = (bands[..., :band_count] >> (page.bitspersample - 8)).astype(np.uint8)
        return Image.frombytes(mode, (page.imagewidth, page.imagelength), levels.tobytes())
    colours = bands[..., _find_rgb_bands(page, bands.shape[2])] if bands.shape[2] >= 3 else bands[..., 0]
    if colours.dtype != np.uint8:
        colours = convert_to_uint8(colours, float(page.tags.valueof(GDAL_NODATA_TAG, "nan")))
    elif page.bitspersample < 8:
        colours = colours * (255 // (2**page.bitspersample - 1))
    is_inverted = page.tags.valueof(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Image.fromarray(255 - colours if is_inverted else colours)


def _find_rgb_bands(page: "tifffile.TiffPage", band_count: int) -> list[int] | slice:
    """Return the bands that GDAL's metadata names red, green and blue, or else the first three."""
    matches = re.findall(_GDAL_BAND_PATTERN, page.tags.valueof(_GDAL_METADATA_TAG, ""))
    indices = {colour.lower(): int(index) for index, colour in matches if int(index) < band_count}
    return [indices["red"], indices["green"], indices["blue"]] if len(indices) == 3 else slice(3)
