"""Confidence-based view selection, and the entropy of the views' mean prediction with its gradient.

Both operations take L2-normalized embeddings for B images: `views` [B, N, D], and per-image class embeddings
`classes` [B, M, D]. A logit is `logit_scale` times a cosine similarity.
"""

import math

from torch import Tensor


def _compute_log_probs(views: Tensor, classes: Tensor, logit_scale: float) -> Tensor:
    return (logit_scale * views @ classes.mT).log_softmax(-1)  # [B, N, M]


def select_confident_views(
    views: Tensor, classes: Tensor, keep_count: int, logit_scale: float
) -> tuple[Tensor, Tensor]:
    """Select each image's `keep_count` views with the lowest entropy.

    Returns:
        The view indices [B, keep_count] in ascending order of entropy, and those views' mean probabilities [B, M].
        Ties go to the lower index, and a view whose entropy is NaN sorts last.
    """
    log_probs = _compute_log_probs(views, classes, logit_scale)
    entropies = (-log_probs.exp() * log_probs).sum(-1)
    kept_indices = entropies.argsort(dim=-1, stable=True)[:, :keep_count]
    return kept_indices, log_probs.take_along_dim(kept_indices.unsqueeze(-1), dim=1).exp().mean(1)


def compute_mean_entropy(views: Tensor, classes: Tensor, logit_scale: float) -> tuple[Tensor, Tensor]:
    """Compute the entropy of the views' mean probabilities, and its gradient in closed form.

    Let p_nm be the probability of class m in view n, s_m = -log(mean over n of p_nm) the surprisal of class m, and
    e_n = sum over m of p_nm·s_m the cross-entropy of view n. The entropy is the mean of e_n, and its derivative with
    respect to logit nm is p_nm·(s_m - e_n) / N.

    Returns:
        The entropy [B], and its gradient with respect to `classes` [B, M, D].
    """
    view_count = views.shape[1]
    log_probs = _compute_log_probs(views, classes, logit_scale)
    probs = log_probs.exp()
    surprisals = math.log(view_count) - log_probs.logsumexp(1, keepdim=True)
    cross_entropies = (probs * surprisals).sum(-1, keepdim=True)
    gradient = (probs * (surprisals - cross_entropies)).mT @ views * (logit_scale / view_count)
    return cross_entropies.mean((1, 2)), gradient
