import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from dop_rt import Classifier
from dop_rt.config import AugmentationConfig
from dop_rt.data.crops import compute_view_crops
from dop_rt.data.decoding import decode_image
from dop_rt.method.cascade import redistribute_probabilities
from tests.helpers import LABELS, get_scores, make_test_image
from tests.method.images import IMAGES, compute_score_matrix


def compute_margins(probabilities):
    """Return the top-2 logit margin of each row of `probabilities`."""
    return -probabilities.log().topk(2).values.diff().flatten()


def render_second_view(image, backbone):
    crop = compute_view_crops(decode_image(image, 56), backbone.preprocess, AugmentationConfig(), range(1, 2))[0][0]
    view = image.resize((56, 56), Image.Resampling.BILINEAR, crop[:4])
    return ImageOps.mirror(view) if crop.flip else view


def test_cascade_exits_at_first_stage_with_sufficient_margin(backbone_and_reference):
    backbone, reference_model = backbone_and_reference
    images = [make_test_image(seed, (56, 56)) for seed in range(24)]
    label_features = Classifier(LABELS, backbone).pipeline.head.label_embeddings.anchor
    view_features = []
    for image in images:
        pixels = [reference_model.preprocess(view) for view in (image, render_second_view(image, backbone))]
        view_features.append(reference_model.encode_image(torch.stack(pixels)))
    probabilities = (reference_model.scale * torch.stack(view_features) @ label_features.T).softmax(-1)  # [24, 2, M]
    one_view_margins = compute_margins(probabilities[:, 0])
    two_view_margins = compute_margins(probabilities.mean(1))
    exit_margin = float(one_view_margins.sort().values[15:17].mean())
    expected_view_counts = torch.where(
        one_view_margins >= exit_margin, 1, torch.where(two_view_margins >= exit_margin / 8, 2, 4)
    ).tolist()

    predictions = list(Classifier(LABELS, backbone, exit_margin=exit_margin).classify_many(images))
    assert [prediction.views for prediction in predictions] == expected_view_counts
    assert set(expected_view_counts) == {1, 2, 4}
    for prediction, view_probabilities in zip(predictions, probabilities, strict=True):
        if prediction.views < 4:
            expected = view_probabilities[: prediction.views].mean(0)
            np.testing.assert_allclose(get_scores(prediction), expected, atol=1e-3)


def test_vdl_changes_only_shortlisted_scores(backbone_and_reference):
    backbone, _ = backbone_and_reference
    without_vdl, with_vdl = (
        get_scores(Classifier(LABELS, backbone, early_exit=False, vdl=vdl).classify(IMAGES[5])) for vdl in (False, True)
    )
    is_changed = ~np.isclose(without_vdl, with_vdl, rtol=1e-4, atol=0)
    assert sorted(np.flatnonzero(is_changed)) == sorted(without_vdl.argsort()[-2:])


@pytest.mark.parametrize("size", [(56, 130), (600, 56), (56, 2000)])
def test_dop_embedding_covers_both_ends_of_elongated_image(backbone_and_reference, size):
    backbone, _ = backbone_and_reference

    def embed_image(method, patch_position):
        image = Image.new("RGB", size, "white")
        if patch_position:
            image.paste(make_test_image(0, (30, 30)), patch_position)
        return Classifier(LABELS, backbone, method=method).embed([image])[0]

    for position in ((0, 0), (size[0] - 30, size[1] - 30)):
        assert embed_image("dop", position) @ embed_image("dop", None) < 0.999
        assert np.array_equal(embed_image("clip", position), embed_image("clip", None))


@pytest.mark.parametrize(
    "overrides", [{"early_exit": False, "shortlist": 3}, {"method": "paper", "views": 12, "selection": False}]
)
def test_scores_are_independent_of_image_order_and_batch(fp32_backbone, overrides):
    classifier = Classifier(LABELS, fp32_backbone, **overrides)
    batched_scores = compute_score_matrix(classifier)
    reversed_scores = [get_scores(classifier.classify(image)) for image in reversed(IMAGES)]
    np.testing.assert_allclose(reversed_scores[::-1], batched_scores, atol=2e-3)
    np.testing.assert_allclose(batched_scores.sum(1), 1, atol=1e-5)


def test_scores_are_independent_of_label_order(fp32_backbone):
    expected, actual = (
        Classifier(labels, fp32_backbone, early_exit=False, tdl_on="labels", tdl_labels=3).classify(IMAGES[0])
        for labels in (LABELS, LABELS[::-1])
    )
    np.testing.assert_allclose(get_scores(actual), get_scores(expected), atol=2e-3)


@pytest.mark.parametrize(
    "ablation",
    [
        {"vdl": False},
        {"tdl": False},
        {"selection": False},
        {"seed": 1},
        {"rho": 0.9},
        {"blend": True},
        {"shortlist": 2},
    ],
)
def test_ablation_changes_scores(fp32_backbone, ablation):
    def compute_log_scores(**overrides):
        classifier = Classifier(LABELS, fp32_backbone, method="paper", views=8, **overrides)
        return np.log(compute_score_matrix(classifier) + 1e-30)

    assert np.abs(compute_log_scores(**ablation) - compute_log_scores()).max() > 1e-2


def test_escalation_interpolates_logits_of_low_margin_images(fp32_backbone, siglip_bundle):
    small_classifier = Classifier(LABELS, fp32_backbone, method="ensemble")
    large_classifier = Classifier(LABELS, fp32_backbone.load_sibling(siglip_bundle), method="ensemble")
    margins = compute_margins(torch.from_numpy(compute_score_matrix(small_classifier))).numpy()
    escalate_margin = float(np.median(margins))
    classifier = Classifier(
        LABELS, fp32_backbone, method="ensemble", escalate=siglip_bundle, escalate_margin=escalate_margin
    )
    for image, margin, prediction in zip(IMAGES, margins, classifier.classify_many(IMAGES), strict=True):
        is_escalated = margin < escalate_margin
        expected = get_scores(small_classifier.classify(image))
        if is_escalated:
            expected = np.cbrt(expected * get_scores(large_classifier.classify(decode_image(image, 56).pixels)) ** 2)
        assert prediction.backbone == (large_classifier if is_escalated else small_classifier).backbone.name
        np.testing.assert_allclose(get_scores(prediction), expected / expected.sum(), atol=1e-4)


def test_redistribute_probabilities_preserves_shortlist_mass_and_skips_nan_rows():
    probabilities = torch.tensor([[0.5, 0.3, 0.2]] * 2)
    shortlists = torch.tensor([[0, 1]] * 2)
    actual = redistribute_probabilities(probabilities, shortlists, torch.tensor([[0.0, 0.0], [torch.nan, 0.0]]))
    torch.testing.assert_close(actual, torch.tensor([[0.4, 0.4, 0.2], [0.5, 0.3, 0.2]]))
