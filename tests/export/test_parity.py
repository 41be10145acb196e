import pytest
import torch

from dop_export.parity import compute_min_cosine


def test_compute_min_cosine_returns_lowest_similarity():
    assert compute_min_cosine(torch.eye(2), torch.tensor([[1.0, 0], [1, 1]])) == pytest.approx(0.5**0.5)


def test_compute_min_cosine_returns_minus_one_for_nan_or_shape_mismatch():
    assert compute_min_cosine(torch.full((2, 2), torch.nan), torch.eye(2)) == -1
    assert compute_min_cosine(torch.eye(2)[:1], torch.eye(2)) == -1
