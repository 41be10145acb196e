"""The engine interface. An engine is a module that implements `Engine`; `dop_rt.engines.selection` selects one."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dop_rt.bundle.artifact_cache import EncoderArtifacts

_MAX_TOKENS_PER_REQUEST = 512


class Encoder(Protocol):
    """A loaded image or text encoder."""

    def __call__(self, values: Tensor, /, *indices: Tensor) -> Tensor:
        """Encode one batch of the inputs that `dop_rt.bundle.bundle.ENCODER_INPUTS` lists.

        Args:
            values: Pixels [B, 3, size, size], or token embeddings [B, L, width].
            indices: For text only: `positions` [B, L], `reach` [B, L] and `ends` [B, P].

        Returns:
            L2-normalized fp32 embeddings, [B, D] for images or [B, P, D] for text. Later calls do not overwrite them.
        """


class ExecutionTarget(NamedTuple):
    """The device and settings with which an engine runs an encoder."""

    device: torch.device
    precision: str
    eager: bool = False  # disables torch.compile and CUDA graphs
    threads: int = 0
    approximate: bool = False  # selects the image tower with token merging; an int8 graph has it regardless


class Engine(Protocol):
    """The attributes of a `dop_rt.engines.<name>_engine` module."""

    VERSION: str

    def get_unavailable_reason(self, target: ExecutionTarget) -> str | None:
        """Return why the engine cannot run `target` on this machine, or None if it can."""

    def load(self, model: EncoderArtifacts, target: ExecutionTarget) -> Encoder:
        """Load `model` for `target`. This may build derived files in `model.artifacts`."""


def get_device_name(device: torch.device) -> str:
    """Return the GPU's product name, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def compute_request_size(token_embeddings: Tensor, stream_count: int) -> int:
    """Return the number of rows of `token_embeddings` [B, L, width] to put in one inference request.

    Requests are small enough to occupy all `stream_count` streams, and to fit in the CPU cache.
    """
    row_count, row_length = token_embeddings.shape[:2]
    return max(1, min(_MAX_TOKENS_PER_REQUEST // row_length, row_count // stream_count))


def allocate_output(model: EncoderArtifacts, values: Tensor, *indices: Tensor) -> Tensor:
    """Return an uninitialized fp32 output buffer for these inputs: [B, D] for images, or [B, P, D] for text."""
    leading_shape = indices[-1].shape if indices else values.shape[:1]
    return values.new_empty((*leading_shape, model.embedding_dim), dtype=torch.float32)
