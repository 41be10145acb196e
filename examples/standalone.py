"""Input and output for run_onnx.py and run_plan.py. `metadata` is that of the exported classifier."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif")


def list_images(path: Path) -> list[Path]:
    """Return the image files under the directory `path`, or `path` itself if it is not a directory."""
    return sorted(file for file in path.rglob("*") if file.suffix.lower() in EXTENSIONS) if path.is_dir() else [path]


def load_image(path: Path, metadata: dict[str, str]) -> np.ndarray:
    """Return an 8-bit image file as uint8 RGB [size, size, 3]. Transparency becomes white."""
    size = (int(metadata["size"]),) * 2
    resample = Image.Resampling[metadata["interpolation"].upper()]
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    is_elongated = max(image.size) > float(metadata["max_crop_aspect_ratio"]) * min(image.size)
    if metadata["resize_mode"] == "squash" or is_elongated:
        return np.asarray(image.resize(size, resample))
    return np.asarray(ImageOps.fit(image, size, resample))


def print_labels(paths: list[Path], scores: np.ndarray, metadata: dict[str, str]) -> None:
    """Print a JSON line for each image, with the labels that reach their thresholds and their scores."""
    labels, min_scores = json.loads(metadata["labels"]), json.loads(metadata["min_scores"])
    max_count = None if json.loads(metadata["multi_label"]) else 1
    for path, row in zip(paths, scores, strict=True):
        indices = [index for index in np.argsort(-row)[:max_count] if row[index] >= min_scores[labels[index]]]
        print(json.dumps({"path": str(path), "labels": {labels[i]: round(float(row[i]), 4) for i in indices}}))
