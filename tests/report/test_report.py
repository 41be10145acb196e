"""The `report` command and the data that it embeds. test_report_page.py tests the page in a browser."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import SHARED, assert_cli_error, needs_shared
from tests.report.page_helpers import read_page_data


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_report_counts_all_rows_and_selects_least_confident_of_every_label(run_cli, tmp_path):
    rows = [
        {"path": f"{index}.png", "label": f"label {index // 500}", "score": index / 20_000} for index in range(20_000)
    ]
    results_path = write_rows(tmp_path / "out.jsonl", reversed(rows))
    results_path.write_text(results_path.read_text() + '{"path": "to')
    stderr = run_cli("report", results_path, "--images", 100).stderr
    assert "last line" in stderr
    assert "100 images cannot be read" in stderr
    data = read_page_data(tmp_path / "out.html")
    selected_indices = [int(image["path"].removesuffix(".png")) for image in data["images"]]
    assert data["classifiedCount"] == 20_000
    assert len(selected_indices) == 100
    assert selected_indices == sorted(selected_indices)
    assert {*range(50), *range(0, 20_000, 500)} <= set(selected_indices)
    assert [label["count"] for label in data["labels"]] == [500] * 40
    bins = [item for label in data["labels"] for item in label["histogram"]]
    for stop in data["sliderStops"]:
        assert sum(count for edge, count in bins if edge >= stop) == sum(row["score"] >= stop for row in rows)


def test_multi_label_report_selects_both_sides_of_threshold_for_every_label(run_cli, tmp_path):
    def make_row(label, thousandths):
        top = [{"label": label, "score": thousandths / 1000}]
        prediction = {"label": label, "labels": [label]} if thousandths >= 500 else {"label": None, "labels": []}
        return {"path": f"{label}{thousandths}", **top[0], "top": top, **prediction}

    rows = [make_row("a", thousandths) for thousandths in range(400, 600)]
    rows += [make_row("b", thousandths) for thousandths in (10, 100, 900, 990)]
    run_cli("report", write_rows(tmp_path / "out.jsonl", rows), "--images", 8)
    selected_paths = {image["path"] for image in read_page_data(tmp_path / "out.html")["images"]}
    assert {"a499", "a500", "b100", "b900"} <= selected_paths


def test_corrected_images_do_not_count_toward_image_limit(run_cli, tmp_path):
    rows = [{"path": str(tmp_path / f"{index}.png"), "label": "dog", "score": index / 10} for index in range(10)]
    corrections_path = tmp_path / "corrections.csv"
    corrections_path.write_text("path,label\n0.png,cat\n1.png,\n")
    run_cli("report", write_rows(tmp_path / "out.jsonl", rows), "--images", 3, "--corrections", corrections_path)
    selected_paths = [image["path"] for image in read_page_data(tmp_path / "out.html")["images"]]
    assert selected_paths == [row["path"] for row in rows[:5]]


@needs_shared
@pytest.mark.parametrize("file_name", ["results-1.jsonl", "results-1.csv"])
def test_report_reads_released_results_in_original_and_new_directory(run_cli, tmp_path, file_name):
    released_directory = SHARED / "released"
    original_path = released_directory / file_name
    for arguments in ([original_path], [shutil.copy(original_path, tmp_path), "--root", released_directory]):
        assert run_cli("report", *arguments, "-o", tmp_path / "out.html").exit_code == 0
        first_image, second_image = read_page_data(tmp_path / "out.html")["images"]
        assert first_image["top"] == [["dog", 0.955801], ["house", 0.043212], ["horse", 0.000987]]
        assert second_image["file"] == str((released_directory / "images" / "b.png").resolve())
        assert first_image["thumbnail"] != second_image["thumbnail"]
        assert "the file ends before the image does" in (tmp_path / "out.html").read_text()  # stored in the results


def test_report_rejects_unrelated_inputs_and_protects_existing_files(run_cli, image_directory, tmp_path):
    text_path = tmp_path / "notes.txt"
    text_path.write_text("mine\n")
    empty_image_path = image_directory / "empty.png"
    empty_image_path.touch()
    rows = [{"path": "images/00.png", "label": "dog", "score": 1}, {"path": "images/empty.png", "error": "empty"}]
    results_path = write_rows(tmp_path / "out.jsonl", rows)
    corrections_path = tmp_path / "corrections.csv"
    corrections_path.write_text("path,label\nimages/01.png,dog\n")
    symlink_path = tmp_path / "link.html"
    symlink_path.symlink_to(image_directory / "00.png")

    assert_cli_error(run_cli("report", text_path), 2, "not a results file")
    assert_cli_error(run_cli("report", results_path, "--corrections", text_path), 2, "not a corrections file")
    assert_cli_error(run_cli("report", results_path, "-o", text_path), 2, "--overwrite")
    for output_path, role in [
        (results_path, "the results file"),
        (corrections_path, "the corrections file"),
        (symlink_path, "one of the images"),
        (empty_image_path, "one of the images"),
        (image_directory / "01.png", "one of the images"),
    ]:
        original_bytes = output_path.read_bytes()
        result = run_cli("report", results_path, "--corrections", corrections_path, "-o", output_path, "--overwrite")
        assert_cli_error(result, 2, role)
        assert output_path.read_bytes() == original_bytes
    assert text_path.read_text() == "mine\n"

    assert run_cli("report", results_path).exit_code == 0
    assert run_cli("report", results_path).exit_code == 0  # replacing a report needs no --overwrite
    assert run_cli("report", results_path, "-o", text_path, "--overwrite").exit_code == 0
    assert read_page_data(text_path)["classifiedCount"] == 1


def test_report_does_not_show_other_content_for_a_row(run_cli, image_directory, tmp_path):
    row = {"path": "images/00.png", "label": "dog", "score": 1, "content": "sha256:" + "0" * 24}
    assert "have changed" in run_cli("report", write_rows(tmp_path / "out.jsonl", [row])).stderr
    (image,) = read_page_data(tmp_path / "out.html")["images"]
    assert (image["content"], image["thumbnail"], image["url"]) == (row["content"], None, None)


def test_report_does_not_import_torch(image_directory, tmp_path):
    results_path = write_rows(tmp_path / "out.jsonl", [{"path": "images/00.png", "label": "dog", "score": 1}])
    command = [sys.executable, "-X", "importtime", "-m", "dop_rt", "report", results_path]
    imported_modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "jinja2" in imported_modules
    assert "torch" not in imported_modules
