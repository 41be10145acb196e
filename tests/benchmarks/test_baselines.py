import torch

from benchmarks.baselines import Tpt, Zero, ZeroShot
from benchmarks.reference_clip import compute_marginal_entropy, select_confident_views
from tests.helpers import LABELS, make_test_image


def test_zero_breaks_tied_vote_with_next_most_confident_view():
    votes = torch.tensor([0, 1, 2, 1, 0, 0, 0])
    confidence = torch.linspace(0.09, 0.03, 7)
    assert Zero(torch.eye(3), 100)(torch.eye(3)[votes] * confidence[:, None]).argmax() == 1


def test_tpt_initial_context_reproduces_zero_shot_prompt(reference_model):
    context = reference_model.embed_tokens("a photo of a")
    actual = reference_model.encode_text([f"x x x x {LABELS[0]}."], context)
    torch.testing.assert_close(actual, ZeroShot(reference_model, LABELS).class_features[:1])


def test_tpt_reduces_entropy_below_zero_shot(reference_model):
    views = reference_model.encode_image(reference_model.make_views(make_test_image(0), 1)) / 10
    zero_shot_logits = 100 * views @ ZeroShot(reference_model, LABELS).class_features.T
    tpt_logits = Tpt(reference_model, LABELS)(views).log()[None]
    assert compute_marginal_entropy(tpt_logits) < compute_marginal_entropy(zero_shot_logits)


def test_select_confident_views_keeps_lowest_entropy_fraction():
    assert select_confident_views(torch.tensor([[0.0, 0], [9, 0], [1, 0]]), 0.7).tolist() == [1, 2]
