"""Test images with a range of aspect ratios."""

import numpy as np

from tests.helpers import get_scores, make_test_image

IMAGES = [make_test_image(seed, (60 + 13 * seed, 150 - 7 * seed)) for seed in range(10)]


def compute_score_matrix(classifier):
    """Classify `IMAGES` in one call, and return the scores [image, label]."""
    return np.array([get_scores(prediction) for prediction in classifier.classify_many(IMAGES)])
