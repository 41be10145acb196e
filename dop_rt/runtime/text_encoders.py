"""The text encoders of one engine selection. Each is loaded on first use, which for cached labels may be never."""

from functools import cached_property

import torch
from torch import Tensor

from dop_rt.bundle.artifact_cache import EncoderArtifacts
from dop_rt.bundle.bundle import TOKEN_EMBEDDING_KEY
from dop_rt.config import RuntimeConfig
from dop_rt.engines.base import Encoder
from dop_rt.engines.candidates import list_candidates
from dop_rt.engines.device import get_free_memory
from dop_rt.engines.parity_check import EngineSelector, check_text_tower
from dop_rt.engines.selection import EngineSelection
from dop_rt.engines.torch_engine import make_encoder, uses_torch_compile
from dop_rt.errors import format_error
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.models.layers import DTYPES
from dop_rt.models.packing import pack_prompts
from dop_rt.models.tokenizer import Tokenizer
from dop_rt.utils.logging import logger

_MAX_CPU_TOKENS, _MAX_GPU_TOKENS = 4096, 16384
_MAX_CPU_ACTIVATION_BYTES, _MAX_GPU_ACTIVATION_BYTES = 2**30, 2**32
_ACTIVATIONS_PER_LAYER = 16  # values that the backward pass keeps for each token, in multiples of the width


class TextEncoders:
    """One encoder on the selected engine for inference, and torch towers for the gradients of TDL and VDL."""

    def __init__(self, selector: EngineSelector, selection: EngineSelection) -> None:
        self._selector = selector
        self._text_artifacts = EncoderArtifacts(selector.artifacts, "text")
        self.selection = selection
        self.target = selection.text.target

    @property
    def tokenizer(self) -> Tokenizer:
        return self._selector.artifacts.tokenizer

    def warm_up(self) -> None:
        """Load the inference encoder, and run its parity check for each batch size class."""
        for row_count in (1, 2, 16) if self.target.device.type == "cuda" else (1, 2):
            self.inference(pack_prompts([[[self.tokenizer("a")]]] * row_count, self.tokenizer.padding))

    @cached_property
    def inference(self) -> TextEncoder:
        """For passes that need no gradient."""
        tower = self._selector.get_encoder("text", self.selection.text)
        max_tokens = _MAX_GPU_TOKENS if self.target.device.type == "cuda" else _MAX_CPU_TOKENS
        return TextEncoder(self._token_embeddings, tower, max_tokens)

    @cached_property
    def tdl(self) -> TextEncoder:
        """For TDL's gradients, which are not rescaled and so need a wider range than fp16 has."""
        if self.target.device.type == "cpu" and self._gradient_precision != "fp16":
            return self.vdl
        return self._make_differentiable_encoder(self._build_tower("fp32"), "fp32")

    @cached_property
    def vdl(self) -> TextEncoder:
        """For VDL's gradients: in half precision, if that passes the parity check."""
        precision = self._gradient_precision
        tower = self._build_tower(precision)
        if failure := self._check_tower(tower):
            logger.warning("the text tower fails its parity check in %s (%s); running VDL in fp32", precision, failure)
            return self._make_differentiable_encoder(self._build_tower("fp32"), "fp32")
        return self._make_differentiable_encoder(tower, precision)

    @cached_property
    def compiled_vdl(self) -> TextEncoder:
        """A compiled `vdl`, or `vdl` itself if the compiler is unavailable or fails the parity check."""
        if not uses_torch_compile(self.target._replace(eager=False)):
            return self.vdl
        tower = self._build_tower(self._gradient_precision, is_compiled=True)
        try:
            failure = self._check_tower(tower)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the base class of the compiler's errors
            failure = format_error(error)
        if failure:
            logger.warning("the text tower fails its parity check when compiled (%s); running VDL eagerly", failure)
            return self.vdl
        return self._make_differentiable_encoder(tower, self._gradient_precision)

    def _check_tower(self, tower: Encoder) -> str | None:
        device = self.target.device
        return check_text_tower(tower, self._text_artifacts, device, self._gradient_precision, device.type == "cuda")

    @property
    def _gradient_precision(self) -> str:
        """torch's fastest precision on the device, unless the selected text engine runs in fp32."""
        fastest = list_candidates(RuntimeConfig("torch", str(self.target.device)))[0].target.precision
        return "fp32" if self.target.precision == "fp32" else fastest

    @cached_property
    def _token_embeddings(self) -> Tensor:
        return self._selector.artifacts.load_weights("text")[TOKEN_EMBEDDING_KEY].to(self.target.device)

    def _build_tower(self, precision: str, is_compiled: bool = False) -> Encoder:
        device = self.target.device
        return make_encoder(self._text_artifacts.build_tower(device, precision), device, is_compiled)

    def _make_differentiable_encoder(self, tower: Encoder, precision: str) -> TextEncoder:
        layer_count = self._selector.artifacts.config["text_cfg"].get("layers", 12)
        width = self._token_embeddings.shape[1]
        bytes_per_token = _ACTIVATIONS_PER_LAYER * width * layer_count * DTYPES[precision].itemsize
        max_bytes = _MAX_CPU_ACTIVATION_BYTES
        if self.target.device.type == "cuda":
            max_bytes = min(_MAX_GPU_ACTIVATION_BYTES, get_free_memory(self.target.device) // 4)
        return TextEncoder(self._token_embeddings, tower, max_bytes // bytes_per_token)
