import base64
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from dop_rt import Classifier, DopError
from dop_rt.data.sort_history import SortHistory
from dop_rt.evaluation.dataset import read_dataset
from dop_rt.report.image_files import load_image_files
from dop_rt.results import ResultsReader
from tests.helpers import LABELS, assert_cli_error, encode_image, make_test_image, parse_rows
from tests.shards.helpers import SHARD_FORMATS, assert_same_predictions, get_content_id, make_images, write_shard

IMAGES = make_images(12)


def read_rows(path="out.jsonl"):
    return list(ResultsReader(Path(path)))


def read_sorted_files():
    return {str(path.relative_to("sorted")): path.read_bytes() for path in Path("sorted").glob("*/*")}


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_shard_gives_rows_of_loose_files(classify, image_directory, shard_format):
    shard, options = write_shard(f"a.{shard_format}", IMAGES), ["--format=jsonl", "--no-early-exit", "--views=3"]
    rows = parse_rows(classify(shard, *options, "--no-store").stdout)
    assert_same_predictions(rows, parse_rows(classify(image_directory, *options).stdout))
    assert [(row["shard"], row["member"], row["content"]) for row in rows] == [
        (shard.name, name, get_content_id(data)) for name, data in IMAGES.items()
    ]
    if shard_format == "parquet":
        assert [(row["row"], row["columns"]) for row in rows] == [(i, {"label": i % 3}) for i in range(12)]
    piped_rows = parse_rows(classify("-", *options, input=rows[7]["path"]).stdout)
    assert_same_predictions(piped_rows, rows[7:8])
    assert (piped_rows[0]["file"], piped_rows[0]["member"]) == (rows[7]["file"], "07.png")


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_store_spares_reading_images(fp32_backbone, shard_format, trusted_timestamps, monkeypatch):
    shard = write_shard(f"a.{shard_format}", IMAGES)
    classifier = Classifier(LABELS, fp32_backbone)
    expected = classifier.embed(shard)
    monkeypatch.delattr("dop_rt.data.shards.buffered_source.BufferedSource.read_bytes")
    assert (classifier.embed(shard) == expected).all()


@pytest.mark.parametrize(
    ("shard_format", "output"), [("tar", "out.jsonl"), ("zip", "out.csv"), ("parquet", "o.parquet")]
)
def test_finished_shard_is_not_opened_again(classify, shard_format, output, opened_shards):
    os.mkdir("data")
    write_shard(f"data/a.{shard_format}", IMAGES | {"bad.png": b"not an image"})
    write_shard(f"data/b.{shard_format}", make_images(4, 20))
    assert classify("data", "-o", output).exit_code == 1
    first_rows = read_rows(output)
    write_shard(f"data/b.{shard_format}", make_images(2, 22))
    opened_shards.clear()
    result = classify("data", "-o", output)
    assert set(opened_shards) == {f"b.{shard_format}"}
    assert (result.exit_code, "1 failed" in result.stderr, "12 already done" in result.stderr) == (1, True, True)
    rows = read_rows(output)
    assert rows[:13] == first_rows[:13]
    assert [row["member"] for row in rows[13:]] == ["22.png", "23.png"]
    os.remove(f"data/a.{shard_format}")
    assert classify("data", "-o", output).exit_code == 0
    assert read_rows(output) == rows[13:]


@pytest.mark.parametrize("kept_lines", [slice(5), slice(3, None), slice(1, None, 2)])
def test_resume_classifies_only_members_without_row(classify, kept_lines):
    shard, output = write_shard("a.tar", IMAGES), Path("out.jsonl")
    classify(shard, "-o", output)
    expected_rows, lines = read_rows(), output.read_text().splitlines(keepends=True)[kept_lines]
    output.write_text("".join(lines))
    assert f"\n{12 - len(lines)} classified" in classify(shard, "-o", output).stderr
    assert_same_predictions(sorted(read_rows(), key=lambda row: row["path"]), expected_rows)
    assert "\n0 classified" in classify(shard, "-o", output).stderr


def test_truncated_shard_keeps_rows_and_recovers(classify):
    shard = write_shard("a.tar", IMAGES)
    arguments, data = [shard, write_shard("b.zip", make_images(1, 20)), "-o", "out.jsonl"], shard.read_bytes()
    for expected_row_count in (1, 14):
        shard.write_bytes(data[: len(data) // 2])
        assert classify(*arguments).exit_code == 1
        rows = read_rows()
        assert [row["path"] for row in rows if "truncated" in row.get("error", "")] == ["a.tar"]
        assert len(rows) >= expected_row_count
        assert "b.zip/20.png" in [row["path"] for row in rows]
        shard.write_bytes(data)
        assert classify(*arguments).exit_code == 0
        assert sorted(row["member"] for row in read_rows()) == [*IMAGES, "20.png"]


def test_results_follow_moved_project_and_linked_shard(classify):
    os.makedirs("project/data")
    os.rename(write_shard("a.tar", IMAGES), "blob")
    os.symlink(os.path.abspath("blob"), "project/data/a.tar")
    classify("project/data", "-o", "project/out.jsonl")
    os.rename("project", "moved")
    assert "12 already done" in classify("moved/data", "-o", "moved/out.jsonl").stderr
    assert [row["file"] for row in read_rows("moved/out.jsonl")] == [
        os.path.abspath(f"moved/data/a.tar/{name}") for name in IMAGES
    ]


def test_input_shard_is_not_overwritten(classify):
    shard = write_shard("a.parquet", IMAGES)
    data = shard.read_bytes()
    for path in (shard, ".", "*.parquet"):
        assert_cli_error(classify(path, "-o", shard, "--overwrite"), 2, "was not modified")
    assert shard.read_bytes() == data


def test_adaptation_to_shards_equals_that_to_files(classify):
    images = {f"{seed:03}.png": encode_image(make_test_image(seed, (20, 20))) for seed in range(110)}
    shutil.unpack_archive(write_shard("a.zip", images), "loose")
    expected_rows = parse_rows(classify("loose", "--adapt", "--format=jsonl").stdout)
    assert "-" in expected_rows[0]["run"]
    rows = parse_rows(classify(write_shard("a.parquet", images), "--adapt", "--format=jsonl").stdout)
    assert_same_predictions(rows, expected_rows)


def test_api_takes_hugging_face_cells(fp32_backbone, image_directory):
    classifier, path = Classifier(LABELS, fp32_backbone), str(image_directory / "03.png")
    cells = [{"bytes": IMAGES["03.png"], "path": "a.png"}, {"bytes": IMAGES["03.png"]}, {"bytes": None, "path": path}]
    predictions = list(classifier.classify_many(cells))
    assert [prediction.path for prediction in predictions] == ["a.png", None, path]
    assert [prediction.score for prediction in predictions] == pytest.approx(
        [classifier.classify(path).score] * 3, 1e-3
    )
    with pytest.raises(DopError, match="image cell"):
        classifier.classify({"image": cells[0]})


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_report_corrections_and_sort_reach_members(classify, run_cli, shard_format):
    shard = write_shard(f"a.{shard_format}", IMAGES)
    data = shard.read_bytes()
    classify(shard, "-o", "out.csv")
    reader = ResultsReader(Path("out.csv"))
    rows = list(reader)
    for row, image_file in zip(rows[::-1], load_image_files(reader, rows[::-1], SortHistory()), strict=True):
        thumbnail, image = (
            Image.open(io.BytesIO(content)).resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))
            for content in (base64.b64decode(image_file.thumbnail), IMAGES[row["member"]])
        )
        assert thumbnail == pytest.approx(image, abs=5)
    assert run_cli("report", "out.csv", "-o", "report.html").exit_code == 0

    result = run_cli("sort", "out.csv", "--into", "sorted", "--move")
    assert (result.exit_code, shard.read_bytes()) == (0, data), result.stderr
    assert "12 copied instead" in result.stderr
    expected_files = {f"{row['label']}/{row['member']}": IMAGES[row["member"]] for row in rows}
    assert read_sorted_files() == expected_files
    assert "12 already sorted" in run_cli("sort", "out.csv", "--into", "sorted").stderr

    label = next(label for label in LABELS if label != rows[4]["label"])
    with open("corrections.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), (rows[4]["path"], label)])
    assert parse_rows(classify(shard, "--examples=corrections.csv", "--format=jsonl").stdout)[4]["label"] == label
    assert run_cli("sort", "out.csv", "--into", "sorted", "--corrections=corrections.csv").exit_code == 0
    expected_files[f"{label}/04.png"] = expected_files.pop(f"{rows[4]['label']}/04.png")
    assert read_sorted_files() == expected_files


def test_sort_names_copies_safely_and_refuses_changed_member(classify, run_cli):
    write_shard("a.tar", {"../../x.png": IMAGES["00.png"], "changed.png": IMAGES["01.png"]})
    pq.write_table(pa.table({"photo": [encode_image(make_test_image(2), "JPEG")]}), "b.parquet")
    classify("a.tar", "b.parquet", "-o", "out.jsonl")
    write_shard("a.tar", {"../../x.png": IMAGES["00.png"], "changed.png": IMAGES["03.png"]})
    assert "1 changed since" in run_cli("sort", "out.jsonl", "--into", "sorted").stderr
    assert sorted(map(os.path.basename, read_sorted_files())) == ["b-0.jpg", "x.png"]


def test_eval_reads_classes_from_each_kind_of_shard(run_cli, model_options):
    classes = [LABELS[index % 3] for index in range(12)]
    pairs = list(zip(IMAGES.items(), classes, strict=True))
    shutil.unpack_archive(write_shard("a.zip", {f"{label}/{name}": data for (name, data), label in pairs}), "loose")
    class_members = {name.replace("png", "cls"): b"%d\n" % LABELS.index(label) for (name, _), label in pairs}
    write_shard("a.tar", sorted((IMAGES | class_members).items()))
    features = {"info": {"features": {"label": {"names": LABELS, "_type": "ClassLabel"}}}}
    table = pq.read_table(write_shard("a.parquet", IMAGES))
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "a.parquet")
    pq.write_table(pa.table({"image": list(IMAGES.values()), "kind": classes}), "b.parquet")

    for root, options in (("a.parquet", {}), ("b.parquet", {"label_column": "kind"})):
        assert [example.label for example in read_dataset(root, **options).examples] == classes
    with pytest.raises(DopError, match="set --label-column to one of 'kind'"):
        read_dataset("b.parquet")
    options = [*model_options, "--method=ensemble", *(f"--label={label}" for label in LABELS[:3])]
    accuracies = []
    for root in ("loose", "a.zip", "a.tar", "a.parquet"):
        result = run_cli("eval", root, *options)
        assert result.exit_code == 0, result.stderr
        accuracies.append(next(line for line in result.stdout.splitlines() if line.startswith("ensemble")).split()[:2])
    assert accuracies == accuracies[:1] * 4


def test_scan_of_files_and_archives_imports_neither_pyarrow_nor_fsspec(image_directory):
    script = (
        "import sys; from dop_rt.data.input_scanner import iter_images as i; print(len(list(i('.'))), *sys.modules)"
    )
    write_shard("a.tar", IMAGES)
    image_count, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (image_count, {"pyarrow", "fsspec"} & set(modules)) == ("24", set())
