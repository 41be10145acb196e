import pytest
import torch

from benchmarks.fp8_accuracy import Comparison, average_comparisons, compare_embeddings


def test_compare_embeddings_reports_paired_statistics():
    label_embeddings = torch.eye(2)
    fp32, fp8 = label_embeddings[[0, 0, 1, 1]], label_embeddings[[0, 0, 1, 0]]
    comparison = compare_embeddings(fp32, fp8, label_embeddings, true_indices=torch.tensor([0, 0, 1, 1]))
    assert comparison == pytest.approx(Comparison(100, 75, 25, 75, 0.75, 0))


def test_average_comparisons_adds_standard_errors_in_quadrature():
    comparisons = [Comparison(80, 70, 3, 90, 0.5, 0.2), Comparison(60, 60, 4, 100, 1.0, 0.9)]
    assert average_comparisons(comparisons) == pytest.approx(Comparison(70, 65, 2.5, 95, 0.75, 0.2))
