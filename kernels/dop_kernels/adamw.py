"""One AdamW step with PyTorch's default hyperparameters.

The update is elementwise, so a batch of B tokens is equivalent to B independent optimizers.
"""

import torch
from torch import Tensor

BETAS = (0.9, 0.999)
EPSILON = 1e-8
WEIGHT_DECAY = 0.01


def apply_adamw_step(
    tokens: Tensor, gradient: Tensor, moments: Tensor, step: int, learning_rate: float
) -> tuple[Tensor, Tensor]:
    """Return the updated tokens and moments, without modifying the inputs.

    Args:
        tokens: The parameters to update.
        gradient: The gradient with respect to `tokens`. Non-finite elements are treated as zero, so that an overflow
            in a half-precision tower cannot corrupt a token.
        moments: The first and second moment estimates [2, *tokens.shape], initially zero.
        step: The step number, starting at 1.
        learning_rate: The step size.
    """
    beta1, beta2 = BETAS
    gradient = gradient.nan_to_num(0, 0, 0)
    first_moment = beta1 * moments[0] + (1 - beta1) * gradient
    second_moment = beta2 * moments[1] + (1 - beta2) * gradient * gradient
    update = first_moment / (1 - beta1**step) / ((second_moment / (1 - beta2**step)).sqrt() + EPSILON)
    new_tokens = tokens * (1 - learning_rate * WEIGHT_DECAY) - learning_rate * update
    return new_tokens, torch.stack([first_moment, second_moment])
