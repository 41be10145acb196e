"""Parity checks: on every execution path, an encoder must reproduce the fp32 embeddings of the bundle's probes."""

import math
from functools import cache

import torch
from torch import Tensor

from dop_export.parity import MIN_COSINE, compute_min_cosine
from dop_rt.bundle.artifact_cache import ArtifactCache, EncoderArtifacts
from dop_rt.bundle.manifest import Parity
from dop_rt.engines.base import Encoder, get_device_name
from dop_rt.engines.candidates import Candidate, require_available_candidate
from dop_rt.errors import CorruptBundleError, EngineError, ParityError, format_error
from dop_rt.utils.cache import CACHE_VERSION, compute_cache_key, read_cached_check, write_cached_check
from dop_rt.utils.logging import logger

_MAX_SMALL_BATCH_SIZE = 8  # on a GPU, a larger batch uses other kernels and TensorRT's second optimization profile
_LARGE_PROBE_SIZE = 2 * _MAX_SMALL_BATCH_SIZE
_MIN_GRADIENT_COSINE = 0.98  # VDL's update depends on little more than the signs of the gradient


@cache
def _compute_cpu_key() -> str:
    """Return a digest of this CPU's instruction set extensions."""
    return compute_cache_key(sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True))


def _compute_input_gradient(encoder: Encoder, inputs: list[Tensor], grad_output: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output [B, P, D], and the gradient with respect to `inputs[0]`, flattened to [B, L * width]."""
    with torch.enable_grad():
        token_embeddings = inputs[0].detach().requires_grad_()
        output = encoder(token_embeddings, *inputs[1:])
    return output.detach(), torch.autograd.grad(output, token_embeddings, grad_output)[0].flatten(1)


def check_text_tower(
    encoder: Encoder, model: EncoderArtifacts, device: torch.device, precision: str, check_gradient: bool
) -> str | None:
    """Check the parity of the torch text encoder that VDL runs.

    Args:
        encoder: The encoder to check.
        model: The text encoder's artifacts, which supply the probe and the reference tower.
        device: The device that `encoder` runs on.
        precision: The precision of `encoder`, which determines the tolerance.
        check_gradient: Whether to also compare the input gradient with that of the eager fp32 tower.

    Returns:
        A description of the failure, or None if the check passes.
    """
    probe = model.artifacts.load_probe("text").resize_batch(2)
    inputs = [tensor.to(device) for tensor in probe.inputs]
    cosine = compute_min_cosine(encoder(*inputs), probe.features)
    gradient_cosine = 1.0
    if check_gradient:
        grad_output = (probe.features.roll(1, -1) / probe.features.abs().max()).to(device)  # magnitude 1, as in VDL
        output, actual_gradient = _compute_input_gradient(encoder, inputs, grad_output)
        _, expected_gradient = _compute_input_gradient(model.build_tower(device), inputs, grad_output)
        cosine = min(cosine, compute_min_cosine(output, probe.features))
        gradient_cosine = compute_min_cosine(actual_gradient, expected_gradient)
    if cosine < MIN_COSINE[precision]:
        return f"cosine {cosine:.5f}"
    return f"gradient cosine {gradient_cosine:.3f}" if gradient_cosine < _MIN_GRADIENT_COSINE else None


class ParityCheckedEncoder:
    """An encoder that loads lazily, and checks parity before the first call in each range of batch sizes.

    The ranges take different execution paths: one row, several rows, and on a GPU more than `_MAX_SMALL_BATCH_SIZE`.

    Attributes:
        lowest_cosine: The lowest cosine similarity that any check has measured.
    """

    def __init__(self, model: EncoderArtifacts, candidate: Candidate, cache_key: str) -> None:
        self._model = model
        self._candidate = candidate
        self._cache_key = cache_key
        self._encoder: Encoder | None = None
        self._verified_sizes: set[int] = set()
        self.lowest_cosine = math.inf

    def __call__(self, values: Tensor, /, *indices: Tensor) -> Tensor:
        return self.ensure_verified(len(values))(values, *indices)

    def ensure_verified(self, batch_size: int) -> Encoder:
        """Return the underlying encoder, after it has passed the parity check for `batch_size`.

        Raises:
            ParityError: The embeddings differ from the reference by more than the candidate's tolerance.
            EngineError: The engine fails to load or run the encoder.
        """
        encoder_name, candidate, target = self._model.name, self._candidate, self._candidate.target
        is_large_gpu_batch = batch_size > _MAX_SMALL_BATCH_SIZE and target.device.type == "cuda"
        size_class = _LARGE_PROBE_SIZE if is_large_gpu_batch else min(batch_size, 2)
        if self._encoder is not None and size_class in self._verified_sizes:
            return self._encoder
        probe = self._model.artifacts.load_probe(encoder_name)
        if size_class != 2:  # class 2, "several rows", runs the whole probe
            probe = probe.resize_batch(size_class)
        try:
            if self._encoder is None:
                self._encoder = candidate.module.load(self._model, target)
            output = self._encoder(*(tensor.to(target.device) for tensor in probe.inputs))
            cosine = compute_min_cosine(output, probe.features)
        except (CorruptBundleError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the engines' exceptions have no common base class
            raise EngineError(f"the {encoder_name} encoder fails with {candidate}: {format_error(error)}") from error
        self.lowest_cosine = min(self.lowest_cosine, cosine)
        if cosine < candidate.min_cosine:
            write_cached_check(self._cache_key, cosine)
            raise ParityError(
                f"the {encoder_name} encoder is wrong with {candidate}: "
                f"its cosine similarity with fp32 torch is {cosine:.5f}, below the minimum of {candidate.min_cosine}"
            )
        self._verified_sizes.add(size_class)
        return self._encoder


class EngineSelector:
    """Selects and owns the encoders of one bundle.

    Parity results are cached on disk, so a later process can select its engines without loading any encoder.

    Args:
        artifacts: The bundle's artifacts.
        ignore_cache: Whether to measure parity even if a result is cached.

    Attributes:
        parity: The passing results that this instance measured.
    """

    def __init__(self, artifacts: ArtifactCache, ignore_cache: bool = False) -> None:
        self.artifacts = artifacts
        self.parity: list[Parity] = []
        self._ignore_cache = ignore_cache
        self._encoders: dict[tuple[str, Candidate], ParityCheckedEncoder] = {}

    def get_encoder(self, encoder_name: str, candidate: Candidate) -> ParityCheckedEncoder:
        """Return the shared, lazily loaded "image" or "text" encoder for `candidate`."""
        model = EncoderArtifacts(self.artifacts, encoder_name)
        encoder = ParityCheckedEncoder(model, candidate, self.compute_encoder_key(encoder_name, candidate))
        return self._encoders.setdefault((encoder_name, candidate), encoder)

    def get_numerics_key(self, encoder_name: str, candidate: Candidate) -> str:
        """Return a machine-independent key that is equal for encoders whose outputs differ only by rounding.

        Engines agree only in fp32, and every int8 graph and fp8 calibration has its own quantization parameters.
        """
        precision = candidate.target.precision
        if precision == "fp32":
            return precision
        files = self.artifacts.bundle.manifest.files
        int8_checksum = files.get(f"{encoder_name}.int8.onnx.data") if precision == "int8" else None
        variant_id = EncoderArtifacts(self.artifacts, encoder_name).get_variant_id(
            precision, candidate.target.approximate
        )
        return f"{candidate.engine} {variant_id} {int8_checksum.sha256 if int8_checksum else CACHE_VERSION}"

    def compute_encoder_key(self, encoder_name: str, candidate: Candidate) -> str:
        """Return a cache key that is equal for encoders that produce identical embeddings."""
        device_name = get_device_name(candidate.target.device)
        environment = [candidate.engine, candidate.module.VERSION, device_name, _compute_cpu_key()]
        model = EncoderArtifacts(self.artifacts, encoder_name)
        if candidate.engine == "onnxruntime" and model.has_polynomial_gelu(candidate.target.precision):
            environment.append("tanh GELU")  # the engine rewrites this graph
        numerics_key = self.get_numerics_key(encoder_name, candidate)
        return compute_cache_key(CACHE_VERSION, self.artifacts.fingerprint, encoder_name, numerics_key, environment)

    def select_candidate(self, encoder_name: str, candidates: list[Candidate]) -> Candidate:
        """Return the first of `candidates` that is available and passes the parity check.

        Raises:
            EngineError: No candidate is available, or the last available one fails. A parity failure is a
                `ParityError`.
        """
        require_available_candidate(candidates)
        for index, candidate in enumerate(candidates):
            if candidate.unavailable_reason:
                continue
            cached_cosine = None
            if not self._ignore_cache:
                cached_cosine = read_cached_check(self.compute_encoder_key(encoder_name, candidate))
            if isinstance(cached_cosine, float):
                if cached_cosine >= candidate.min_cosine:
                    return candidate
                # The last available candidate is measured again, even if its cached cosine is below `min_cosine`.
                if _find_available(candidates[index + 1 :]):
                    continue
            try:
                self._measure_parity(encoder_name, candidate)
                return candidate
            except EngineError as error:
                fallback = _find_available(candidates[index + 1 :])
                if fallback is None:
                    raise type(error)(f"{error}; choose another --engine or --precision") from error
                logger.warning("%s; trying %s", error, fallback)
        raise AssertionError("unreachable: the last available candidate is returned or raises")

    def _measure_parity(self, encoder_name: str, candidate: Candidate) -> None:
        encoder = self.get_encoder(encoder_name, candidate)
        try:
            encoder.ensure_verified(2)
            encoder.ensure_verified(_LARGE_PROBE_SIZE)
        except EngineError:
            del self._encoders[encoder_name, candidate]
            raise
        write_cached_check(self.compute_encoder_key(encoder_name, candidate), encoder.lowest_cosine)
        result = Parity(
            encoder=encoder_name,
            engine=candidate.engine,
            version=candidate.module.VERSION,
            device=get_device_name(candidate.target.device),
            precision=candidate.variant,
            cosine=encoder.lowest_cosine,
        )
        self.parity.append(result)


def _find_available(candidates: list[Candidate]) -> Candidate | None:
    """Return the first available candidate, without importing the engines of later ones."""
    return next((candidate for candidate in candidates if not candidate.unavailable_reason), None)
