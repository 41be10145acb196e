"""The paper's eight datasets, and the rules that give each compared method its settings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dop_rt.config import Settings

_FIRST_PASS_SETTINGS = ("anchor", "template", "whole", "escalate_margin")
_METHODS_WITH_64_VIEWS = ("paper", "dop-full")


class DatasetPreset(NamedTuple):
    """The paper's hyperparameters for one dataset, and the metadata that its directory names lack.

    Attributes:
        styles: K, the number of style tokens.
        rho: The fraction of the paper's 64 views to keep.
        class_names: The classes of directories that are named 0, 1, 2 and so on.
        imagenet_subset: timm's name for the dataset's list of ImageNet classes.
        split: The split that contains every image, if a domain has splits.
    """

    styles: int = 10
    rho: float = 0.1
    class_names: tuple[str, ...] = ()
    imagenet_subset: str | None = None
    split: str | None = None


DATASETS = {
    "pacs": DatasetPreset(),
    "vlcs": DatasetPreset(styles=2, class_names=("bird", "car", "chair", "dog", "person"), split="full"),
    "office-home": DatasetPreset(styles=50, rho=0.2),
    "domainnet": DatasetPreset(),
    "imagenet-v2": DatasetPreset(imagenet_subset="imagenet"),
    "imagenet-r": DatasetPreset(imagenet_subset="imagenet_r"),
    "imagenet-a": DatasetPreset(imagenet_subset="imagenet_a"),
    "imagenet-sketch": DatasetPreset(imagenet_subset="imagenet"),
}


def select_overrides(
    method: str, preset: DatasetPreset | None, shared_overrides: Mapping[str, Any], is_only_method: bool
) -> dict[str, Any]:
    """Return the fields of `Settings` that an evaluation overrides in one method.

    Args:
        method: The name of the method.
        preset: The dataset's hyperparameters. They apply only to a method with style tokens.
        shared_overrides: The settings given for all methods. One without style tokens takes those of the first pass.
        is_only_method: Whether no other method is evaluated. Otherwise `clip` is the baseline, and takes no override.

    Raises:
        UsageError: `method` is unknown.
    """
    if not Settings.preset(method).styles:
        if method == "clip" and not is_only_method:
            return {}
        return {name: value for name, value in shared_overrides.items() if name in _FIRST_PASS_SETTINGS}
    preset_overrides: dict[str, Any] = {}
    if preset:
        preset_overrides["styles"] = preset.styles
        if method in _METHODS_WITH_64_VIEWS:  # the paper's rho would keep only 1 of the default's 4 views
            preset_overrides["rho"] = preset.rho
    return {**preset_overrides, **shared_overrides}
