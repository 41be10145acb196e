"""Convert a Pillow image of any mode to 8-bit sRGB, as an image viewer displays it."""

from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from dop_rt.data.array_conversion import convert_to_uint8
from dop_rt.data.cicp import Cicp, apply_cicp

GDAL_NODATA_TAG = 42113
_LIGHT_THRESHOLD = 160  # a pixel is light if every channel is at least this
_DARK_THRESHOLD = 80  # and dark if every channel is below this


def convert_to_resizable_mode(image: Image.Image) -> Image.Image:
    """Return `image` in a mode that Pillow can resample: L, LA, RGB, RGBA or CMYK."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        no_data_value = float(getattr(image, "tag_v2", {}).get(GDAL_NODATA_TAG, "nan"))
        grey = convert_to_uint8(values, no_data_value)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    elif image.mode == "CMYK":
        mode = "CMYK"
    if image.mode != mode:
        image = image.convert(mode)
    if mode.endswith("A") and _is_fully_transparent(image):  # some writers leave an unused alpha channel at 0
        colours = image.convert(mode[:-1])
        is_blank = colours.getcolors(1) is not None
        return image if is_blank else colours
    return image


def _is_fully_transparent(image: Image.Image) -> bool:
    # The sample decides most images without a scan of their transparent margins.
    sample = image.resize((8, 8), Image.Resampling.NEAREST)
    return sample.getbbox(alpha_only=True) is None and image.getbbox(alpha_only=True) is None


def convert_to_srgb(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """Convert an image in a resizable mode to sRGB, and composite it over a contrasting background.

    `info` is the `Image.info` of the source. Its "icc_profile" takes precedence over its "cicp" or "nclx_profile".
    """
    icc_profile = info.get("icc_profile")
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    if alpha:
        image = image.convert(image.mode[:-1])
    if icc_profile and (transform := _build_srgb_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if not icc_profile and (cicp := _get_cicp(info)):
        image = apply_cicp(image, cicp)
    if not alpha or alpha.getextrema() == (255, 255):
        return image
    return Image.composite(image, Image.new("RGB", image.size, _select_background(image, alpha)), alpha)


def _get_cicp(info: dict[Any, Any]) -> Cicp | None:
    if isinstance(nclx := info.get("nclx_profile"), dict):  # set by pillow-heif
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    cicp = info.get("cicp")
    return cicp if isinstance(cicp, Cicp) else None  # a PNG's text chunks are in `info` too


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is already sRGB, or is invalid: image viewers also ignore an invalid profile."""
    try:
        profile = ImageCms.ImageCmsProfile(BytesIO(icc_profile))
        if mode == "RGB" and ImageCms.getProfileDescription(profile).startswith("sRGB IEC61966"):
            return None
        srgb = ImageCms.createProfile("sRGB")
        # NOCACHE makes the transform safe to share between threads.
        return ImageCms.buildTransform(profile, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None


def _select_background(image: Image.Image, alpha: Image.Image) -> str:
    """Return white, unless much of the foreground is light and has no darker outline.

    Such a foreground gets black, or grey if more than 1% of it is dark.
    """
    sample_size = (min(image.width, 64), min(image.height, 64))
    colours = np.asarray(image.resize(sample_size, Image.Resampling.NEAREST))
    opacity = np.asarray(alpha.resize(sample_size, Image.Resampling.NEAREST))
    if 3 * opacity[colours.min(-1) >= _LIGHT_THRESHOLD].sum() < opacity.sum():  # the sample decides most images
        return "white"
    opacity = np.asarray(alpha)
    padded = np.pad(opacity, 1, "edge")
    neighbours = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    outline_weights = opacity * (255 - np.minimum.reduce(neighbours)).astype(np.uint16)
    channels = np.asarray(image).transpose(2, 0, 1).copy()
    if 2 * outline_weights[channels.min(0) >= _LIGHT_THRESHOLD].sum() <= outline_weights.sum():
        return "white"
    return "gray" if 100 * opacity[channels.max(0) < _DARK_THRESHOLD].sum() > opacity.sum() else "black"
