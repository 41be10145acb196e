import numpy as np
import open_clip
import torch
import torch.nn.functional as F

from dop_rt import Classifier
from dop_rt.method.prompts import MAIN_STYLES
from tests.helpers import LABELS
from tests.method.images import IMAGES, compute_score_matrix


def encode_labels(reference_model, template):
    return reference_model.encode_text([template.format(label) for label in LABELS])


def compute_reference_scores(reference_model, class_features):
    features = reference_model.encode_image(torch.stack([reference_model.preprocess(image) for image in IMAGES]))
    return (reference_model.scale * features @ class_features.T).softmax(-1)


def test_clip_method_matches_open_clip(backbone_and_reference):
    backbone, reference_model = backbone_and_reference
    expected = compute_reference_scores(reference_model, encode_labels(reference_model, "a photo of a {}."))
    np.testing.assert_allclose(compute_score_matrix(Classifier(LABELS, backbone, method="clip")), expected, atol=1e-4)


def test_ensemble_sums_normalised_means_of_template_groups(fp32_backbone, reference_model):
    imagenet_templates = [format_prompt("{}") for format_prompt in open_clip.SIMPLE_IMAGENET_TEMPLATES]
    style_templates = [f"a {word} style of a {{}}." for word in MAIN_STYLES]
    group_means = [
        F.normalize(sum(encode_labels(reference_model, template) for template in templates))
        for templates in (imagenet_templates, style_templates)
    ]
    expected = compute_reference_scores(reference_model, F.normalize(sum(group_means)))
    classifier = Classifier(LABELS, fp32_backbone, method="ensemble", whole=False)
    np.testing.assert_allclose(compute_score_matrix(classifier), expected, atol=1e-4)


def test_custom_template_replaces_ensemble(fp32_backbone, reference_model):
    template = "a * map of {}!"
    expected = compute_reference_scores(reference_model, encode_labels(reference_model, template))
    classifier = Classifier(LABELS, fp32_backbone, method="clip", template=template)
    np.testing.assert_allclose(compute_score_matrix(classifier), expected, atol=1e-4)
