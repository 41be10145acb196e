"""Frozen, picklable configuration. Nothing here imports torch."""

from dop_rt.config.classifier_config import ClassifierConfig, ExampleSource, Label
from dop_rt.config.classifier_key import KeyParts
from dop_rt.config.model_spec import BACKBONES, DEFAULT_BACKBONE, ModelSpec
from dop_rt.config.options import (
    MAX_STYLES,
    PRESETS,
    AugmentationConfig,
    ClassifierOptions,
    OptionGroup,
    OutputConfig,
    RuntimeConfig,
    ServerLimits,
    Settings,
    TdlConfig,
)
from dop_rt.config.thresholds import MinScore, Thresholds

__all__ = [
    "BACKBONES",
    "DEFAULT_BACKBONE",
    "MAX_STYLES",
    "PRESETS",
    "AugmentationConfig",
    "ClassifierConfig",
    "ClassifierOptions",
    "ExampleSource",
    "KeyParts",
    "Label",
    "MinScore",
    "ModelSpec",
    "OptionGroup",
    "OutputConfig",
    "RuntimeConfig",
    "ServerLimits",
    "Settings",
    "TdlConfig",
    "Thresholds",
]
