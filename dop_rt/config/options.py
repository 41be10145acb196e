"""The options of the method, the output, the runtime and the server.

The field names of `Settings` and `OutputConfig` are hashed into each row's `run` id, so they cannot be renamed.
"""

import math
import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, TypedDict

from dop_rt.config.thresholds import MinScore, Thresholds, get_default_min_score, parse_min_score
from dop_rt.errors import UsageError
from dop_rt.utils.option_fields import define_option, validate_fields

MAX_STYLES = 64


@dataclass(frozen=True, kw_only=True)
class _SeedConfig:
    seed: int = define_option(0, "Seed of the style words, TDL's samples, the views and --adapt's sample.", min=0)


@dataclass(frozen=True, kw_only=True)
class TdlConfig(_SeedConfig):
    """The settings that the style tokens depend on. TDL is text domain learning."""

    styles: int = define_option(10, "K, the number of style tokens; 0 runs the first pass only.", min=0, max=MAX_STYLES)
    learning_rate: float = define_option(5e-3, "AdamW's learning rate, in TDL and VDL.", min=0, max=1)
    tdl: bool = define_option(True, "Learn the style tokens from text; otherwise they keep their initial values.")
    tdl_on: str = define_option("nouns", "Learn on common nouns, or on each label set.", choices=("nouns", "labels"))
    tdl_epochs: int = define_option(10, "Number of TDL steps.", min=1)
    tdl_labels: int = define_option(16, "Number of labels sampled for each TDL step.", min=2)
    consistency_scale: float = define_option(100.0, "Scale of the cosines in TDL's consistency loss.", min=0)
    centre_styles: bool = define_option(True, "Subtract the mean style embedding in TDL's diversity loss.")
    geometry_weight: float = define_option(1.0, "Weight of TDL's geometry loss, which keeps labels apart.", min=0)


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(_SeedConfig):
    """The settings that an image's views depend on."""

    whole: bool = define_option(True, "Encode all of a wide or tall image; otherwise use the model's own resize.")
    crop_area: float = define_option(0.5, "Minimum fraction of the image's area in a random view.", min=0.01, max=1)


@dataclass(frozen=True, kw_only=True)
class Settings(AugmentationConfig, TdlConfig):
    """Every setting of the method. The defaults are those of `dop`; `dop-rt classify --help` describes each field.

    Raises:
        UsageError: A value is out of range, or two values conflict.
    """

    anchor: str = define_option("ensemble", "The fixed prompts of each label.", choices=("ensemble", "photo", "none"))
    template: str = define_option(
        "", "A prompt to use as the anchor, with {} for the label: 'a satellite photo of {}.'"
    )

    early_exit: bool = define_option(True, "Skip the remaining stages once the top-2 logit margin is large enough.")
    exit_margin: float | None = define_option(None, "Top-2 logit margin at which an image exits early.", min=0)
    escalate_margin: float = define_option(2.0, "With --escalate, escalate below this top-2 logit margin.", min=0)
    views: int = define_option(4, "N, the maximum number of views of an image, the first included.", min=1, max=1024)
    rho: float = define_option(1.0, "Fraction of the views to keep, lowest entropy first.", min=0, max=1)

    selection: bool = define_option(True, "Select the style nearest to the image; otherwise a seeded random one.")
    vdl: bool = define_option(True, "Refine the style token on the image (visual domain learning).")
    vdl_steps: int = define_option(1, "Number of VDL steps.", min=0)
    shortlist: int = define_option(2, "Number of top labels that VDL differentiates; 0 for all.", min=0)
    blend: bool = define_option(True, "Average the refined prediction with the kept views' prediction.")

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.template and "{}" not in self.template:
            raise UsageError(f"template={self.template!r} needs {{}} where the label goes")
        if not self.styles and not self.has_anchor:
            raise UsageError("styles=0 with anchor='none' leaves no prompt; change one of them")
        if self.shortlist == 1:
            raise UsageError("shortlist=1 has no entropy to minimize; use 2 or more, or 0 for all labels")

    @classmethod
    def preset(cls, method: "str | Settings" = "dop", **overrides: Any) -> "Settings":
        """Return a method's settings with some fields overridden.

        Args:
            method: The name of a method, or the settings to start from.
            **overrides: Fields of `Settings`.

        Raises:
            UsageError: The method or a field is unknown, or a value is invalid.
        """
        if isinstance(method, str) and method not in PRESETS:
            raise UsageError(f"unknown method {method!r}; use one of {', '.join(PRESETS)}")
        field_names = [spec.name for spec in fields(cls)]
        if unknown_names := sorted(overrides.keys() - set(field_names)):
            raise UsageError(f"unknown setting {unknown_names[0]!r}; the settings are {', '.join(field_names)}")
        return replace(PRESETS[method] if isinstance(method, str) else method, **overrides)

    def extract[Subset: (TdlConfig, AugmentationConfig)](self, subset: type[Subset]) -> Subset:
        """Return only the fields of the base class `subset`, for use in a cache key."""
        return subset(**{spec.name: getattr(self, spec.name) for spec in fields(subset)})

    def count_kept_views(self, view_count: int) -> int:
        """Return how many of `view_count` views pass the confidence filter."""
        return max(1, math.floor(self.rho * view_count + 1e-9))  # 0.29 * 100 is slightly below 29

    @property
    def has_anchor(self) -> bool:
        return bool(self.template) or self.anchor != "none"

    @property
    def is_baseline(self) -> bool:
        """Whether this is plain zero-shot classification, which is approximated only as `precision` names."""
        return not self.styles and self.anchor == "photo"

    @property
    def uses_vdl(self) -> bool:
        return self.vdl and self.styles > 0


_FULL = Settings(views=64, crop_area=0.08, rho=0.1, early_exit=False, vdl_steps=2, shortlist=8)
_AS_PUBLISHED: dict[str, Any] = {"tdl_on": "labels", "centre_styles": False, "geometry_weight": 0.0, "whole": False}
PRESETS = {
    "dop": Settings(),
    "dop-full": _FULL,
    "paper": replace(_FULL, anchor="none", shortlist=0, blend=False, **_AS_PUBLISHED),
    "ensemble": Settings(styles=0),
    "clip": Settings(styles=0, anchor="photo", whole=False),
}


@dataclass(frozen=True)
class OutputConfig:
    """What a prediction reports."""

    top_k: int = define_option(5, "Number of labels listed for each image, best first.", min=1)
    multi_label: bool = define_option(False, "Score each label independently: an image gets none, one or several.")
    min_score: MinScore = define_option(  # noqa: RUF009
        None,
        "Score threshold of one label, or without LABEL= of all other labels. May be repeated.",
        shown_default="0, or 0.5 with --multi-label",
    )
    min_cosine: float = define_option(-1.0, "Cosine threshold for a label.", min=-1, max=1)

    def __post_init__(self) -> None:
        validate_fields(self, skipped_names=("min_score",))
        object.__setattr__(self, "min_score", parse_min_score(self.min_score, get_default_min_score(self.multi_label)))

    @cached_property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.min_score, self.min_cosine)


@dataclass(frozen=True)
class RuntimeConfig:
    """Where and how the encoders run."""

    engine: str = define_option(
        "auto", "The inference engine.", choices=("auto", "tensorrt", "onnxruntime", "openvino", "torch")
    )
    device: str = define_option("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = define_option(
        "auto", "The encoders' precision.", choices=("auto", "fp32", "fp16", "bf16", "int8", "fp8")
    )
    batch_size: int = define_option(0, "Number of images in a batch; 0 is 32, or up to 256 on a GPU.", min=0)
    threads: int = define_option(0, "Number of CPU threads; 0 is every core that the process may use.", min=0, max=4096)
    eager: bool = define_option(False, "On a GPU, use neither torch.compile nor CUDA graphs.")

    def __post_init__(self) -> None:
        validate_fields(self)
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise UsageError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")

    @property
    def needs_cpu(self) -> bool:
        return self.engine == "openvino" or self.precision == "int8"


@dataclass(frozen=True)
class ServerLimits:
    """What the server accepts."""

    max_body_mb: float = define_option(32.0, "Maximum request size, in megabytes.", min=0.001)
    max_megapixels: float = define_option(64.0, "Maximum decoded size; a large JPEG is downscaled first.", min=0.001)
    max_labels: int = define_option(1000, "Maximum number of candidate labels in a request.", min=2)
    max_inputs: int = define_option(256, "Maximum number of images or texts in a request.", min=1)
    max_queue: int = define_option(64, "Maximum number of requests in progress.", min=1)
    label_sets: int = define_option(32, "Number of prepared label sets cached in memory.", min=1)
    timeout: float = define_option(
        120.0, "Seconds allowed for an upload, and for a batch before /health fails.", min=0.01
    )

    def __post_init__(self) -> None:
        validate_fields(self)


OptionGroup = Settings | OutputConfig | RuntimeConfig | ServerLimits


class ClassifierOptions(TypedDict, total=False):
    """The fields of `OutputConfig`, `RuntimeConfig` and `Settings`, so that editors list `Classifier`'s keywords."""

    top_k: int
    multi_label: bool
    min_score: MinScore
    min_cosine: float

    engine: Literal["auto", "tensorrt", "onnxruntime", "openvino", "torch"]
    device: str
    precision: Literal["auto", "fp32", "fp16", "bf16", "int8", "fp8"]
    batch_size: int
    threads: int
    eager: bool

    seed: int
    styles: int
    learning_rate: float
    tdl: bool
    tdl_on: Literal["nouns", "labels"]
    tdl_epochs: int
    tdl_labels: int
    consistency_scale: float
    centre_styles: bool
    geometry_weight: float
    whole: bool
    crop_area: float
    anchor: Literal["ensemble", "photo", "none"]
    template: str
    early_exit: bool
    exit_margin: float | None
    escalate_margin: float
    views: int
    rho: float
    selection: bool
    vdl: bool
    vdl_steps: int
    shortlist: int
    blend: bool
