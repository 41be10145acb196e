"""Convert to sRGB from a colour space that is declared by ITU-T H.273 code points (CICP), as in an `nclx` box."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

_Values = NDArray[np.float64]

_LINEAR, _PQ, _DCI, _HLG = 8, 16, 17, 18  # any other transfer function is displayed as sRGB
HDR_TRANSFERS = (_PQ, _HLG)

_SRGB_CHROMATICITIES = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_P3_CHROMATICITIES = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_WIDE_GAMUT_CHROMATICITIES = {  # by code point; any other primaries are displayed as sRGB
    9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),  # BT.2020
    11: _P3_CHROMATICITIES,  # DCI-P3
    12: _P3_CHROMATICITIES,  # Display P3
}
_D65_CHROMATICITY = (0.3127, 0.329)
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_TONE_MAPPING_KNEE = 0.8  # in multiples of reference white
_LUT_SIZE = 52  # one node for every 5 levels


class Cicp(NamedTuple):
    """The code points of a colour space."""

    primaries: int
    transfer: int


def find_nclx_box(header: bytes) -> Cicp | None:
    """Return the first `nclx` colour space in the `header` of an AVIF file, which Pillow does not expose."""
    match = re.search(rb"(?s)colrnclx\0(.)\0(.)", header)
    return Cicp(ord(match[1]), ord(match[2])) if match else None


def apply_cicp(image: Image.Image, cicp: Cicp) -> Image.Image:
    """Convert an RGB `image` from the colour space `cicp` to sRGB. HDR highlights are tone-mapped."""
    is_srgb = cicp.primaries not in _WIDE_GAMUT_CHROMATICITIES and cicp.transfer not in (_LINEAR, _DCI, *HDR_TRANSFERS)
    return image if is_srgb else image.filter(_build_lut(cicp))


@lru_cache(maxsize=8)
def _build_lut(cicp: Cicp) -> ImageFilter.Color3DLUT:
    signal = np.indices((_LUT_SIZE,) * 3).reshape(3, -1)[::-1].T / (_LUT_SIZE - 1)  # red varies fastest
    to_xyz = _compute_xyz_matrix(_WIDE_GAMUT_CHROMATICITIES.get(cicp.primaries, _SRGB_CHROMATICITIES))
    to_srgb = np.linalg.solve(_compute_xyz_matrix(_SRGB_CHROMATICITIES), to_xyz)
    linear = (_linearize_signal(signal, cicp.transfer) @ to_srgb.T).clip(0)
    if cicp.transfer in HDR_TRANSFERS:
        linear = _compress_highlights(linear)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, encoded.clip(0, 1).astype(np.float32))


def _compute_xyz_matrix(chromaticities: tuple[tuple[float, float], ...]) -> _Values:
    """Return the matrix from linear RGB to CIE XYZ, for the red, green and blue `chromaticities` and a D65 white."""
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*chromaticities, _D65_CHROMATICITY)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _linearize_signal(signal: _Values, transfer: int) -> _Values:
    """Return the displayed light of `signal` [count, 3], in multiples of reference white (ITU-R BT.2100)."""
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return nits / _REFERENCE_WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = scene @ np.array([[0.2627], [0.678], [0.0593]])
        return scene * luminance**0.2 * _HLG_PEAK_NITS / _REFERENCE_WHITE_NITS
    if transfer == _DCI:
        return signal**2.6
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compress_highlights(linear: _Values) -> _Values:
    """Map the light above `_TONE_MAPPING_KNEE` smoothly to below 1."""
    excess, headroom = (linear - _TONE_MAPPING_KNEE).clip(0), 1 - _TONE_MAPPING_KNEE
    return linear - excess + headroom * excess / (headroom + excess)
