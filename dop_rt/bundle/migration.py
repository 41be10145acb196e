"""Support for old bundle formats. No other module depends on a manifest's `format`.

Bundles are never rewritten: manifests are migrated in memory, and missing files are built in the cache.
Format 1 differs from format 2 as follows:

- The manifest has no `scale`. Every model had CLIP's logit scale.
- There is no `tokenizer.json`.
- Each ONNX graph has a private copy of its weights, and does not reference the safetensors files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dop_rt.errors import BundleError

CURRENT_FORMAT = 2

_FORMAT_1_LOGIT_SCALE = 100.0


def migrate_manifest(content: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the parsed manifest `content` with every key of the current format.

    The `format` key keeps its stored value, because it still describes the files in `directory`.

    Raises:
        BundleError: The format is newer than `CURRENT_FORMAT`.
    """
    if content["format"] > CURRENT_FORMAT:
        raise BundleError(
            f"the bundle {directory} has format {content['format']}, but this version of dop-rt supports formats up to "
            f"{CURRENT_FORMAT}; upgrade dop-rt, or rebuild the bundle with dop-rt export"
        )
    if content["format"] == 1:
        return content | {"scale": _FORMAT_1_LOGIT_SCALE}
    return content


def write_missing_tokenizer(model_config: Mapping[str, Any], path: Path) -> None:
    """Write the `tokenizer.json` that a format 1 bundle lacks to `path`."""
    from dop_rt.bundle.tokenizer_export import write_tokenizer

    write_tokenizer(model_config["text_cfg"], path)
