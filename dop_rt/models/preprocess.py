"""The preprocessing that an image encoder was trained with."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Preprocess:
    """Resize and normalization parameters. The field names are hashed into the bundle fingerprint."""

    size: int  # side of the square input, in pixels
    mean: list[float]
    std: list[float]
    interpolation: str  # of the centre view: bicubic or bilinear
    resize_mode: str  # shortest (resize the shorter side, then centre-crop) or squash (ignore the aspect ratio)

    def normalize(self, view: NDArray[np.uint8], out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """Convert a uint8 `view` [size, size, 3] to normalized fp32 [3, size, size], written to `out` if given."""
        mean, std = np.array([self.mean, self.std], np.float32).reshape(2, 3, 1, 1)
        out = np.divide(np.ascontiguousarray(view.transpose(2, 0, 1)), np.float32(255), out=out)
        out -= mean
        out /= std
        return out
