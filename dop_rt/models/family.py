"""The interface that each model family implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from dop_rt.models.layers import Weights

ModelConfig = Mapping[str, Any]
"""open_clip's model configuration, plus the entries that `ModelFamily.extract_config` returns."""

Templates = tuple[tuple[str, ...], ...]
"""Groups of prompt templates, with {} for the label. All groups have equal weight, regardless of their size."""


@dataclass(frozen=True)
class ModelFamily:
    """The tower constructors and default hyperparameters of a group of related architectures.

    Attributes:
        matches: Return whether a model belongs to this family.
        build_image_tower: Build the image tower from the configuration and the image weights.
        supports_int8: Return whether the model's image tower supports int8, and therefore fp8.
        templates: The templates of the default prompt ensemble.
        exit_margin: The default top-2 logit margin below which an image is refined.
        multi_label_threshold: The standardized score at which a label's multi-label score is 0.5.
        extract_config: Return the configuration entries that only the instantiated open_clip model has.
        supports_token_merging: Return whether the model has an approximate image tower.
        build_approximate_tower: Build the fp32 image tower with token merging and any other approximation that suits
            the given precision, or return None if there is none. If it exists, the int8 graph is exported from it.
    """

    matches: Callable[[ModelConfig], bool]
    build_image_tower: Callable[[ModelConfig, Weights], nn.Module]
    supports_int8: Callable[[ModelConfig], bool]
    templates: Templates
    exit_margin: float
    multi_label_threshold: float
    extract_config: Callable[[Any], ModelConfig] = lambda model: {}
    supports_token_merging: Callable[[ModelConfig], bool] = lambda config: False
    build_approximate_tower: Callable[[ModelConfig, Weights, str], nn.Module | None] = lambda *_: None
