"""Visual domain learning (VDL): each image refines its own copy of a style token.

Nothing here synchronizes with the host, so a whole refinement can be captured as one CUDA graph.
"""

import torch
from torch import Tensor

from dop_kernels import Ops
from dop_rt.method.prompt_ensemble import blend_with_ensemble
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.models.packing import PackedPrompts


def compute_entropy_gradient(
    tokens: Tensor, views: Tensor, anchor: Tensor, prompts: PackedPrompts, encoder: TextEncoder, ops: Ops, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the entropy [B] of the views' mean prediction, and its gradient with respect to `tokens` [B, W]."""
    with torch.enable_grad():
        tokens = tokens.detach().requires_grad_()
        class_embeddings = blend_with_ensemble(encoder(prompts, tokens), anchor)
    entropy, grad_output = ops.compute_mean_entropy(views, class_embeddings.detach(), scale)
    # A confident image's gradient underflows fp16, so each is normalized for the backward pass and then rescaled.
    grad_scale = grad_output.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    (gradient,) = torch.autograd.grad(class_embeddings, tokens, grad_output / grad_scale)
    return entropy, gradient * grad_scale.squeeze(1)


def refine_tokens(
    tokens: Tensor,
    views: Tensor,
    anchor: Tensor,
    prompts: PackedPrompts,
    encoder: TextEncoder,
    ops: Ops,
    scale: float,
    step_count: int,
    learning_rate: float,
) -> tuple[Tensor, Tensor]:
    """Minimize each image's prediction entropy over its style token, with AdamW.

    Args:
        tokens: The initial style tokens [B, W].
        views: The embeddings of the confident views [B, kept, D].
        anchor: The prompt ensemble of each image's S shortlisted labels [B, S, D].
        prompts: The styled prompts of those labels, one group for each image.
        encoder: A differentiable text encoder.
        ops: The entropy and AdamW implementations.
        scale: The logit scale.
        step_count: The number of optimizer steps.
        learning_rate: AdamW's learning rate.

    Returns:
        The refined tokens [B, W], and the class embeddings [B, S, D] under them.
    """
    moments = tokens.new_zeros((2, *tokens.shape))
    for step in range(1, step_count + 1):
        _, gradient = compute_entropy_gradient(tokens, views, anchor, prompts, encoder, ops, scale)
        tokens, moments = ops.apply_adamw_step(tokens, gradient, moments, step, learning_rate)
    return tokens, blend_with_ensemble(encoder(prompts, tokens), anchor)
