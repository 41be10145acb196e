import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from dop_rt import Classifier
from dop_rt.data.content_id import compute_content_id
from dop_rt.results import ResultsReader
from tests.evaluation.helpers import write_dataset
from tests.helpers import assert_cli_error

CLASSES = ["=dog", "horse", "house"]  # a spreadsheet would evaluate the first


@pytest.fixture
def run_eval(run_cli, model_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "dataset", *CLASSES, image_count=4)
    return lambda *options: run_cli("eval", "dataset", *model_options, "--method=ensemble", *options)


def read_page_images(run_cli, results_path):
    assert run_cli("report", results_path, "-o", "page.html").exit_code == 0
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', Path("page.html").read_text())[1])["images"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_report_shows_wrong_images_most_confident_first(run_eval, run_cli, fp32_backbone, name):
    predictions = Classifier(CLASSES, fp32_backbone, method="ensemble").classify_many("dataset")
    wrong = [item for item in predictions if item.label != Path(item.path).parent.name]
    wrong.sort(key=lambda item: -item.score)

    assert f"wrote {len(wrong)} disagreements" in run_eval("-o", name).stderr
    rows = list(ResultsReader(Path(name)))
    assert [(row["path"], row["label"]) for row in rows] == [(item.path, item.label) for item in wrong]
    for row, item in zip(rows, wrong, strict=True):
        assert {entry["label"]: entry["score"] for entry in row["top"]} == pytest.approx(dict(item.top), abs=1e-4)
        assert (row["dataset_label"], row["content"]) == (Path(item.path).parent.name, compute_content_id(item.path))
    assert b",=dog" not in Path(name).read_bytes()
    assert run_eval("-o", name).exit_code == 0
    images = read_page_images(run_cli, name)
    assert [image["path"] for image in images] == [item.path for item in wrong]
    assert all(image["thumbnail"] and image["datasetLabels"] != image["labels"] for image in images)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_multi_label_rows_are_the_images_with_other_label_sets(run_eval, fp32_backbone, name):
    classifier = Classifier(CLASSES, fp32_backbone, method="ensemble", multi_label=True)
    confidence_by_path = {}
    for item in classifier.classify_many("dataset"):
        expected = Path(item.path).parent.name
        if item.labels != (expected,):
            confidence_by_path[item.path] = max(1 - score if label == expected else score for label, score in item.top)

    run_eval("--multi-label", "-o", name)
    rows = list(ResultsReader(Path(name)))
    actual = [confidence_by_path[row["path"]] for row in rows]
    assert actual == pytest.approx(sorted(confidence_by_path.values(), reverse=True), abs=1e-4)
    assert all(row["dataset_label"] == [Path(row["path"]).parent.name] for row in rows)


def test_output_replaces_only_its_own_unedited_file(run_eval, run_cli, cli_options):
    assert run_eval("-o", "out.jsonl").exit_code == run_eval("-o", "out.jsonl").exit_code == 0
    row = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    run_cli("classify", "dataset", *cli_options, "-o", "results.jsonl")
    edited_rows = [row | {"label": row["dataset_label"]}, row | {"note": "blurred"}]
    for text in (*(json.dumps(row) + "\n" for row in edited_rows), Path("results.jsonl").read_text(), "{notes", "text"):
        Path("out.jsonl").write_text(text)
        assert_cli_error(run_eval("-o", "out.jsonl"), 2, "--overwrite")
        assert Path("out.jsonl").read_text() == text
    assert run_eval("-o", "out.jsonl", "--overwrite").exit_code == 0


def test_output_never_replaces_an_input(run_eval):
    Path("labels.csv").write_text("label\nhorse\nhouse\n")
    assert_cli_error(run_eval("--labels=labels.csv", "-o", "labels.csv", "--overwrite"), 2, "the labels file")


def test_members_of_an_archive_can_be_reviewed_and_corrected(run_eval, run_cli, model_options):
    shutil.make_archive("shard", "zip", "dataset")
    arguments = ("eval", "shard.zip", *model_options, "--method=ensemble", "--json", "-o", "out.jsonl")
    assert run_cli(*arguments).exit_code == 0
    assert all(image["thumbnail"] for image in read_page_images(run_cli, "out.jsonl"))
    lines = [f"{row['file']},{row['label']},{row['content']}\n" for row in ResultsReader(Path("out.jsonl"))]
    Path("corrections.csv").write_text("".join(["path,label,content\n", *lines]))
    report = json.loads(run_cli(*arguments, "--corrections=corrections.csv").stdout)
    assert (report["methods"]["ensemble"]["accuracy"], Path("out.jsonl").read_text()) == (1, "")


def test_output_never_replaces_a_parquet_dataset(run_eval, run_cli, model_options):
    images = [{"image": path.read_bytes(), "label": path.parent.name} for path in Path("dataset").glob("*/*")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(images), "data.parquet")
    result = run_cli("eval", "data.parquet", *model_options, "-o", "data.parquet", "--overwrite")
    assert_cli_error(result, 2, "was not modified")
    assert run_cli("eval", "data.parquet", *model_options, "--method=ensemble", "--shots=1").exit_code == 0
