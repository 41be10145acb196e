"""State that the scenarios share: datasets, workload sizes, temporary caches and lazily loaded models."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.reference_clip import ReferenceClip, select_fastest_dtype
from benchmarks.suite import BenchmarkDataset
from dop_rt import Classifier
from dop_rt.config import ModelSpec, RuntimeConfig
from dop_rt.engines.candidates import resolve_device
from dop_rt.runtime.backbone import Backbone
from dop_rt.utils.cache import get_cache_directory

_MODEL_CACHE_SUBDIRECTORIES = ("bundles", "derived", "checks", "locks")


@contextmanager
def use_cache_directory(directory: Path) -> Iterator[None]:
    """Set DOP_RT_CACHE to `directory` inside the `with` block."""
    previous_directory = get_cache_directory()
    os.environ["DOP_RT_CACHE"] = str(directory)
    try:
        yield
    finally:
        os.environ["DOP_RT_CACHE"] = str(previous_directory)


@dataclass(frozen=True)
class BenchmarkContext:
    """The configuration of one benchmark run. `python -m benchmarks --help` describes the options named below."""

    backbone_name: str
    runtime_options: dict[str, Any]  # keywords of RuntimeConfig
    datasets: list[BenchmarkDataset]
    temp_directory: Path
    artifact_directory: Path  # --keep
    image_count: int  # --images
    baseline_image_count: int  # --peer-images
    round_count: int  # --rounds
    photo_count: int  # --photos
    large_label_count: int  # --many
    feature_image_count: int  # --usual
    file_count: int  # --files
    other_backbones: tuple[str, ...]  # --other
    paper_backbone: str

    @property
    def dataset(self) -> BenchmarkDataset:
        """The dataset for scenarios that use only one."""
        return self.datasets[0]

    @cached_property
    def device(self) -> torch.device:
        return resolve_device(RuntimeConfig(**self.runtime_options).device)

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone.load(self.backbone_name, None, RuntimeConfig(**self.runtime_options))

    def load_reference_clip(self, device: torch.device | None = None) -> ReferenceClip:
        """Load a new open_clip copy of the backbone with fp32 weights, on `device` or else `self.device`."""
        checkpoint = ModelSpec.parse(self.backbone_name)
        device = device or self.device
        return ReferenceClip.load(checkpoint.architecture, checkpoint.weights, device, select_fastest_dtype(device))

    def replace_backbone(self, backbone_name: str, **runtime_options: Any) -> "BenchmarkContext":
        """Return a copy that uses `backbone_name`, with `runtime_options` overriding the current ones."""
        return replace(self, backbone_name=backbone_name, runtime_options=self.runtime_options | runtime_options)

    def make_temp_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temp_directory))

    def make_cache_directory(self, share_prompts: bool = True) -> Path:
        """Create a cache directory with an empty feature store and symlinks to the user's cached models.

        With `share_prompts`, it also links to the label embeddings that this benchmark run has cached.
        """
        directory = self.make_temp_directory()
        link_targets = [get_cache_directory().absolute() / name for name in _MODEL_CACHE_SUBDIRECTORIES]
        if share_prompts:
            link_targets.append(self.temp_directory / "prompts")
        for target in link_targets:
            target.mkdir(parents=True, exist_ok=True)
            (directory / target.name).symlink_to(target)
        return directory

    def make_classifier(
        self, dataset: BenchmarkDataset, cache_directory: Path | None = None, **options: Any
    ) -> Classifier:
        """Return a warmed-up classifier for `dataset`. Its feature store is empty unless `cache_directory` is given."""
        backbone = self.backbone  # loaded from the user's cache, before DOP_RT_CACHE changes
        with use_cache_directory(cache_directory or self.make_cache_directory()):
            classifier = Classifier(dataset.labels, backbone, **options)
        classifier.warm_up()
        return classifier

    def make_cli_options(self, dataset: BenchmarkDataset) -> list[str]:
        """Return the dop-rt command-line options that are equivalent to `make_classifier(dataset)`."""
        return [
            f"--backbone={self.backbone_name}",
            *(f"--{name}={value}" for name, value in self.runtime_options.items()),
            *(f"--label={label.name} = {' | '.join(label.synonyms)}" for label in dataset.labels),
        ]
