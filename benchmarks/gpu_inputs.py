"""The models, images and labels that `benchmarks.gpu` measures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
from PIL import Image

from benchmarks import synthetic_data
from dop_rt.config import ModelSpec
from dop_rt.errors import UsageError
from dop_rt.models.clip import CLIP
from dop_rt.models.registry import get_family
from dop_rt.utils.files import hash_file


class ModelFiles(NamedTuple):
    """One set of weights, for open_clip and for dop-rt."""

    checkpoint: ModelSpec
    bundle: Path
    config_path: Path | None  # must be registered with open_clip before `checkpoint` is loaded


@dataclass(frozen=True)
class BenchmarkModel:
    """A model to measure.

    Attributes:
        name: An open_clip architecture if `has_random_weights`, and otherwise a value of `--backbone`.
    """

    name: str
    has_random_weights: bool

    def get_config(self) -> dict[str, Any]:
        """Return the open_clip config, or raise `UsageError` if the architecture is unknown."""
        architecture = self.name if self.has_random_weights else ModelSpec.parse(self.name).architecture
        if architecture not in open_clip.list_models():
            raise UsageError(f"open_clip has no architecture {architecture!r}; see open_clip.list_models()")
        return open_clip.get_model_config(architecture)

    @property
    def is_clip(self) -> bool:
        return get_family(self.get_config()) is CLIP

    def write_files(self, directory: Path) -> ModelFiles:
        backbone_name = (
            synthetic_data.save_offline_model(directory, self.name) if self.has_random_weights else self.name
        )
        checkpoint = ModelSpec.parse(backbone_name)
        bundle = synthetic_data.write_minimal_bundle(backbone_name, directory / "bundle")
        config_path = directory / f"{checkpoint.architecture}.json" if self.has_random_weights else None
        return ModelFiles(checkpoint, bundle, config_path)


@dataclass(frozen=True)
class BenchmarkInputs:
    """The inputs that all models share.

    Attributes:
        calibrates_exit_margin: Whether to replace the backbone's `exit_margin` with one that makes
            `LOW_MARGIN_FRACTION` of the images low-margin.
        repeat_count: The number of timed calls in a median.
    """

    device: torch.device
    jpeg_paths: list[Path]
    few_labels: list[str]
    many_labels: list[str]
    calibrates_exit_margin: bool
    repeat_count: int

    def decode_images(self, count: int) -> list[Any]:
        """Return `count` uint8 arrays [H, W, 3]. They repeat if there are fewer files."""
        images = [np.asarray(Image.open(path).convert("RGB")) for path in self.jpeg_paths[:count]]
        return [images[index % len(images)] for index in range(count)]


def find_distinct_jpegs(directory: Path, max_count: int) -> list[Path]:
    """Return up to `max_count` JPEG files under `directory`. Duplicates are omitted, since they would be cache hits.

    Raises:
        UsageError: There is no JPEG file.
    """
    paths_by_hash: dict[bytes, Path] = {}
    for path in sorted(directory.absolute().rglob("[!.]*")):
        if len(paths_by_hash) < max_count and path.suffix.lower() in (".jpg", ".jpeg") and path.is_file():
            paths_by_hash.setdefault(hash_file(path), path)
    if not paths_by_hash:
        raise UsageError(f"{directory} contains no .jpg or .jpeg file; choose another --image-directory")
    return list(paths_by_hash.values())
