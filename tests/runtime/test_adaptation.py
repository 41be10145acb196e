"""Few-shot examples, transductive adaptation and multi-label mode, through the API and the commands."""

import asyncio
import json
import pickle
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from dop_rt import Classifier, DopError
from dop_rt.config import ClassifierConfig, ServerLimits
from dop_rt.data.labels import validate_labels
from dop_rt.runtime import adaptation
from tests.helpers import LABELS, assert_cli_error, get_scores, make_test_image, parse_rows

CLASS_NAMES = LABELS[:3]


def make_class_image(class_index, seed):
    """Images of one class look alike. The tiny model's text is meaningless, so only examples can name the classes."""
    noise = make_test_image(1000 + 200 * class_index + seed, (56, 56))
    return Image.blend(make_test_image(class_index, (56, 56)), noise, 0.3)


@pytest.fixture(scope="module")
def labelled_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("labelled")
    for class_index, name in enumerate(CLASS_NAMES):
        directory = root / name.replace(" ", "_").title()
        directory.mkdir()
        for seed in range(40):
            make_class_image(class_index, seed).save(directory / f"{class_index}-{seed}.png")
    return root


@pytest.fixture(scope="module")
def paths(labelled_directory):
    return sorted(map(str, labelled_directory.glob("*/*")))


def test_examples_improve_accuracy(fp32_backbone, labelled_directory):
    images = [make_class_image(class_index, seed) for class_index in range(3) for seed in range(50, 55)]

    def compute_accuracy(classifier):
        return np.mean([row.label for row in classifier.classify_many(images)] == np.repeat(CLASS_NAMES, 5))

    zero_shot = Classifier(CLASS_NAMES, fp32_backbone)
    few_shot = Classifier(CLASS_NAMES, fp32_backbone, examples=labelled_directory)
    assert compute_accuracy(few_shot) > max(0.9, compute_accuracy(zero_shot) + 0.2)
    assert few_shot.key == zero_shot.key
    assert few_shot.adaptation.key != zero_shot.adaptation.key == ""
    assert pickle.loads(pickle.dumps(few_shot)).classify(images[0]) == few_shot.classify(images[0])


@pytest.mark.parametrize("options", [{"min_cosine": 0.99}, {"multi_label": True}, {"early_exit": False}])
def test_example_keeps_its_label(fp32_backbone, image_directory, tmp_path, options):
    worst_label = Classifier(LABELS, fp32_backbone).classify(image_directory / "00.png").top[-1].label
    (tmp_path / "corrections.csv").write_text(f"path,label\nimages/00.png,{worst_label}\nimages/01.png,\n")
    classifier = Classifier(LABELS, fp32_backbone, examples=tmp_path / "corrections.csv", **options)
    images = (image_directory / "00.png", make_test_image(0), make_test_image(1))
    assert [classifier.classify(image).label for image in images] == [worst_label, worst_label, None]


def test_corrections_survive_moved_and_deleted_images(run_cli, cli_options, image_directory, tmp_path, empty_cache):
    results, corrections, output_directory = (tmp_path / name for name in ("r.jsonl", "c.csv", "sorted"))
    options = [*cli_options, "--method=clip"]
    assert run_cli("classify", image_directory, *options, "-o", results).exit_code == 0
    first_row = parse_rows(results.read_text())[0]
    label = first_row["top"][-1]["label"]
    corrections.write_text(f"path,label\n{first_row['file']},{label}\nimages/01.png,\n")
    assert run_cli("sort", results, "--into", output_directory, "--move").exit_code == 0

    def classify_sorted_images():
        result = run_cli("classify", output_directory, *options, "--format=jsonl", "--examples", corrections)
        assert result.exit_code == 0, result.output
        return {row["content"]: row["label"] for row in parse_rows(result.stdout)}, result.stderr

    next(output_directory.glob("*/01.png")).unlink()
    label_by_content, messages = classify_sorted_images()
    assert label_by_content[first_row["content"]] == label != first_row["label"]
    assert messages.count("1 corrections are ignored") == 1
    next(output_directory.glob("*/00.png")).unlink()
    assert "2 corrections are ignored" in classify_sorted_images()[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("zebra/a.png", None, "'zebra', which is not among"),
        ("dog/a.png", b"junk", r"a\.png: not an image"),
        ("a.png", None, "has no label"),
    ],
)
def test_invalid_example_is_named(fp32_backbone, tmp_path, name, content, message):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content) if content else make_test_image(0).save(path)
    with pytest.raises(DopError, match=message):
        Classifier(LABELS, fp32_backbone, examples=tmp_path)


def test_adapt_returns_new_classifier_independent_of_input_order(fp32_backbone, paths, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_SAMPLE_SIZE", 110)
    original = Classifier(CLASS_NAMES, fp32_backbone, method="ensemble")
    original_rows = list(original.classify_many(paths))
    ordered, shuffled = original.adapt(iter(paths)), original.adapt(iter(random.Random(0).sample(paths, len(paths))))
    assert ordered.adaptation.key == shuffled.adaptation.key != original.adaptation.key
    assert list(ordered.classify_many(paths)) == list(shuffled.classify_many(paths)) != original_rows
    assert list(original.classify_many(paths)) == original_rows


def test_adapt_without_store_encodes_each_image_once(fp32_backbone, paths, encoded_view_counts, empty_cache):
    adapted = Classifier(CLASS_NAMES, fp32_backbone, method="ensemble", store=False).adapt(paths)
    assert len(list(adapted.classify_many(paths))) == 120
    assert sum(encoded_view_counts) == 120
    assert not (empty_cache / "features").exists()


def test_adapt_on_too_few_images_changes_nothing(fp32_backbone, image_directory, caplog):
    original = Classifier(LABELS, fp32_backbone)
    adapted = original.adapt(image_directory)
    assert list(adapted.classify_many(image_directory)) == list(original.classify_many(image_directory))
    assert "adaptation was skipped" in caplog.text


def test_corrections_enable_adaptation_in_classify_and_serve(
    run_cli, model_options, fp32_backbone, labelled_directory, paths, tmp_path, encoded_view_counts
):
    from dop_rt.server.label_sets import LabelSets

    corrections = tmp_path / "corrections.csv"
    rows = [f"{paths[40 * index]},{name}\n" for index, name in enumerate(CLASS_NAMES)]
    corrections.write_text("".join(["path,label\n", *rows]))
    unadapted = Classifier(CLASS_NAMES, fp32_backbone, method="ensemble", examples=corrections)
    expected = unadapted.adapt(paths)
    assert expected.adaptation.key != unadapted.adaptation.key

    options = [*model_options, *(f"--label={name}" for name in CLASS_NAMES), "--method=ensemble", "--format=jsonl"]
    result = run_cli("classify", labelled_directory, *options, "--examples", corrections)
    assert {row["run"].partition("-")[2] for row in parse_rows(result.stdout)} == {expected.adaptation.key[:6]}

    config = ClassifierConfig.from_options(validate_labels(CLASS_NAMES), method="ensemble", examples=corrections)
    label_sets = LabelSets(config, ServerLimits(), (fp32_backbone, None))
    assert label_sets.default_classifier.adaptation.key == expected.adaptation.key
    encoded_view_counts.clear()
    with_template = asyncio.run(label_sets.get_classifier(None, "a map of {}"))
    with_client_labels = asyncio.run(label_sets.get_classifier(["cat", *CLASS_NAMES], None))
    label_sets.close()
    assert with_template.adaptation.key == expected.adaptation.key
    assert with_client_labels.adaptation.key == unadapted.adaptation.key
    assert not encoded_view_counts


def test_multi_label_score_is_independent_of_other_labels(backbone_and_reference):
    (backbone, _), image = backbone_and_reference, make_test_image(0)
    joint = Classifier(LABELS, backbone, multi_label=True).classify(image)
    separate_scores = [Classifier([label], backbone, multi_label=True).classify(image).score for label in LABELS]
    np.testing.assert_allclose(get_scores(joint), separate_scores, atol=1e-5)
    threshold = float(np.mean(sorted(separate_scores)[1:3]))
    filtered = Classifier(LABELS, backbone, multi_label=True, min_score=threshold, top_k=1).classify(image)
    assert filtered.to_dict()["labels"] == [label for label, _ in joint.top[:3]]
    assert (filtered.label, len(filtered.top)) == (joint.top[0].label, 1)
    assert joint.labels == tuple(label for label, score in joint.top if score >= 0.5)


def test_interrupted_adapted_run_resumes_to_same_rows(run_cli, cli_options, labelled_directory, tmp_path):
    output = tmp_path / "out.jsonl"
    command = ["classify", labelled_directory, *cli_options, "--adapt", "--method=ensemble", "-o", output]
    assert run_cli(*command).exit_code == 0
    complete_text = output.read_text()
    output.write_text("".join(complete_text.splitlines(keepends=True)[:50]))
    assert "50 already done" in run_cli(*command).stderr
    for actual, expected in zip(parse_rows(output.read_text()), parse_rows(complete_text), strict=True):
        assert (actual["label"], actual["run"]) == (expected["label"], expected["run"])
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-4)


def test_summary_suggests_multi_label_when_no_label_matches(run_cli, cli_options, image_directory):
    assert "--multi-label" in run_cli("classify", image_directory, *cli_options).stderr
    result = run_cli("classify", image_directory, *cli_options, "--multi-label", "--format=jsonl")
    assert "--multi-label" not in result.stderr
    assert all(isinstance(row["labels"], list) for row in parse_rows(result.stdout))
    result = run_cli("classify", image_directory, *cli_options, "--multi-label", "--adapt")
    assert_cli_error(result, 2, "cannot be combined")


def test_summary_selects_no_second_engine(run_cli, clip_bundle, image_directory, empty_cache):
    options = ["--bundle", clip_bundle, "--device=cpu", "--label=a", "--label=b", "--method=clip"]
    assert run_cli("classify", image_directory, *options).stderr.count(" on cpu") == 1


def test_eval_excludes_shots_from_test_images(run_cli, model_options, labelled_directory):
    report = json.loads(run_cli("eval", labelled_directory, *model_options, "--shots=16", "--json").stdout)
    accuracies = {name: metrics["accuracy"] for name, metrics in report["methods"].items()}
    assert (report["images"], list(accuracies)) == (120 - 48, ["clip", "dop, from text alone", "dop"])
    assert accuracies["dop"] > accuracies["dop, from text alone"] + 0.2


def test_eval_multi_label_matches_scikit_learn(run_cli, model_options, fp32_backbone, image_directory, tmp_path):
    from sklearn.metrics import average_precision_score

    images, targets = sorted(image_directory.iterdir()), np.random.default_rng(0).random((12, 2)) < 0.5
    labels, dataset = ["cat", "dog"], tmp_path / "dataset"
    for image, target in zip(images, targets, strict=True):
        for name in np.array(labels)[target].tolist() or ["(none of these)"]:
            (dataset / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, dataset / name)
    report = json.loads(run_cli("eval", dataset, *model_options, "--multi-label", "--min-score=0", "--json").stdout)
    predictions = Classifier(labels, fp32_backbone, multi_label=True).classify_many(images)
    metrics = report["methods"]["dop"]
    assert {key: metrics[key] for key in ("images", "recall", "precision", "f1", "map")} == pytest.approx(
        {
            "images": 12,
            "recall": 1,
            "precision": targets.mean(),
            "f1": 2 * targets.sum() / (24 + targets.sum()),
            "map": average_precision_score(targets, [get_scores(row, labels) for row in predictions]),
        }
    )
