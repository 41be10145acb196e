"""Examples and corrections change the multi-label scores of other images, in every interface."""

import asyncio
import pickle
import shutil

import numpy as np
import pytest

from dop_rt import Classifier
from dop_rt.batch_job import get_run_id
from dop_rt.config import ClassifierConfig, ServerLimits
from dop_rt.data.labels import validate_labels
from dop_rt.method.multi_label import BackgroundModel
from dop_rt.runtime import multi_label_examples
from dop_rt.server.label_sets import LabelSets
from tests.helpers import LABELS, get_scores, parse_rows
from tests.runtime.test_adaptation import make_class_image

CLASS_LABELS = [("dog", "house"), ("horse",), ()]
NEW_IMAGES = [make_class_image(class_index, 50) for class_index in range(3)]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    directory, labels_by_path = tmp_path_factory.mktemp("examples"), {}
    for class_index, labels in enumerate(CLASS_LABELS):
        for seed in range(12):
            path = directory / f"{class_index}-{seed}.png"
            make_class_image(class_index, seed).save(path)
            labels_by_path[str(path)] = labels
    return labels_by_path


@pytest.fixture
def corrections(examples, tmp_path):
    rows = [f"{path},{label}\n" for path, labels in examples.items() for label in labels or [""]]
    (tmp_path / "corrections.csv").write_text("".join(["path,label\n", *rows]))
    return tmp_path / "corrections.csv"


def compute_scores(classifier, images=NEW_IMAGES, labels=LABELS):
    return np.array([get_scores(classifier.classify(image), labels) for image in images])


def test_complete_examples_label_new_images_and_survive_pickling(fp32_backbone, examples):
    classifier = Classifier(LABELS, fp32_backbone, multi_label=True, examples=examples)
    assert [tuple(sorted(classifier.classify(image).labels)) for image in NEW_IMAGES] == CLASS_LABELS
    assert not any(row.labels for row in Classifier(LABELS, fp32_backbone, multi_label=True).classify_many(NEW_IMAGES))
    restored = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_allclose(compute_scores(restored), compute_scores(classifier), atol=1e-3)
    assert get_run_id(restored) == get_run_id(classifier)


def test_corrections_match_complete_examples_in_classify(run_cli, model_options, fp32_backbone, examples, corrections):
    image_path = corrections.with_name("new.png")
    NEW_IMAGES[0].save(image_path)
    options = [*model_options, *(f"--label={name}" for name in LABELS), "--multi-label", "--format=jsonl"]
    (row,) = parse_rows(run_cli("classify", image_path, *options, "--examples", corrections).stdout)
    expected = Classifier(LABELS, fp32_backbone, multi_label=True, examples=examples).classify(image_path)
    assert {entry["label"]: entry["score"] for entry in row["top"]} == pytest.approx(dict(expected.top), abs=1e-3)


def test_directory_merges_copies_and_leaves_uncovered_labels_unchanged(fp32_backbone, examples, tmp_path):
    for path, labels in examples.items():
        for label in labels:
            (tmp_path / label).mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / label)
    classifier = Classifier(LABELS, fp32_backbone, multi_label=True, examples=tmp_path)
    assert len(classifier.adaptation.adapter.steps[0].example_features) == 24
    assert compute_scores(classifier, [next(iter(examples))]).tolist() == [[1, 0, 0, 0, 1]]
    assert sorted(classifier.classify(NEW_IMAGES[0]).labels) == ["dog", "house"]
    actual, zero_shot = compute_scores(classifier), compute_scores(Classifier(LABELS, fp32_backbone, multi_label=True))
    np.testing.assert_array_equal(actual[:, 2:4], zero_shot[:, 2:4])


def test_examples_beyond_fit_limit_keep_their_labels(fp32_backbone, examples, monkeypatch):
    monkeypatch.setattr(multi_label_examples, "MAX_EXAMPLE_COUNT", 6)
    classifier = Classifier(LABELS, fp32_backbone, multi_label=True, examples=examples, top_k=1)
    assert len(classifier.adaptation.adapter.steps[0].example_features) == 6
    rows = classifier.classify_many(list(examples))
    assert [tuple(sorted(row.labels)) for row in rows] == list(examples.values())


def test_negation_examples_count_against_negated_label(fp32_backbone, examples):
    labels = ["dog", "not a dog"]
    filed_labels = {path: labels["dog" not in names] for path, names in examples.items()}
    classifier = Classifier(labels, fp32_backbone, multi_label=True, examples=filed_labels)
    assert [classifier.classify(image).labels for image in NEW_IMAGES] == [("dog",), ("not a dog",), ("not a dog",)]
    np.testing.assert_allclose(compute_scores(classifier, labels=labels).sum(1), 1, atol=1e-5)


def test_server_fits_client_labels_only_if_examples_were_chosen_for_them(fp32_backbone, examples, corrections):
    config = ClassifierConfig.from_options(validate_labels(LABELS), method="ensemble", examples=corrections)
    label_sets = LabelSets(config, ServerLimits(), (fp32_backbone, None))
    server_labels = asyncio.run(label_sets.get_classifier(None, None, multi_label=True))
    client_labels = asyncio.run(label_sets.get_classifier(["cat", "dog"], None, multi_label=True))
    label_sets.close()
    expected = compute_scores(Classifier(LABELS, fp32_backbone, multi_label=True, examples=examples))
    np.testing.assert_allclose(compute_scores(server_labels), expected, atol=1e-3)
    np.testing.assert_allclose(compute_scores(client_labels, labels=["dog"]), expected[:, :1], atol=1e-2)
    assert client_labels.adaptation.adapter.steps[0].covered_labels.tolist() == [1]


def test_run_id_distinguishes_fitted_scores_from_overrides_and_completeness(fp32_backbone, examples):
    path = next(iter(examples))
    filed, complete = (
        Classifier(LABELS, fp32_backbone, multi_label=True, examples={path: labels}).adaptation
        for labels in ("dog", ["dog"])
    )
    assert filed.examples.key == complete.examples.key
    assert len({filed.key, complete.key, filed.examples.key}) == 3


@pytest.mark.parametrize(
    ("labels", "options", "is_limited"),
    [
        (LABELS, {"multi_label": True}, True),
        (["dog", "not a dog"], {}, True),
        (LABELS, {"multi_label": True, "template": "a map of {}"}, False),
        (LABELS, {}, False),
    ],
)
def test_key_changes_only_if_distance_limit_moves_label(fp32_backbone, monkeypatch, labels, options, is_limited):
    keys = set()
    for scale in (1.0, 0.5):
        monkeypatch.setattr(BackgroundModel, "limit_distances", lambda _, features, scale=scale: scale * features)
        keys.add(Classifier(labels, fp32_backbone, **options).key)
    assert (len(keys) == 2) == is_limited
