"""A reference CLIP for baselines and tests: open_clip with fully padded prompts and torchvision's transforms.

It runs no dop-rt code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

_CPU_BATCH_SIZE = 16  # On a CPU, one batch of 64 views is a third slower than batches of 16.
_GPU_BATCH_SIZE = 256


def select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports one natively, or else float32: emulation would slow the baselines."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32


def load_tokenizer(architecture: str) -> Callable[[Sequence[str]], Tensor]:
    """Return open_clip's tokenizer for `architecture`.

    A Hugging Face tokenizer is loaded from `tokenizer.json` directly, because open_clip would request a `config.json`
    that SigLIP's repository does not have.
    """
    text_config = open_clip.get_model_config(architecture)["text_cfg"]
    repository = text_config.get("hf_tokenizer_name")
    if not repository:
        return open_clip.get_tokenizer(architecture)
    from huggingface_hub import hf_hub_download
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Tokenizer

    path = Path(repository, "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(path) if path.is_file() else hf_hub_download(repository, path.name))
    tokenizer.enable_padding(length=text_config["context_length"], pad_id=0)
    clean_text = get_clean_fn(text_config["tokenizer_kwargs"]["clean"])

    def tokenize_texts(texts: Sequence[str]) -> Tensor:
        encodings = tokenizer.encode_batch([clean_text(text) for text in texts])
        return torch.tensor([encoding.ids for encoding in encodings])

    return tokenize_texts


@dataclass
class ReferenceClip:
    """A frozen open_clip model with its preprocessing and tokenizer."""

    model: Any
    preprocess: Any
    tokenize: Callable[[Sequence[str]], Tensor]
    device: torch.device
    autocast_dtype: torch.dtype = torch.float32  # The autocast dtype; float32 disables autocast.

    @classmethod
    def load(
        cls, architecture: str, weights: str, device: torch.device, autocast_dtype: torch.dtype = torch.float32
    ) -> "ReferenceClip":
        """Load an open_clip `architecture`. `weights` is a pretrained tag or a checkpoint path."""
        model, _, preprocess = open_clip.create_model_and_transforms(architecture, weights, device=device)
        return cls(model.eval().requires_grad_(False), preprocess, load_tokenizer(architecture), device, autocast_dtype)

    @cached_property
    def scale(self) -> float:
        """The logit scale, which multiplies cosines."""
        return self.model.logit_scale.float().exp().item()

    @property
    def token_embedding(self) -> torch.nn.Embedding:
        return getattr(self.model, "text", self.model).token_embedding

    @cached_property
    def _first_word_index(self) -> int:
        """The token index of a prompt's first word: 1 if the tokenizer adds a start token, or else 0."""
        a_ids, the_ids = self.tokenize(["a", "the"])
        return 1 if a_ids[0] == the_ids[0] else 0

    def _make_autocast_context(self) -> torch.autocast:
        is_enabled = self.autocast_dtype != torch.float32
        return torch.autocast(self.device.type, self.autocast_dtype if is_enabled else None, is_enabled)

    def embed_tokens(self, text: str, skip_count: int = 0) -> Tensor:
        """Return the token embeddings [T, W] of `text`, without special tokens or the first `skip_count` tokens."""
        token_ids = self.tokenize([text])[0].to(self.device)
        end_token_index = token_ids.nonzero().max()
        return self.token_embedding(token_ids[self._first_word_index + skip_count : end_token_index])

    def encode_text(self, prompts: Sequence[str], soft_tokens: Tensor | None = None, token_offset: int = 0) -> Tensor:
        """Return the L2-normalised features [M, D] of `prompts`.

        `soft_tokens` [T, W] replace T token embeddings of every prompt, from `token_offset` after its first word.
        """
        start = self._first_word_index + token_offset

        def insert_soft_tokens(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            if soft_tokens is None:
                return embeddings
            prefix, suffix = embeddings[:, :start], embeddings[:, start + len(soft_tokens) :]
            return torch.cat([prefix, soft_tokens.expand(len(embeddings), -1, -1), suffix], 1)

        with self.token_embedding.register_forward_hook(insert_soft_tokens), self._make_autocast_context():
            return _normalize_features(self.model.encode_text(self.tokenize(list(prompts)).to(self.device)))

    @torch.no_grad()
    def encode_image(self, pixels: Tensor) -> Tensor:
        """Return the L2-normalised features [N, D] of preprocessed `pixels` [N, 3, H, W]."""
        pixels = pixels.to(self.device, next(self.model.visual.parameters()).dtype)
        batches = pixels.split(_CPU_BATCH_SIZE if pixels.is_cpu else _GPU_BATCH_SIZE)
        with self._make_autocast_context():
            return _normalize_features(torch.cat([self.model.encode_image(batch) for batch in batches]))

    def make_views(self, image: Image.Image, view_count: int = 64) -> Tensor:
        """Return pixels [view_count, 3, H, W]: the centre view, then random resized crops with random flips."""
        image = image.convert("RGB")
        centre_view = self.preprocess(image)
        normalize = self.preprocess.transforms[-1]
        crop = transforms.RandomResizedCrop(centre_view.shape[-1])
        augment = transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize])
        return torch.stack([centre_view, *(augment(image) for _ in range(view_count - 1))])


def _normalize_features(features: Tensor) -> Tensor:
    """L2-normalise in at least float32."""
    return torch.nn.functional.normalize(features if features.dtype == torch.float64 else features.float(), dim=-1)


def select_confident_views(logits: Tensor, fraction: float | None = None) -> Tensor:
    """Return the row indices of `logits` [N, M] by ascending entropy: all of them, or the first `fraction`."""
    order = (-logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).argsort(stable=True)
    return order if fraction is None else order[: max(1, int(fraction * len(order)))]


def compute_marginal_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the mean of the views' distributions, from `logits` [N, M]."""
    log_mean = logits.log_softmax(-1).logsumexp(0) - logits.new_tensor(len(logits)).log()
    return -(log_mean.exp() * log_mean).sum()
