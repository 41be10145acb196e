"""Convert arrays and high-bit-depth images to uint8. Their value range is not declared, so it is inferred."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dop_rt.errors import ImageError

_INTEGER_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # sensors store 10, 12 or 14 bits in 16
_FLOAT_WHITE_LEVELS = (1, *_INTEGER_WHITE_LEVELS)
_CHANNEL_COUNTS = (1, 3, 4)
_RANGE_SAMPLE_SIZE = 1 << 18  # a larger array is subsampled to infer its range
_VALUES_PER_OUTLIER = 1000  # at each end of the range, one value in this many may be a hot or dead pixel
_MAX_OVERSHOOT = 0.1  # the fraction by which resampling and sharpening push floats past black and white
_MIN_RANGE_FRACTION = 0.1  # an image that spans less of its nominal range is contrast-stretched
_BLOCK_SIZE = 1 << 18  # the number of values that are converted to float at once


def convert_array(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert a channels-last or channels-first array to uint8 [height, width] or [height, width, 3 or 4].

    Raises:
        ImageError: `array` does not have the shape or the dtype of one image, or has no finite values.
    """
    shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and shape[-1] not in _CHANNEL_COUNTS and len(array) in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if not array.size or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2 or array.dtype.kind not in "buif":
        raise ImageError(
            "an array must hold one numeric image with 1, 3 or 4 channels, last or first; "
            f"got dtype {array.dtype} and shape {shape}"
        )
    colours = array[..., :3] if array.ndim == 3 else array
    if array.dtype != np.uint8:
        colours = convert_to_uint8(colours, is_user_array=True)
    return np.dstack([colours, convert_alpha(array[..., 3])]) if array.shape[2:] == (4,) else colours


def convert_alpha(alpha: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale an alpha channel to 0-255. Its range often differs from that of the colours."""
    return scale_to_uint8(alpha, 0, _infer_white_level(float(np.nan_to_num(alpha).max()), is_fractional=True))


def convert_to_uint8(
    array: NDArray[Any], no_data_value: float = np.nan, is_user_array: bool = False
) -> NDArray[np.uint8]:
    """Scale `array` to 0-255 by a range that ignores outliers, non-finite values and `no_data_value`.

    Args:
        array: The colour samples, [height, width] or [height, width, channel].
        no_data_value: The value that marks missing samples.
        is_user_array: True for an array from the Python API, whose dtype is often wider than its content. A dark one
            stays dark, as it would in uint8. A deep file with such values holds measurements, which are stretched.
    """
    stride = array.size // _RANGE_SAMPLE_SIZE * 6 + 1  # coprime with 3, so that every channel is sampled
    sample = _select_finite_values(array.flat[::stride] if stride > 1 else array, no_data_value)
    if not sample.size or sample.min() == sample.max():
        sample = _select_finite_values(array, no_data_value)
    if not sample.size:
        raise ImageError("the image has no finite values, only NaN, infinity or its no-data value")
    return scale_to_uint8(array, *_infer_range(sample, array.dtype.kind in "fb", is_user_array), no_data_value)


def scale_to_uint8(array: NDArray[Any], black: float, white: float, no_data_value: float = np.nan) -> NDArray[np.uint8]:
    """Map `black` to 0 and `white` to 255. NaN and `no_data_value` become 0."""
    result = np.empty(array.shape, np.uint8)
    row_count = _BLOCK_SIZE // array[0].size + 1
    with np.errstate(all="ignore"):
        for start in range(0, len(array), row_count):
            values = array[start : start + row_count].astype(np.float32)
            values[np.isnan(values) | (values == np.float32(no_data_value))] = black
            values.clip(black, white, out=values)
            values -= black
            values /= white - black
            values *= 255
            result[start : start + row_count] = values.round(out=values)
    return result


def _select_finite_values(array: NDArray[Any], no_data_value: float) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = array.astype(np.float32)
        return values[np.isfinite(values) & (values != np.float32(no_data_value))]


def _infer_range(sample: NDArray[np.float32], is_fractional: bool, is_user_array: bool) -> tuple[float, float]:
    """Return the black level and the white level of the finite values in `sample`."""
    for white_level in (255, 1, 65535) if is_user_array else (1, 65535):
        if _has_8_bit_levels(sample, white_level):
            return 0, white_level
    low, high = _compute_robust_range(sample)
    if low >= -_MAX_OVERSHOOT * high:
        black, white = 0.0, _infer_white_level(high, is_fractional)
    elif is_fractional and max(-low, high) <= 1 + _MAX_OVERSHOOT:
        black, white = -1.0, 1.0
    else:  # normalized values, or signed measurements
        black, white = low, max(high, low + 1)
    if is_user_array and white == 1 and max(-low, high) >= 1 / 256:  # a resampled image, however dark or flat
        return black, white
    if 0 < high - low < _MIN_RANGE_FRACTION * (white - black):  # such as metres or kelvins
        return low, high
    return black, white


def _has_8_bit_levels(sample: NDArray[np.float32], white_level: int) -> bool:
    """Return whether `sample` is a uint8 image scaled to `white_level`. Levels 0 and 1 alone are a mask instead."""
    step = white_level / 255
    if not 1.5 * step < float(sample.max()) <= white_level or sample.min() < 0:
        return False
    levels = sample / step
    return bool(np.abs(levels - levels.round()).max() < 1e-3)


def _infer_white_level(max_value: float, is_fractional: bool) -> float:
    """Return the lowest conventional white level that covers `max_value`, or `max_value` if there is none."""
    levels, overshoot = (_FLOAT_WHITE_LEVELS, _MAX_OVERSHOOT) if is_fractional else (_INTEGER_WHITE_LEVELS, 0)
    return next((level for level in levels if max_value <= level * (1 + overshoot)), max_value)


def _compute_robust_range(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return the range of `values`, excluding outliers and undeclared no-data markers."""
    min_value, max_value = float(values.min()), float(values.max())
    interior_values = values[(min_value < values) & (values < max_value)]
    if interior_values.size:
        low, high = _compute_trimmed_range(interior_values)
        # A marker such as -9999 or 65535 may cover much of the image, but it is far from every other value.
        min_marker_gap = 4 * (high - low)
        if low < high and min_value < 0 and low - min_value > (min_marker_gap if low < 0 else 0.5):
            values = values[values > min_value]
        if low < high and max_value > _INTEGER_WHITE_LEVELS[0] and max_value - high > min_marker_gap:
            values = values[values < max_value]
    low, high = _compute_trimmed_range(values)
    return (low, high) if low < high else (min_value, max_value)  # the outliers are the image's only content


def _compute_trimmed_range(values: NDArray[np.float32]) -> tuple[float, float]:
    """Return approximately the 0.1th and 99.9th percentiles of `values`."""
    trim_count = min(values.size // _VALUES_PER_OUTLIER + 1, values.size // 50)
    ranks = [trim_count, -1 - trim_count]
    low, high = np.partition(values, ranks)[ranks]
    return float(low), float(high)
