"""A negation scores the complement of the negated label's multi-label score, in every interface."""

import asyncio
import json
import pickle
import shutil

import numpy as np
import pytest

from dop_rt import Classifier
from dop_rt.config import ClassifierConfig, ServerLimits
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.embedding_sampler import EmbeddingSampler, SampleSummary
from dop_rt.server.label_sets import LabelSets
from tests.helpers import assert_cli_error, get_scores, make_test_image, parse_rows

NEGATED_PAIR = ["dog", "not a dog"]
IMAGES = [make_test_image(seed) for seed in range(4)]


def compute_scores(classifier, images=IMAGES, labels=NEGATED_PAIR):
    return np.array([get_scores(classifier.classify(image), labels) for image in images])


def compute_log_odds(scores):
    return np.log(scores[:, 0] / scores[:, 1])


def compute_expected_scores(backbone, images=IMAGES, **options):
    scores = compute_scores(Classifier(["dog"], backbone, multi_label=True, **options), images, ["dog"])
    return np.hstack([scores, 1 - scores])


@pytest.mark.parametrize("options", [{}, {"method": "clip"}, {"anchor": "none", "early_exit": False}])
def test_negation_scores_complement_of_multi_label_score(backbone_and_reference, options):
    backbone, _ = backbone_and_reference
    classifier = Classifier(NEGATED_PAIR[::-1], backbone, **options)
    np.testing.assert_allclose(compute_scores(classifier), compute_expected_scores(backbone, **options), rtol=1e-3)
    prediction = classifier.classify(IMAGES[0])
    assert (prediction.label, prediction.labels, prediction.views) == (prediction.top[0].label, None, 1)


def test_negation_in_multi_label_mode_leaves_other_labels_unchanged(fp32_backbone):
    classifier = Classifier(["cat", *NEGATED_PAIR], fp32_backbone, multi_label=True)
    np.testing.assert_allclose(compute_scores(classifier), compute_expected_scores(fp32_backbone), rtol=1e-3)
    expected = compute_scores(Classifier(["cat"], fp32_backbone, multi_label=True), labels=["cat"])
    np.testing.assert_allclose(compute_scores(classifier, labels=["cat"]), expected, rtol=1e-3)


def test_min_score_applies_to_complement(fp32_backbone):
    score = compute_expected_scores(fp32_backbone)[0].max()
    assert Classifier(NEGATED_PAIR, fp32_backbone, min_score=score - 1e-4).classify(IMAGES[0]).label
    assert not Classifier(NEGATED_PAIR, fp32_backbone, min_score=(1 + score) / 2).classify(IMAGES[0]).label


def test_escalation_blends_complements_of_both_backbones(fp32_backbone, siglip_bundle):
    siglip = fp32_backbone.load_sibling(siglip_bundle)
    classifier = Classifier(NEGATED_PAIR, fp32_backbone, escalate=siglip, escalate_margin=1000)
    first, second = (compute_log_odds(compute_expected_scores(backbone)) for backbone in (fp32_backbone, siglip))
    np.testing.assert_allclose(compute_log_odds(compute_scores(classifier)), (first + 2 * second) / 3, atol=1e-2)


def test_examples_adjust_complement_and_survive_pickling(fp32_backbone, image_directory):
    paths = sorted(image_directory.iterdir())
    examples = dict(zip(map(str, paths[:2]), NEGATED_PAIR, strict=True))
    classifier = Classifier(NEGATED_PAIR, fp32_backbone, examples=examples)
    assert [classifier.classify(path).label for path in examples] == NEGATED_PAIR
    scores = compute_scores(classifier, paths[2:])
    assert (scores[:, 0] > compute_expected_scores(fp32_backbone, paths[2:])[:, 0]).any()
    np.testing.assert_allclose(compute_scores(pickle.loads(pickle.dumps(classifier)), paths[2:]), scores, atol=1e-3)


def test_corrections_apply_without_adaptation(fp32_backbone, image_directory, tmp_path, caplog):
    paths = sorted(image_directory.iterdir())
    expected = compute_expected_scores(fp32_backbone, paths)
    corrected_label = NEGATED_PAIR[expected[0].argmin()]
    (tmp_path / "corrections.csv").write_text(f"path,label\n{paths[0]},{corrected_label}\n")
    config = Classifier(NEGATED_PAIR, fp32_backbone, examples=tmp_path / "corrections.csv").config
    classifier = Classifier.from_config(config, paths, (fp32_backbone, None))
    assert "adaptation was skipped: a negation" in caplog.text
    assert classifier.classify(paths[0]).label == corrected_label
    np.testing.assert_allclose(compute_scores(classifier, paths[1:]), expected[1:], rtol=1e-2)


def test_negated_set_has_new_key(fp32_backbone, monkeypatch):
    key = Classifier(NEGATED_PAIR, fp32_backbone).key
    monkeypatch.setattr("dop_rt.runtime.builder.find_negations", lambda *_: {})
    assert Classifier(NEGATED_PAIR, fp32_backbone).key != key


def test_complement_is_captured_in_cuda_graph(fp32_backbone, request):
    expected = compute_expected_scores(fp32_backbone)
    fake_cuda = request.getfixturevalue("fake_cuda")
    backbone = Backbone(fp32_backbone.spec, fp32_backbone.runtime)
    backbone.runner.enable_compilation()
    np.testing.assert_allclose(compute_scores(Classifier(NEGATED_PAIR, backbone)), expected, rtol=1e-2)
    assert fake_cuda.replays


def test_negated_set_gets_no_multi_label_hint(fp32_backbone, image_directory):
    classifier, sampler = Classifier(NEGATED_PAIR, fp32_backbone), EmbeddingSampler()
    list(classifier.classify_batches(image_directory, sampler))
    assert sampler.summarize(fp32_backbone, classifier.pipeline.head) == SampleSummary()


def test_classify_scores_or_rejects_negation(run_cli, model_options, fp32_backbone, image_directory):
    path = image_directory / "00.png"
    arguments = ["classify", path, *model_options, "--label=dog", "--label=not a dog", "--format=jsonl"]
    (row,) = parse_rows(run_cli(*arguments).stdout)
    assert row["score"] == pytest.approx(compute_expected_scores(fp32_backbone, [path]).max(), abs=1e-3)
    assert_cli_error(run_cli(*arguments, "--label=cat"), 2, "use --multi-label")


def test_eval_scores_negated_directory_name(run_cli, model_options, fp32_backbone, image_directory, tmp_path):
    paths = sorted(image_directory.iterdir())
    is_dog = compute_expected_scores(fp32_backbone, paths)[:, 0] > 0.5
    targets = ["dog"] * 3 + ["not_dog"] * 9
    for path, target in zip(paths, targets, strict=True):
        (tmp_path / "dataset" / target).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "dataset" / target)
    result = run_cli("eval", tmp_path / "dataset", *model_options, "--method=dop", "--json")
    expected = np.mean(is_dog == (np.array(targets) == "dog"))
    assert json.loads(result.stdout)["methods"]["dop"]["accuracy"] == pytest.approx(expected, abs=0.01)


def test_server_scores_negation_in_candidate_labels(fp32_backbone):
    label_sets = LabelSets(ClassifierConfig([], fp32_backbone.spec), ServerLimits(), (fp32_backbone, None))
    classifier = asyncio.run(label_sets.get_classifier(NEGATED_PAIR, None))
    label_sets.close()
    np.testing.assert_allclose(compute_scores(classifier), compute_expected_scores(fp32_backbone), rtol=1e-3)
