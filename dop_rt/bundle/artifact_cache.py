"""Artifacts derived from a bundle's weights: torch towers, the fp8 calibration, ONNX graphs and TensorRT plans.

A file that the bundle does not contain is built once, and then read from the cache.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from dop_rt.bundle import calibration_data
from dop_rt.bundle.bundle import ENCODER_INPUTS, TOKEN_EMBEDDING_KEY, Bundle, Probe, is_link
from dop_rt.bundle.manifest import Checksum
from dop_rt.bundle.migration import write_missing_tokenizer
from dop_rt.errors import BundleError, CorruptBundleError, format_error
from dop_rt.models.fp8 import InputScales, quantize_tower
from dop_rt.models.fp8_calibration import calibrate_fp8
from dop_rt.models.layers import DTYPES, Weights
from dop_rt.models.registry import get_family
from dop_rt.models.text_tower import TextTower
from dop_rt.models.tokenizer import Tokenizer
from dop_rt.utils.cache import CACHE_VERSION, compute_cache_key, get_cache_directory
from dop_rt.utils.files import write_directory_atomically
from dop_rt.utils.locks import lock_path
from dop_rt.utils.logging import logger

_CHECKSUMS_FILE_NAME = "checksums.json"
_FP8_CALIBRATION_FILE_NAME = "image.fp8.json"


def _is_valid_entry(entry_directory: Path) -> bool:
    """Return whether a cache entry lists its artifact, and every listed file matches its checksum.

    An entry with a linked file, as backup and deduplication tools leave, is invalid: the ONNX libraries reject it.
    """
    with suppress(OSError, ValueError, TypeError, AttributeError):
        checksums = json.loads((entry_directory / _CHECKSUMS_FILE_NAME).read_bytes())
        return entry_directory.name in checksums and not any(
            Checksum(*fields).find_mismatch(entry_directory / file_name) or is_link(entry_directory / file_name)
            for file_name, fields in checksums.items()
        )
    return False


def _ensure_entry(entry_directory: Path, write_file: Callable[[Path], None]) -> Path:
    """Build a cache entry unless it is valid, and return the path of its artifact.

    An entry is a directory that contains an artifact of the same name, any external data files, and their checksums.
    """
    file_name = entry_directory.name
    if not _is_valid_entry(entry_directory):
        with lock_path(entry_directory):
            if not _is_valid_entry(entry_directory):  # another process may have built it while this one waited
                logger.info("building %s, once, in %s", file_name, entry_directory.parent)
                with write_directory_atomically(entry_directory) as staging_directory:
                    write_file(staging_directory / file_name)
                    checksums = {path.name: astuple(Checksum.from_file(path)) for path in staging_directory.iterdir()}
                    (staging_directory / _CHECKSUMS_FILE_NAME).write_text(json.dumps(checksums))
    return entry_directory / file_name


def _get_identity(bundle: Bundle) -> tuple[object, ...]:
    """Return a value that is equal for bundles that produce the same embeddings and logits."""
    manifest = bundle.manifest
    int8_checksums = {name: checksum for name, checksum in manifest.files.items() if "int8.onnx." in name}
    return manifest.fingerprint, manifest.scale, int8_checksums


def format_variant(precision: str, approximate: bool) -> str:
    """Return the name of an encoder's arithmetic in file names and parity results, such as "fp16-merged"."""
    return f"{precision}-merged" if approximate else precision


class ArtifactCache:
    """A bundle's files, and the files that are derived from them on demand.

    Args:
        bundle: The source of the weights.
        is_draft: Whether `bundle` is still being exported. If so, new files are written to it instead of to the cache.
    """

    def __init__(self, bundle: Bundle, is_draft: bool = False) -> None:
        self.bundle = bundle
        self.config = bundle.manifest.config
        self.fingerprint = bundle.manifest.fingerprint
        self._is_draft = is_draft
        self._fp8_scales: InputScales | None = None

    def get_file(self, file_name: str, write_file: Callable[[Path], None]) -> Path:
        """Return the path of `file_name` in the bundle or in the cache, and build the file if neither has it.

        If the cache is not writable, the file is built in a temporary directory that lives as long as this object.

        Args:
            file_name: The artifact's name, such as "image.int8.onnx".
            write_file: Writes the artifact to the given path, and any external data files beside it.

        Raises:
            CorruptBundleError: The bundle's copy is corrupt, and `recover_bundle` gives no equivalent bundle.
        """

        def find_in_bundle(bundle: Bundle) -> Path | None:
            return bundle.get_file(file_name) if file_name in bundle.manifest.files else None

        if path := self._read_with_recovery(find_in_bundle):
            return path
        if self._is_draft:
            path = self.bundle.directory / file_name
        else:
            try:
                derived_directory = get_cache_directory() / "derived" / f"{self.fingerprint}-{CACHE_VERSION}"
                return _ensure_entry(derived_directory / file_name, write_file)
            except OSError as error:
                hint = "set DOP_RT_CACHE to a writable directory with free space"
                logger.warning("%s cannot be cached (%s); %s", file_name, format_error(error), hint)
            path = Path(self._fallback_directory.name, file_name)
        if not path.exists():
            write_file(path)
        return path

    @cached_property
    def _fallback_directory(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="dop-rt-")

    def load_weights(self, encoder_name: str) -> Weights:
        """Return the memory-mapped fp32 weights of the "image" or "text" encoder."""
        return self._read_with_recovery(lambda bundle: bundle.load_weights(encoder_name))

    def load_probe(self, encoder_name: str) -> Probe:
        """Return the probe of the "image" or "text" encoder."""
        return self._read_with_recovery(lambda bundle: bundle.load_probe(encoder_name))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        path = self.get_file("tokenizer.json", partial(write_missing_tokenizer, self.config))
        return Tokenizer(path, self.config["text_cfg"])

    def load_fp8_scales(self) -> InputScales:
        """Return the image encoder's fp8 calibration, which all engines share. If it is missing, compute it first."""

        def write_calibration(path: Path) -> None:
            tower = get_family(self.config).build_image_tower(self.config, self.load_weights("image"))
            pixels = calibration_data.make_fp8_calibration_pixels(self.bundle.manifest.preprocess)
            path.write_text(json.dumps(calibrate_fp8(tower, pixels), indent=2) + "\n")

        if self._fp8_scales is None:
            self._fp8_scales = json.loads(self.get_file(_FP8_CALIBRATION_FILE_NAME, write_calibration).read_bytes())
        return self._fp8_scales

    def recover_bundle(self) -> Bundle | None:
        """Return an intact replacement for a corrupt bundle, or None. A subclass that can export overrides this."""
        return None

    def _read_with_recovery[T](self, read_bundle: Callable[[Bundle], T]) -> T:
        """Return `read_bundle(self.bundle)`. If the bundle is corrupt, retry once on an equivalent replacement."""
        try:
            return read_bundle(self.bundle)
        except CorruptBundleError:
            replacement = self.recover_bundle()
            if replacement is None or _get_identity(replacement) != _get_identity(self.bundle):
                raise
        self.bundle = replacement
        return read_bundle(replacement)


@dataclass(frozen=True)
class EncoderArtifacts:
    """One encoder, in the formats that the engines load."""

    artifacts: ArtifactCache
    name: str  # "image" or "text"

    @property
    def embedding_dim(self) -> int:
        return self.artifacts.config["embed_dim"]

    def build_tower(self, device: torch.device, precision: str = "fp32", approximate: bool = False) -> nn.Module:
        """Return the encoder as a new torch module on `device`. Do not cast an fp8 tower afterwards.

        Args:
            device: The device that holds the weights.
            precision: A key of `DTYPES`. Only the image encoder has fp8.
            approximate: Whether to merge tokens, if this encoder supports that.
        """
        config, weights = self.artifacts.config, self.artifacts.load_weights(self.name)
        if self.name == "text":
            return TextTower(config, weights).to(device, DTYPES[precision])
        family = get_family(config)
        tower = family.build_approximate_tower(config, weights, precision) if approximate else None
        if tower is None:
            tower = family.build_image_tower(config, weights)
        if precision != "fp8":
            return tower.to(device, DTYPES[precision])
        quantize_tower(tower.to(DTYPES[precision]), self.artifacts.load_fp8_scales())
        return tower.to(device)

    def has_polynomial_gelu(self, precision: str) -> bool:
        """Return whether the ONNX graph in `precision` is that of the approximate tower with `apply_power_gelu`."""
        config = self.artifacts.config
        return (self.name, precision) == ("image", "int8") and get_family(config).supports_token_merging(config)

    def get_variant_id(self, precision: str, approximate: bool) -> str:
        """Return `format_variant`, followed in fp8 by a digest of the calibration.

        Bundles of one model share their derived files, but may have been calibrated on different machines.
        """
        variant = format_variant(precision, approximate)
        return f"{variant}-{compute_cache_key(self.artifacts.load_fp8_scales())[:8]}" if precision == "fp8" else variant

    def get_onnx_path(self, precision: str = "fp32", approximate: bool = False) -> Path:
        """Return the path of the ONNX graph of `build_tower`, or of the int8 graph. Build the graph if necessary.

        An fp16 or fp8 graph takes fp16 input. All other floating-point inputs and outputs are fp32.

        Raises:
            BundleError: torch cannot export the encoder.
        """

        def write_graph(path: Path) -> None:
            if precision == "int8":
                self._write_int8_onnx(path)
            else:
                self._write_onnx(path, precision, self.build_tower(torch.device("cpu"), precision, approximate))

        return self.artifacts.get_file(f"{self.name}.{self.get_variant_id(precision, approximate)}.onnx", write_graph)

    def _write_onnx(self, path: Path, precision: str, tower: nn.Module) -> None:
        from dop_export.onnx_graph import FP8_OPSET, OPSET, export_onnx

        values, *indices = self.artifacts.load_probe(self.name).inputs
        if indices:  # torch would specialize the `prompts` axis of `ends` to a constant if its size were 1
            indices[-1] = indices[-1].repeat(1, 2)
        example_inputs = [values.to(DTYPES[precision]), *indices]
        weights_path = path.with_name(f"{self.name}.safetensors")
        shared_weights_path = weights_path if precision == "fp32" and weights_path.exists() else None
        opset = FP8_OPSET if precision == "fp8" else OPSET
        try:
            export_onnx(tower, example_inputs, ENCODER_INPUTS[self.name], path, shared_weights_path, opset)
        except torch.onnx.OnnxExporterError as error:
            cause = format_error(error.__cause__ or error)
            raise BundleError(f"torch cannot export the {self.name} encoder ({cause}); choose another model") from error

    def _write_int8_onnx(self, path: Path) -> None:
        """Quantize the family's approximate image tower if it has one, and otherwise the fp32 graph."""
        from dop_export.int8_graph import quantize_onnx

        config = self.artifacts.config
        calibration_inputs = [tensor.numpy() for tensor in self._make_calibration_inputs()]
        approximate_tower = None
        if self.name == "image":
            weights = self.artifacts.load_weights("image")
            approximate_tower = get_family(config).build_approximate_tower(config, weights, "int8")
        intermediate_path = path.with_name("quick.onnx")
        if approximate_tower is None:
            quantize_onnx(self.get_onnx_path(), path, calibration_inputs)
        else:
            self._write_onnx(intermediate_path, "fp32", approximate_tower)
            quantize_onnx(intermediate_path, path, calibration_inputs)
        for intermediate_file in path.parent.glob(f"{intermediate_path.name}*"):
            intermediate_file.unlink()

    def _make_calibration_inputs(self) -> list[Tensor]:
        if self.name == "image":
            return calibration_data.make_calibration_pixels(self.artifacts.bundle.manifest.preprocess)
        token_embeddings = self.artifacts.load_weights("text")[TOKEN_EMBEDDING_KEY]
        prompts = calibration_data.CALIBRATION_PROMPTS
        return calibration_data.make_text_inputs(prompts, self.artifacts.tokenizer, token_embeddings)
