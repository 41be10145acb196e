"""Read JPEG XL files with libjxl, through imagecodecs."""

import math
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from dop_rt.data.array_conversion import convert_alpha, convert_to_uint8, scale_to_uint8
from dop_rt.data.cicp import HDR_TRANSFERS, Cicp
from dop_rt.data.frames import DeferredImage


def open_jpeg_xl(data: bytes) -> DeferredImage:
    """Parse the header of a JPEG XL file. The image is its first frame, which libjxl turns upright."""
    import imagecodecs

    info = imagecodecs.jpegxl_info(data)
    frame_shape = info["shape"][1:] if info["frames"] > 1 else info["shape"]
    return DeferredImage(
        pixel_count=math.prod(frame_shape[:2]),
        bytes_per_pixel=math.prod(frame_shape[2:]) * np.dtype(np.float32).itemsize,  # libjxl decodes to floats
        load=partial(_load_first_frame, data, info),
    )


def _load_first_frame(data: bytes, info: dict[str, Any]) -> Image.Image:
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.jpegxl_decode(data, index=0))
    extra_channels = info["extrachannels"]
    colour_count = samples.shape[2] - len(extra_channels)
    colours = samples[..., :3] if colour_count == 3 else samples[..., 0]
    is_float, is_hdr = samples.dtype.kind == "f", info["transfer"] in HDR_TRANSFERS
    white_level = 1 if is_float else 2 ** info["bitspersample"] - 1
    has_unknown_range = white_level == 65535 and not is_hdr  # 16 bits may hold fewer
    image = Image.fromarray(convert_to_uint8(colours) if has_unknown_range else scale_to_uint8(colours, 0, white_level))
    if imagecodecs.JPEGXL.CHANNEL.ALPHA in extra_channels:
        alpha = samples[..., colour_count + extra_channels.index(imagecodecs.JPEGXL.CHANNEL.ALPHA)]
        image.putalpha(Image.fromarray(convert_alpha(alpha / white_level)))
    if is_hdr:
        image.info["cicp"] = Cicp(info["primaries"], info["transfer"])
    else:
        image.info["icc_profile"] = info["iccprofile"]
    return image
