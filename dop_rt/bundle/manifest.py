"""`manifest.json`: a bundle's model configuration, file checksums, tool versions and parity results."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from dop_rt.bundle.migration import CURRENT_FORMAT, migrate_manifest
from dop_rt.models.preprocess import Preprocess
from dop_rt.utils.cache import compute_cache_key, read_cached_check, write_cached_check
from dop_rt.utils.files import StatKey, hash_file

MANIFEST_FILE_NAME = "manifest.json"

_MAX_UNCACHED_BYTES = 2**23  # hashing a file of up to this size is too fast to be worth a cache entry


@dataclass(frozen=True)
class Checksum:
    """A file's size and hexadecimal SHA-256 digest. The field names are stored in the manifest."""

    bytes: int
    sha256: str

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the checksum of `path`. A large file's digest is cached until its `StatKey` changes."""
        stat_key = StatKey.from_stat(path.stat())
        cache_key = stat_key.to_cache_key(str(path.absolute()))
        digest = read_cached_check(cache_key.hex()) if cache_key else None
        if not isinstance(digest, str):
            digest = hash_file(path).hex()
            if cache_key and stat_key.size > _MAX_UNCACHED_BYTES:
                write_cached_check(cache_key.hex(), digest)
        return cls(stat_key.size, digest)

    def find_mismatch(self, path: Path, verify_digest: bool = True) -> str | None:
        """Return how `path` differs from this checksum, as a phrase that follows the file name, or None."""
        if not path.is_file():
            return "is missing"
        if StatKey.from_stat(path.stat()).size != self.bytes:
            return "has the wrong size"
        if verify_digest and Checksum.from_file(path) != self:
            return "has the wrong checksum"
        return None


@dataclass(frozen=True)
class Parity:
    """The result of one parity check on the exporting machine. The field names are stored in the manifest."""

    encoder: str
    engine: str
    version: str  # of the engine
    device: str  # "cpu", or the GPU's name
    precision: str
    cosine: float  # the minimum cosine similarity with open_clip's fp32 embeddings of the probe inputs


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`. The field names are its keys."""

    backbone: str
    config: dict[str, Any]  # open_clip's model configuration
    preprocess: Preprocess
    scale: float  # logit = scale * cosine similarity
    tools: dict[str, str]  # package name -> version at export
    files: dict[str, Checksum]
    parity: list[Parity] = field(default_factory=list)
    format: int = CURRENT_FORMAT

    @property
    def fingerprint(self) -> str:
        """A digest of the architecture, preprocessing and weights, independent of the backbone name and engines."""
        weight_digests = [self.files[f"{encoder_name}.safetensors"].sha256 for encoder_name in ("image", "text")]
        return compute_cache_key(self.config, asdict(self.preprocess), weight_digests)

    def write(self, directory: Path) -> None:
        """Write `manifest.json` to `directory`."""
        content = {"format": self.format, "fingerprint": self.fingerprint, **asdict(self)}
        (directory / MANIFEST_FILE_NAME).write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read and migrate `manifest.json` in `directory`.

        Raises:
            FileNotFoundError: The file is missing.
            BundleError: Its format is newer than this version of dop-rt supports.
            ValueError, KeyError, TypeError, AttributeError: The file is corrupt.
        """
        content = migrate_manifest(json.loads((directory / MANIFEST_FILE_NAME).read_bytes()), directory)
        manifest = cls(
            backbone=content["backbone"],
            config=content["config"],
            preprocess=Preprocess(**content["preprocess"]),
            scale=float(content["scale"]),
            tools=content["tools"],
            files={file_name: Checksum(**checksum) for file_name, checksum in content["files"].items()},
            parity=[Parity(**parity) for parity in content["parity"]],
            format=content["format"],
        )
        if manifest.fingerprint != content["fingerprint"]:
            raise ValueError("the fingerprint does not match")
        return manifest
