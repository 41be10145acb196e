import json
import shutil
import time

import pytest
from PIL import Image

from dop_rt import Classifier
from dop_rt.cli.evaluate import parse_method
from dop_rt.evaluation.presets import DATASETS
from tests.evaluation.helpers import write_dataset
from tests.helpers import assert_cli_error


@pytest.fixture
def dataset_directory(tmp_path):
    """Two domains with two classes of ten images."""
    return write_dataset(tmp_path / "dataset", "art/dog", "art/horse", "photo/dog", "photo/horse", image_count=10)


@pytest.fixture
def adapted_image_counts(monkeypatch):
    """A list that gains the number of images of each call of `Classifier.adapt`."""
    counts, adapt = [], Classifier.adapt

    def count_images(classifier, images):
        counts.append(len(images))
        return adapt(classifier, images)

    monkeypatch.setattr(Classifier, "adapt", count_images)
    return counts


def test_parse_method_applies_dataset_preset():
    settings = parse_method("paper:vdl=false", DATASETS["office-home"], {})
    assert (settings.styles, settings.rho, settings.vdl) == (50, 0.2, False)
    assert parse_method("paper", DATASETS["vlcs"], {}).styles == 2
    assert parse_method("clip", DATASETS["vlcs"], {"styles": 3}).styles == 0


def test_parse_method_applies_template_except_to_baseline():
    template = "a map of {}"
    overrides = {"template": template}
    actual = {name: parse_method(name, None, overrides).template for name in ("clip", "ensemble", "dop")}
    assert actual == {"clip": "", "ensemble": template, "dop": template}
    assert parse_method("clip", None, overrides, is_only_method=True).template == template


def test_eval_matches_classifier_and_shares_views(
    run_cli, model_options, dataset_directory, fp32_backbone, encoded_view_counts, empty_cache, monkeypatch
):
    monkeypatch.setattr(Classifier, "warm_up", lambda _: None)
    monkeypatch.setattr("dop_rt.evaluation.run._measure_view_ms", lambda _: 1000)
    result = run_cli("eval", dataset_directory, *model_options, "--method=clip,ensemble,dop:exit_margin=0", "--json")
    assert sum(encoded_view_counts) == 2 * 40  # `clip` uses a different first view
    metrics = json.loads(result.stdout)["methods"]["dop:exit_margin=0"]
    assert metrics["ms_per_image"] > 1000  # every view came from the store, and was charged
    classifier = Classifier(["dog", "horse"], fp32_backbone, method="ensemble")
    for domain in ("art", "photo"):
        paths = list(dataset_directory.glob(f"{domain}/*/*"))
        correct_count = sum(classifier.classify(path).label == path.parent.name for path in paths)
        assert metrics["domains"][domain] == correct_count / len(paths)
    assert metrics["interval"][0] < metrics["accuracy"] < metrics["interval"][1]


def test_eval_runs_only_the_requested_method(
    run_cli, model_options, dataset_directory, encoded_view_counts, empty_cache, monkeypatch
):
    monkeypatch.setattr(Classifier, "warm_up", lambda _: None)
    report = json.loads(run_cli("eval", dataset_directory, *model_options, "--method=ensemble", "--json").stdout)
    assert sum(encoded_view_counts) == 40
    assert (list(report["methods"]), report["baseline"]) == (["ensemble"], "ensemble")
    assert report["methods"]["ensemble"]["fixed"] == report["methods"]["ensemble"]["broken"] == 0


def test_eval_min_score_matches_classifier(run_cli, model_options, dataset_directory, fp32_backbone):
    paths = sorted(dataset_directory.glob("*/*/*"))
    classifier = Classifier(["dog", "horse"], fp32_backbone, method="ensemble")
    median = sorted(predictions := list(classifier.classify_many(paths)), key=lambda item: item.score)[20]
    min_score = median.score - 1e-5
    labels = [item.label if item.label != median.label or item.score >= min_score else None for item in predictions]
    is_correct = [label == path.parent.name for label, path in zip(labels, paths, strict=True) if label]

    options = ["--method=ensemble", f"--min-score={median.label}={min_score}", "--json"]
    metrics = json.loads(run_cli("eval", dataset_directory, *model_options, *options).stdout)["methods"]["ensemble"]
    assert metrics["at_min_score"]["images"] == len(is_correct) < 40
    assert metrics["at_min_score"]["accuracy"] == pytest.approx(sum(is_correct) / len(is_correct))
    assert metrics["accuracy"] == pytest.approx(metrics["thresholds"][0]["accuracy"])


def test_eval_rewords_one_class_and_keeps_the_others(run_cli, model_options, dataset_directory):
    def compute_thresholds(*options):
        result = run_cli("eval", dataset_directory, *model_options, "--method=ensemble", "--json", *options)
        return json.loads(result.stdout)["methods"]["ensemble"]["thresholds"]

    actual = compute_thresholds("--label=dog = puppy", "--min-score=horse=0.9")
    assert actual == compute_thresholds("--label=dog = puppy", "--label=horse") != compute_thresholds()


def test_eval_holds_out_copies_of_the_examples(run_cli, model_options, dataset_directory, tmp_path):
    examples = shutil.copytree(dataset_directory / "art", tmp_path / "examples")
    result = run_cli("eval", dataset_directory, *model_options, "--method=ensemble", "--examples", examples, "--json")
    report = json.loads(result.stdout)
    assert (report["images"], list(report["methods"]["ensemble"]["domains"])) == (20, ["photo"])
    assert report["baseline"] == "ensemble, from text alone"


def test_eval_corrections_replace_dataset_labels(run_cli, model_options, dataset_directory, tmp_path):
    corrections = tmp_path / "corrections.csv"
    corrections.write_text("path,label\ndataset/art/dog/0.png,horse\ndataset/art/dog/1.png,(none of these)\n")
    options = ["--method=ensemble", "--corrections", corrections, "--json"]
    metrics = json.loads(run_cli("eval", dataset_directory, *model_options, *options).stdout)["methods"]["ensemble"]
    assert {name: counts["images"] for name, counts in metrics["per_class"].items()} == {"dog": 18, "horse": 21}


def test_eval_multi_label_learns_from_shots_and_plots(run_cli, model_options, tmp_path):
    dataset = write_dataset(tmp_path / "dataset", "$\\dog$", "horse", "(none of these)", image_count=6)
    shutil.copy(dataset / "horse" / "0.png", dataset / "$\\dog$" / "both.png")
    options = ["--multi-label", "--method=ensemble", "--shots=2", "--plot", tmp_path / "plot.svg"]
    result = run_cli("eval", dataset, *model_options, *options, "--json")
    zero_shot, few_shot = json.loads(result.stdout)["methods"].values()
    assert 12 <= few_shot["images"] == zero_shot["images"] <= 13  # both classes may draw the same image
    assert few_shot["thresholds"] != zero_shot["thresholds"]
    assert (result.exit_code, "$\\dog$" in (tmp_path / "plot.svg").read_text()) == (0, True)
    assert "best --min-score" in run_cli("eval", dataset, *model_options, *options[:2]).stdout


def test_eval_resumes_after_interrupt(run_cli, model_options, dataset_directory, empty_cache, monkeypatch):
    classify_many = Classifier.classify_many

    def interrupt_last_chunk(classifier, paths):
        if len(paths) < 32:
            raise KeyboardInterrupt
        return classify_many(classifier, paths)

    time.sleep(0.06)  # a file that is newer than the timestamp resolution has no change stamp
    arguments = ("eval", dataset_directory, *model_options, "--method=clip")
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "classify_many", interrupt_last_chunk)
        assert run_cli(*arguments, "--batch-size=8").exit_code == 130
    assert "32 images were already done" in run_cli(*arguments).stderr
    assert "already done" not in run_cli(*arguments, "--fresh").stderr


def test_eval_prints_table_and_warnings_and_writes_plot(run_cli, model_options, dataset_directory, tmp_path):
    (dataset_directory / "art" / "dog" / "0.png").write_bytes(b"")
    uninformative_labels = ["--label=dog = thing", "--label=horse = object"]
    result = run_cli("eval", dataset_directory, *model_options, *uninformative_labels, "--plot", tmp_path / "plot.png")
    method_table, *diagnosis_tables = result.stdout.strip().split("\n\n")
    assert [line.split()[0] for line in method_table.splitlines()] == ["method", "clip", "dop"]
    assert [table.split()[0] for table in diagnosis_tables] == ["class", "confusion", "--min-score"]
    assert "add --label '" in result.stderr
    assert "near chance level" in result.stderr
    assert "0.png was skipped: the file is empty" in result.stderr
    assert (result.exit_code, Image.open(tmp_path / "plot.png").format) == (1, "PNG")


@pytest.mark.parametrize(
    ("option", "expected_counts"),
    [("--examples=corrections.csv", [39]), ("--adapt", [40]), ("--examples=dataset/art", []), ("--shots=2", [])],
)
def test_eval_adapts_only_with_adapt_or_corrections(
    run_cli, model_options, dataset_directory, adapted_image_counts, tmp_path, monkeypatch, option, expected_counts
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corrections.csv").write_text("path,label\ndataset/art/dog/0.png,dog\n")
    report = json.loads(run_cli("eval", dataset_directory, *model_options, option, "--json").stdout)
    assert list(report["methods"]) == ["clip", "dop, from text alone", "dop"]
    assert adapted_image_counts == expected_counts


def test_eval_adapts_clip_if_it_is_the_only_method(run_cli, model_options, dataset_directory):
    result = run_cli("eval", dataset_directory, *model_options, "--method=clip", "--shots=8", "--json")
    metrics = json.loads(result.stdout)["methods"]
    assert list(metrics) == ["clip, from text alone", "clip"]
    assert metrics["clip, from text alone"]["fixed"] == metrics["clip, from text alone"]["broken"] == 0


def test_eval_does_not_escalate_the_baseline(run_cli, model_options, dataset_directory, siglip_bundle):
    options = ["--method=clip", "--shots=8", "--escalate", siglip_bundle, "--json"]
    metrics = json.loads(run_cli("eval", dataset_directory, *model_options, *options).stdout)["methods"]
    assert metrics["clip, from text alone"]["escalated"] == 0
    assert metrics["clip"]["escalated"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shots=1", "--examples=."], "not both"),
        (["--examples=."], "none is left to evaluate"),
        (["--multi-label", "--adapt"], "cannot be combined"),
        (["--min-score=cat=0.5"], "'cat'"),
        (["--label=cat = feline"], "not among the labels"),
        (["-o", "out.txt"], "must be a .jsonl"),
        (["-o", "missing/out.csv"], "existing directory"),
        (["--method=dop:unknown=1"], "unknown setting"),
        (["--shots=1"], "at least 2 images"),
    ],
)
def test_eval_rejects_invalid_options(run_cli, model_options, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_dataset(tmp_path, "dog", "horse"))
    assert_cli_error(run_cli("eval", tmp_path, *model_options, *options), 2, message)
