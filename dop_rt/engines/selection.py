"""Select an engine and a precision for each encoder. The selection is verified on this machine, and is immutable."""

from dataclasses import dataclass
from typing import NamedTuple

from dop_rt.bundle.artifact_cache import ArtifactCache
from dop_rt.config import RuntimeConfig
from dop_rt.engines.candidates import Candidate, list_candidates, list_merging_candidates
from dop_rt.engines.parity_check import EngineSelector
from dop_rt.errors import EngineError
from dop_rt.models.registry import get_family


@dataclass(frozen=True)
class EngineSelection:
    """The candidates that run the image and text encoders, and the cache keys of their outputs."""

    image: Candidate
    text: Candidate
    image_key: str  # identifies the image embeddings
    text_key: str  # identifies the text embeddings
    result_key: tuple[str, ...]  # equal for selections whose predictions differ only by rounding

    def __str__(self) -> str:
        return str(self.image)


class Approximations(NamedTuple):
    """What an image encoder may trade for speed, on an engine that supports it."""

    allows_int8: bool
    merges_tokens: bool


def select_approximations(artifacts: ArtifactCache, precision: str, exact: bool = False) -> Approximations:
    """Return the approximations that the backbone supports and `precision` allows. `select_engines` describes `exact`.

    Raises:
        EngineError: The backbone does not support the requested int8 or fp8.
    """
    family = get_family(artifacts.config)
    supports_int8 = family.supports_int8(artifacts.config)
    if precision in ("int8", "fp8") and not supports_int8:
        raise EngineError(
            f"--precision {precision} supports plain ViTs only, and {artifacts.bundle.manifest.backbone} is not one; "
            "choose another --precision"
        )
    return Approximations(
        allows_int8=precision == "int8" or (supports_int8 and not exact),
        merges_tokens=not exact and precision in ("auto", "fp8") and family.supports_token_merging(artifacts.config),
    )


def select_engines(selector: EngineSelector, runtime: RuntimeConfig, exact: bool) -> EngineSelection:
    """Select the fastest candidate that passes the parity check, for each encoder.

    Args:
        selector: The bundle's selector, which runs and caches the parity checks.
        runtime: The requested engine, device and precision.
        exact: Whether to exclude token merging, int8 and int8's tolerance, unless `runtime.precision` is "int8".

    Raises:
        EngineError: The backbone does not support the requested int8 or fp8, or no candidate passes.
    """
    approximations = select_approximations(selector.artifacts, runtime.precision, exact)
    image_candidates = list_candidates(runtime, allow_int8=approximations.allows_int8)
    if not approximations.allows_int8 and not exact and runtime.precision == "auto":  # bf16 replaces int8
        image_candidates = [
            candidate._replace(uses_int8_tolerance=candidate.target.precision == "bf16")
            for candidate in image_candidates
        ]
    if approximations.merges_tokens:
        image_candidates = list_merging_candidates(image_candidates) + image_candidates
    image = selector.select_candidate("image", image_candidates)
    text = selector.select_candidate("text", list_candidates(runtime, allow_int8=not exact, for_text=True))
    return EngineSelection(
        image=image,
        text=text,
        image_key=selector.compute_encoder_key("image", image),
        text_key=selector.compute_encoder_key("text", text),
        result_key=(
            selector.artifacts.fingerprint,
            selector.get_numerics_key("image", image),
            selector.get_numerics_key("text", text),
        ),
    )
