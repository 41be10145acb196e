"""Encode one image in every supported format, mode and orientation."""

import io

import numpy as np
import pillow_heif
from PIL import Image

from tests.helpers import encode_image

# The transpose that each EXIF orientation value undoes.
_STORED_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_heic(image, **options):
    """Encode `image` without registering pillow-heif with Pillow."""
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, **options)
    return buffer.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def make_format_variants(image):
    """Return {name: (encoded bytes, expected image)} for an RGB `image`. Its white pixels become transparent."""
    grey, paletted = image.convert("L"), image.quantize(255)
    colours, levels = np.asarray(image), np.asarray(grey)
    is_transparent = (colours == 255).all(-1)
    alpha = np.where(is_transparent, 0, 255).astype(np.uint8)
    rgba = Image.fromarray(np.dstack([colours * ~is_transparent[..., None], alpha]))
    colour_keyed = Image.fromarray(np.where(is_transparent[..., None], np.uint8([1, 2, 3]), colours))
    transparent_paletted = paletted.copy()
    transparent_paletted.paste(255, mask=Image.fromarray(is_transparent))
    transparent_paletted.putpalette((paletted.getpalette() + [0] * 768)[:768])
    two_frames = {"save_all": True, "append_images": [Image.new("RGB", image.size, "red")]}
    colour_files = {
        **{name: encode_image(image, name) for name in ("PNG", "BMP", "TIFF", "PPM", "JPEG2000")},
        **{name: encode_image(image, name, quality=95) for name in ("JPEG", "WEBP", "AVIF")},
        "progressive JPEG": encode_image(image, "JPEG", quality=95, progressive=True),
        **{f"CMYK {name}": encode_image(image.convert("CMYK"), name) for name in ("JPEG", "TIFF")},
        **{f"transparent {name}": encode_image(rgba, name, lossless=True) for name in ("PNG", "WEBP", "TIFF", "AVIF")},
        "transparent HEIC": encode_heic(rgba, quality=-1, chroma=444),
        "colour key": encode_image(colour_keyed, transparency=(1, 2, 3)),
        **{f"two frames, {name}": encode_image(image, name, **two_frames) for name in ("PNG", "TIFF", "MPO")},
        "two frames, WEBP": encode_image(image, "WEBP", lossless=True, **two_frames),
    }
    for orientation, transpose in _STORED_TRANSPOSES.items():
        for name in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF") if orientation in (5, 6) else ("JPEG",):
            options = {} if name == "TIFF" else {"quality": 95}
            data = encode_image(image.transpose(transpose), name, exif=make_exif(orientation), **options)
            colour_files[f"{name}, orientation {orientation}"] = data
    grey_16_bit = Image.fromarray(levels.astype(np.uint16) * 257)
    grey_files = {
        "grey": encode_image(grey),
        "grey with alpha": encode_image(Image.fromarray(np.dstack([levels * ~is_transparent, alpha]))),
        **{f"16-bit {name}": encode_image(grey_16_bit, name) for name in ("PNG", "TIFF")},
        "12 bits in 16": encode_image(Image.fromarray(levels.astype(np.uint16) * 16)),
        "float to 1": encode_image(Image.fromarray(levels.astype(np.float32) / 255), "TIFF"),
        "float to 255": encode_image(Image.fromarray(levels.astype(np.float32)), "TIFF"),
    }
    palette_files = {
        "transparent palette, PNG": encode_image(transparent_paletted, "PNG", transparency=255),
        "transparent palette, GIF": encode_image(transparent_paletted, "GIF", transparency=255),
        "two frames, GIF": encode_image(paletted, "GIF", **two_frames),
    }
    groups = ((colour_files, image), (grey_files, grey), (palette_files, paletted))
    return {name: (data, expected) for files, expected in groups for name, data in files.items()}
