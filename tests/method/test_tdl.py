import pytest
import torch

from dop_rt.config import MAX_STYLES
from dop_rt.method.prompts import sample_style_words
from dop_rt.method.tdl import compute_diversity_loss, compute_geometry_loss


def test_diversity_loss_of_orthogonal_features_depends_on_centring():
    assert compute_diversity_loss(torch.eye(3), centred=False) == 0
    assert compute_diversity_loss(torch.eye(3), centred=True) == pytest.approx(0.5)


def test_geometry_loss_ignores_translation_and_penalises_scaling():
    features = torch.eye(3).unsqueeze(0)
    assert compute_geometry_loss(features + 7, features) == pytest.approx(0, abs=1e-9)
    assert compute_geometry_loss(3 * features, features) == pytest.approx(4)


def test_style_words_are_unique_and_depend_on_seed():
    assert len(set(sample_style_words(MAX_STYLES, 0))) == MAX_STYLES
    assert sample_style_words(10, 0) != sample_style_words(10, 1)
