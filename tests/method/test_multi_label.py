import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch.nn.functional import normalize

from dop_rt.method.multi_label import BackgroundModel, should_suggest_multi_label
from dop_rt.method.nouns import NOUNS


def make_unit_vectors(count, width, seed):
    return normalize(torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) + 0.5)


@pytest.mark.parametrize(("width", "tolerance"), [(32, 0.002), (768, 0.1)])
def test_scores_standardise_cosines_against_nouns(width, tolerance):
    noun_features = make_unit_vectors(len(NOUNS), width, 0)
    label_features = make_unit_vectors(4, width, 1)
    features = make_unit_vectors(9, width, 2)
    noun_cosines = (features @ noun_features.T).numpy()
    expected = ((features @ label_features.T).numpy() - noun_cosines.mean(1)[:, None]) / noun_cosines.std(1)[:, None]

    scores = BackgroundModel.fit(noun_features).compute_scores(features, label_features, threshold=1.0)
    z_scores = scores.logit() / 2 + 1.0
    np.testing.assert_allclose(z_scores, expected, rtol=tolerance, atol=0.002)


def test_scores_are_independent_of_other_labels_and_images():
    background = BackgroundModel.fit(make_unit_vectors(100, 64, 0))
    label_features = make_unit_vectors(5, 64, 1)
    features = make_unit_vectors(6, 64, 2)
    expected = background.compute_scores(features, label_features, 0.5)[2:3, 3:4]
    torch.testing.assert_close(background.compute_scores(features[2:3], label_features[3:4], 0.5), expected)


def test_background_model_round_trips_in_under_200_kb():
    background = BackgroundModel.fit(make_unit_vectors(len(NOUNS), 1536, 0))
    serialized = save(background.to_tensors())
    assert len(serialized) < 200_000

    features = make_unit_vectors(3, 1536, 1)
    actual = BackgroundModel(**load(serialized)).compute_scores(features, features, 2.0)
    assert torch.equal(actual, background.compute_scores(features, features, 2.0))


@pytest.mark.parametrize(
    ("unmatched_count", "image_count", "expected"),
    [(0, 0, False), (2, 2, False), (100, 1000, False), (5, 10, True), (174, 250, True)],
)
def test_multi_label_suggestion_requires_minimum_count_and_fraction(unmatched_count, image_count, expected):
    assert should_suggest_multi_label(unmatched_count, image_count) == expected


def test_nouns_are_unique_and_stripped():
    assert len(set(NOUNS)) == len(NOUNS)
    assert all(noun and noun == noun.strip(" ,") for noun in NOUNS)


@pytest.mark.parametrize("width", [32, 768])
def test_limit_distances_moves_only_labels_beyond_rms_noun_distance(width):
    noun_features = make_unit_vectors(len(NOUNS), width, 0)
    mean = noun_features.mean(0)
    noun_distance = (noun_features - mean).square().sum(1).mean().sqrt()
    directions = make_unit_vectors(2, width, 1)
    near, far = mean + torch.tensor([[0.9], [1.5]]) * noun_distance * directions

    actual = BackgroundModel.fit(noun_features).limit_distances(torch.stack([near, far]))
    assert torch.equal(actual[0], near)
    torch.testing.assert_close(actual[1], mean + noun_distance * directions[1])
