"""Read-only access to a bundle on disk. A file's checksum is verified before its path is returned."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from safetensors.torch import load_file
from torch import Tensor

from dop_rt.bundle.manifest import MANIFEST_FILE_NAME, Manifest
from dop_rt.errors import BundleError, CorruptBundleError, format_error
from dop_rt.utils.cache import compute_cache_key, get_cache_directory
from dop_rt.utils.files import write_atomically
from dop_rt.utils.locks import lock_path
from dop_rt.utils.logging import logger

TOKEN_EMBEDDING_KEY = "token_embedding.weight"

ENCODER_INPUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "image": {"pixels": ("batch",)},
    "text": {
        "embeddings": ("batch", "slots"),
        "positions": ("batch", "slots"),
        "reach": ("batch", "slots"),
        "ends": ("batch", "prompts"),
    },
}
"""Encoder name -> input name, in call order -> dynamic axes. These names are stored in the ONNX graphs and probes."""


class Probe(NamedTuple):
    """Test inputs for one encoder and open_clip's fp32 embeddings of them, for parity checks on any machine."""

    inputs: list[Tensor]
    features: Tensor

    def resize_batch(self, row_count: int) -> "Probe":
        """Return this probe truncated or cyclically repeated to `row_count` rows."""
        indices = [index % len(self.features) for index in range(row_count)]
        return Probe([tensor[indices] for tensor in self.inputs], self.features[indices])


def _make_corruption_error(directory: Path, cause: str, backbone: str = "BACKBONE") -> CorruptBundleError:
    command = shlex.join(["dop-rt", "export", "--backbone", backbone, "--out", str(directory)])
    return CorruptBundleError(f"the bundle {directory} is corrupt ({cause}); rebuild it with: {command}")


def is_link(path: Path) -> bool:
    return path.is_symlink() or path.stat().st_nlink > 1


@dataclass(frozen=True)
class Bundle:
    """A bundle's directory and its manifest."""

    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path, verify_digests: bool = False) -> Self:
        """Read the manifest, and check that every file in it exists and has the recorded size.

        Args:
            directory: The bundle's directory.
            verify_digests: Also verify every file's digest now, instead of at the file's first use.

        Raises:
            BundleError: `directory` does not exist, or the bundle's format is too new.
            CorruptBundleError: The manifest is missing or invalid, or a file does not match it.
        """
        if not directory.is_dir():
            raise BundleError(f"there is no bundle at {directory}; create one with: dop-rt export --out {directory}")
        try:
            manifest = Manifest.read(directory)
        except FileNotFoundError:
            raise _make_corruption_error(directory, f"{MANIFEST_FILE_NAME} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{MANIFEST_FILE_NAME} is not valid: {format_error(error)}"
            raise _make_corruption_error(directory, cause) from error
        bundle = cls(directory.absolute(), manifest)
        for file_name in manifest.files:
            bundle._verify_file(file_name, verify_digest=verify_digests)
        return bundle

    def get_file(self, file_name: str) -> Path:
        """Return the path of `file_name`, after verifying it and the external data files that it references.

        OpenVINO, ONNX Runtime and `onnx` reject external data behind a link, which is how the hub's cache and DVC store
        files. The path of such a graph is that of a copy in the cache.

        Raises:
            CorruptBundleError: One of these files does not match the manifest.
        """
        self._verify_file(file_name)
        data_files = self._list_external_data_files(file_name)
        for data_file in data_files:
            self._verify_file(data_file)
        if any(is_link(self.directory / data_file) for data_file in data_files):
            try:
                return self._copy_to_cache([file_name, *data_files]) / file_name
            except OSError as error:
                hint = "set DOP_RT_CACHE to a writable directory with free space"
                logger.warning(
                    "the linked weights of %s cannot be copied (%s); %s", file_name, format_error(error), hint
                )
        return self.directory / file_name

    def load_weights(self, stem: str) -> dict[str, Tensor]:
        """Memory-map `<stem>.safetensors`, so that only the tensors that are accessed use memory."""
        return load_file(self.get_file(f"{stem}.safetensors"))

    def load_probe(self, encoder_name: str) -> Probe:
        """Return the probe of the "image" or "text" encoder."""
        tensors = self.load_weights("probes")
        inputs = [tensors[f"{encoder_name}.{input_name}"] for input_name in ENCODER_INPUTS[encoder_name]]
        return Probe(inputs, tensors[f"{encoder_name}.features"])

    def _list_external_data_files(self, file_name: str) -> list[str]:
        """Return the files that `file_name` references, if it is an ONNX graph, which stores their names verbatim."""
        if not file_name.endswith(".onnx"):
            return []
        graph = (self.directory / file_name).read_bytes()
        candidates = (f"{file_name}.data", f"{file_name.partition('.')[0]}.safetensors")
        return [name for name in candidates if name in self.manifest.files and name.encode() in graph]

    def _copy_to_cache(self, file_names: list[str]) -> Path:
        """Return a directory in the cache with an intact copy of each of `file_names`."""
        checksums = self.manifest.files
        key = compute_cache_key({name: checksum.sha256 for name, checksum in checksums.items()})
        directory = get_cache_directory() / "derived" / f"copy-{key}"

        def needs_copy(name: str) -> bool:
            return bool(checksums[name].find_mismatch(directory / name)) or is_link(directory / name)

        for name in file_names:
            if needs_copy(name):
                with lock_path(directory):
                    if needs_copy(name):  # another process may have copied it
                        with write_atomically(directory / name, f".{name}.partial") as temporary_path:
                            shutil.copyfile(self.directory / name, temporary_path)
        return directory

    def _verify_file(self, file_name: str, verify_digest: bool = True) -> None:
        if mismatch := self.manifest.files[file_name].find_mismatch(self.directory / file_name, verify_digest):
            raise _make_corruption_error(self.directory, f"{file_name} {mismatch}", self.manifest.backbone)
