"""Text domain learning (TDL): learn style tokens from text only, without images.

Shapes: K styles, M labels, W token embedding dimensions, D feature dimensions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dop_kernels import Ops
from dop_rt.config import Label, TdlConfig
from dop_rt.method.prompts import (
    CLASS_PROMPT,
    PHOTO_PROMPT,
    SAMPLE_PROMPT,
    STYLE_PROMPT,
    PromptBuilder,
    make_permutation,
    sample_style_words,
)
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.models.layers import l2_normalize
from dop_rt.utils.logging import make_progress_bar


class StyleTokens(NamedTuple):
    """Style token embeddings and their text features. The field names are stored tensor keys."""

    tokens: Tensor  # [K, W]
    features: Tensor  # [K, D] the features of "a <style token> style photo"


def compute_diversity_loss(style_features: Tensor, centred: bool) -> Tensor:
    """Return the mean absolute pairwise cosine of `style_features` [K, D]; if `centred`, after mean subtraction."""
    if centred:
        style_features = l2_normalize(style_features - style_features.mean(0))
    style_count = len(style_features)
    pair_count = style_count * (style_count - 1) // 2
    return (style_features @ style_features.T).abs().triu(1).sum() / max(1, pair_count)


def compute_consistency_loss(style_features: Tensor, sample_features: Tensor, logit_scale: float) -> Tensor:
    """Return the cross-entropy of classifying `sample_features` [K, M, D] among `style_features` [K, D]."""
    style_indices = torch.arange(len(style_features), device=style_features.device)
    targets = style_indices.repeat_interleave(sample_features.shape[1])
    return F.cross_entropy(logit_scale * sample_features.flatten(0, 1) @ style_features.T, targets)


def compute_geometry_loss(class_features: Tensor, photo_features: Tensor) -> Tensor:
    """Return the relative squared error of `class_features` [K, M, D] against `photo_features` [1, M, D].

    Both are centred over the labels, so a style may translate the class features but not rearrange them.
    """
    class_features = class_features - class_features.mean(1, keepdim=True)
    photo_features = photo_features - photo_features.mean(1, keepdim=True)
    return (class_features - photo_features).square().mean() / photo_features.square().mean().clamp(min=1e-12)


def compute_tdl_loss(
    tokens: Tensor, labels: Sequence[Label], prompt_builder: PromptBuilder, text_encoder: TextEncoder, config: TdlConfig
) -> Tensor:
    """Return the sum of the diversity, consistency and weighted geometry losses of style `tokens` [K, W]."""
    prompts = [
        [prompt_builder.tokenize_prompt(STYLE_PROMPT, styled=True)],
        *prompt_builder.tokenize_labels(SAMPLE_PROMPT, labels, styled=True),
    ]
    if config.geometry_weight:
        prompts += prompt_builder.tokenize_labels(CLASS_PROMPT, labels, styled=True)
    features = text_encoder(prompt_builder.pack(prompts), tokens)
    style_features, sample_features, class_features = features.tensor_split([1, 1 + len(labels)], dim=1)
    style_features = style_features.squeeze(1)

    loss = compute_diversity_loss(style_features, config.centre_styles)
    loss = loss + compute_consistency_loss(style_features, sample_features, config.consistency_scale)
    if config.geometry_weight:
        photo_features = text_encoder(prompt_builder.pack(prompt_builder.tokenize_labels(PHOTO_PROMPT, labels)))
        loss = loss + config.geometry_weight * compute_geometry_loss(class_features, photo_features)
    return loss


def initialize_style_tokens(config: TdlConfig, prompt_builder: PromptBuilder, text_encoder: TextEncoder) -> Tensor:
    """Return the initial style tokens [K, W]: the mean token embedding of each sampled style word."""
    words = sample_style_words(config.styles, config.seed)
    word_token_ids = [list(prompt_builder.tokenizer.encode_word(word)) for word in words]
    return torch.stack([text_encoder.token_embeddings[token_ids].mean(0) for token_ids in word_token_ids])


def learn_style_tokens(
    labels: Sequence[Label], prompt_builder: PromptBuilder, text_encoder: TextEncoder, ops: Ops, config: TdlConfig
) -> StyleTokens:
    """Minimise `compute_tdl_loss` with AdamW.

    Args:
        labels: The labels to train on. Each step samples `config.tdl_labels` of them, independently of their order.
        prompt_builder: Tokenizes the prompts for `text_encoder`.
        text_encoder: An encoder that is differentiable with respect to the style tokens.
        ops: The implementation of the AdamW step.
        config: The hyperparameters. If `config.tdl` is false, the initial tokens are returned.
    """
    labels = sorted(labels, key=lambda label: label.synonyms)
    tokens = initialize_style_tokens(config, prompt_builder, text_encoder)
    moments = tokens.new_zeros((2, *tokens.shape))
    steps = make_progress_bar("style tokens", range(1, config.tdl_epochs + 1)) if config.tdl else ()
    for step in steps:
        permutation = make_permutation(len(labels), f"{config.seed} {step}")
        batch_labels = [labels[index] for index in permutation[: config.tdl_labels]]
        with torch.enable_grad():
            trainable_tokens = tokens.detach().requires_grad_()
            loss = compute_tdl_loss(trainable_tokens, batch_labels, prompt_builder, text_encoder, config)
            (gradient,) = torch.autograd.grad(loss, trainable_tokens)
        tokens, moments = ops.apply_adamw_step(tokens, gradient, moments, step, config.learning_rate)
    style_prompt = prompt_builder.pack([[prompt_builder.tokenize_prompt(STYLE_PROMPT, styled=True)]])
    return StyleTokens(tokens, text_encoder(style_prompt, tokens).squeeze(1))
