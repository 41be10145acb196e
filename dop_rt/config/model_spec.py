"""Names a model: an open_clip checkpoint or an exported bundle."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dop_rt.errors import UsageError
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.files import write_atomically

BACKBONES = {
    "siglip2_b16": "ViT-B-16-SigLIP2:webli",
    "vit_b16": "ViT-B-16-quickgelu:openai",
    "rn50": "RN50-quickgelu:openai",
    "vit_l14": "ViT-L-14-quickgelu:openai",
}
HUB_REVISIONS = {
    "timm/ViT-B-16-SigLIP2": "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
    "timm/vit_base_patch16_clip_224.openai": "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    "timm/resnet50_clip.openai": "ec3d92cf63a5f9d591f0d611b736895966c73076",
    "timm/vit_large_patch14_clip_224.openai": "18d0535469bb561bf468d76c1d73aa35156c922b",
}
"""Hub repository of a named backbone -> the commit whose weights and tokenizer match the packaged priors."""

DEFAULT_BACKBONE = "siglip2_b16"
_DEFAULT_BACKBONE_FILE = "default-backbone"


def _read_default_backbone() -> str:
    try:
        return os.fsdecode((get_cache_directory() / _DEFAULT_BACKBONE_FILE).read_bytes()).strip() or DEFAULT_BACKBONE
    except OSError:
        return DEFAULT_BACKBONE


def _resolve_weights_file(path: Path) -> Path:
    """Return `path` with its links resolved, unless that changes the suffix, which selects the file format.

    The hub's cache and DVC link each file to a blob that has no suffix.
    """
    target = path.resolve()
    return target if target.suffix == path.suffix else path.parent.resolve() / path.name


@dataclass(frozen=True)
class ModelSpec:
    """A model, with defaults and relative paths resolved so that another process finds the same weights.

    Attributes:
        architecture: The open_clip architecture. Empty if only `bundle` was given.
        weights: An open_clip pretrained tag, or the absolute path of a weights file.
        bundle: The absolute path of an exported bundle. None selects the cached export of the checkpoint.
    """

    architecture: str = ""
    weights: str = ""
    bundle: Path | None = None

    @classmethod
    def parse(cls, backbone: str | None = None, bundle: str | os.PathLike[str] | None = None) -> Self:
        """Resolve the `backbone` and `bundle` options. With neither, return the user's default backbone.

        Raises:
            UsageError: `backbone` is neither a known name nor an `architecture:weights` pair.
        """
        bundle_directory = Path(bundle).absolute() if bundle else None
        if bundle_directory and not backbone:
            return cls(bundle=bundle_directory)
        backbone = backbone or _read_default_backbone()
        pair = BACKBONES.get(backbone, backbone)
        architecture, _, weights = pair.partition(":")
        if not architecture or not weights:
            raise UsageError(
                f"unknown backbone {backbone!r}; use {', '.join(BACKBONES)} or an open_clip architecture:weights pair"
            )
        weights_file = Path(weights).expanduser()
        if pair not in BACKBONES.values() and weights_file.is_file():
            weights = str(_resolve_weights_file(weights_file))
        return cls(architecture, weights, bundle_directory)

    @classmethod
    def parse_name_or_bundle(cls, value: str | os.PathLike[str]) -> Self:
        """Resolve the `escalate` option, which is a backbone or a bundle directory."""
        if not isinstance(value, str):
            return cls.parse(bundle=value)
        # On a Ray driver, the directory may exist only on the workers.
        is_path = os.path.isdir(value) or (os.sep in value and ":" not in value)
        return cls.parse(bundle=value) if is_path and value not in BACKBONES else cls.parse(value)

    @property
    def name(self) -> str:
        """The checkpoint's name in manifests and messages. It omits the directory of a weights file."""
        names = (name for name, pair in BACKBONES.items() if pair == f"{self.architecture}:{self.weights}")
        return next(names, f"{self.architecture}:{Path(self.weights).name}")

    def save_as_default(self) -> None:
        """Make this checkpoint the one that `parse()` returns when no backbone is named."""
        with write_atomically(get_cache_directory() / _DEFAULT_BACKBONE_FILE) as temporary_path:
            temporary_path.write_bytes(os.fsencode(f"{self.architecture}:{self.weights}\n"))
