import csv
import os
import signal
import subprocess
import sys

import pytest

from dop_rt.results import ResultsReader
from tests.helpers import (
    COMMAND,
    LABELS,
    assert_cli_error,
    assert_same_rows,
    count_lines,
    make_test_image,
    parse_rows,
    wait_until,
)
from tests.results.fakes import edit_rows

LARGE_IMAGE_COUNT = 600


@pytest.fixture
def large_directory(tmp_path):
    directory = tmp_path / "large"
    directory.mkdir()
    for index in range(LARGE_IMAGE_COUNT):
        make_test_image(index, (20, 20)).save(directory / f"{index:03}.png")
    return directory


def test_classify_prints_rows_errors_and_summary(run_cli, cli_options, image_directory):
    truncated_path = image_directory / "03.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    (image_directory / "notes.txt").write_text("hello")
    result = run_cli("classify", image_directory, *cli_options, "--format=jsonl", "--top-k=2")
    rows = parse_rows(result.stdout)
    assert result.exit_code == 1
    assert [row["path"] for row in rows] == [str(image_directory / f"{index:02}.png") for index in range(12)]
    assert rows.pop(3) == {"path": str(truncated_path), "error": "the image file is truncated"}
    prediction_keys = ["path", "label", "score", "cosine", "top", "style", "views", "backbone"]
    for row in rows:
        assert list(row) == [*prediction_keys, "run", "file", "content", "stamp", "label_checksum"]
        assert (row["top"][0], len(row["top"])) == ({"label": row["label"], "score": row["score"]}, 2)
    for expected_text in ("torch in fp32", "11 classified", "1 failed", "1 skipped (1 .txt)"):
        assert expected_text in result.stderr


def test_classify_gives_same_labels_in_every_format(run_cli, cli_options, image_directory, tmp_path):
    for name in ("out.jsonl", "out.csv"):
        assert run_cli("classify", image_directory, *cli_options, "-o", tmp_path / name).exit_code == 0
    expected = [(row["label"], row["path"]) for row in parse_rows((tmp_path / "out.jsonl").read_text())]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [(row["label"], row["path"]) for row in csv.DictReader(file)] == expected
    result = run_cli("classify", image_directory, *cli_options, "-q")
    for line, (label, path) in zip(result.stdout.splitlines()[1:], expected, strict=True):
        assert line.startswith(label)
        assert line.endswith(path)
    assert not result.stderr


def test_classify_reads_paths_from_stdin(run_cli, cli_options, image_directory):
    non_utf8_path = (image_directory / "00.png").rename(image_directory / os.fsdecode(b"caf\xe9 1.png"))
    stdin_bytes = b"\xef\xbb\xbf" + os.fsencode(non_utf8_path) + b"\r\n\n" + os.fsencode(image_directory / "01.png")
    result = run_cli("classify", "-", *cli_options, "--format=jsonl", input=stdin_bytes)
    assert [row["path"] for row in parse_rows(result.stdout)] == [str(non_utf8_path), str(image_directory / "01.png")]


def test_resume_classifies_only_new_images(run_cli, cli_options, image_directory, tmp_path):
    arguments = ("classify", image_directory, *cli_options, "-o", tmp_path / "out.csv")
    run_cli(*arguments)
    make_test_image(99).save(image_directory / "new.png")
    summary = run_cli(*arguments).stderr
    assert "1 classified" in summary
    assert "12 already done" in summary
    assert_cli_error(run_cli(*arguments, "--seed=1"), 2, "other labels, settings or weights")
    assert count_lines(tmp_path / "out.csv") == 14


def test_metadata_arguments_resume_the_run(run_cli, cli_options, image_directory, tmp_path):
    output_path = tmp_path / "out.jsonl"
    options = [*cli_options, "--min-score=0.25", "--no-eager", "--overwrite", "--exclude=00.*", "--exclude=01.*"]
    run_cli("classify", image_directory, *options, "-o", output_path)
    metadata = ResultsReader(output_path).metadata
    assert (metadata.labels, metadata.min_score) == (LABELS, 0.25)
    assert "--overwrite" not in metadata.arguments
    assert "10 already done, 2 skipped (2 excluded)" in run_cli("classify", *metadata.arguments).stderr


def test_exclude_applies_to_adaptation(run_cli, cli_options, large_directory):
    arguments = ("classify", large_directory, *cli_options, "--adapt", "--format=jsonl")
    actual_rows = parse_rows(run_cli(*arguments, "--exclude=[1-5]*").stdout)
    for path in large_directory.glob("[1-5]*"):
        path.unlink()
    assert "-" in actual_rows[0]["run"]
    assert_same_rows(actual_rows, parse_rows(run_cli(*arguments).stdout))


def test_no_images_error_counts_skipped_files(run_cli, cli_options, image_directory):
    (image_directory / "notes.txt").write_text("hello")
    result = run_cli("classify", image_directory, *cli_options, "--exclude=*.png")
    assert_cli_error(result, 1, "no images were found, 13 skipped (12 excluded, 1 .txt)")


@pytest.mark.parametrize("options", [[], ["--multi-label"]], ids=["single-label", "multi-label"])
def test_edited_label_survives_examples_and_is_sorted(run_cli, cli_options, image_directory, tmp_path, options):
    output_path, image_path = tmp_path / "out.csv", image_directory / "00.png"
    arguments = ("classify", image_directory, *cli_options, *options, "-o", output_path)
    run_cli(*arguments)
    edited_label = next(label for label in LABELS if label != next(iter(ResultsReader(output_path)))["label"])
    edit_rows(output_path, {str(image_path): {"label": edited_label}})
    (tmp_path / "corrections.csv").write_text(f"path,label\n{image_directory / '01.png'},{LABELS[0]}\n")
    result = run_cli(*arguments, "--examples", tmp_path / "corrections.csv")
    assert "12 reclassified, 1 edited labels kept" in result.stderr
    assert run_cli("sort", output_path, "--into", tmp_path / "sorted").exit_code == 0
    assert [path.parent.name for path in (tmp_path / "sorted").glob("*/00.png")] == [edited_label]


def test_repeatedly_interrupted_run_matches_uninterrupted_run(run_cli, cli_options, large_directory, tmp_path):
    arguments = ["classify", str(large_directory), *cli_options, "--no-early-exit", "--views=2"]
    actual_path, expected_path = tmp_path / "actual.jsonl", tmp_path / "expected.jsonl"
    run_cli(*arguments, "-o", expected_path)
    command = [*COMMAND, *arguments, "-o", actual_path, "--batch-size=3"]
    for stop_signal in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        row_count = count_lines(actual_path)
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            wait_until(lambda row_count=row_count: count_lines(actual_path) > row_count)
            process.send_signal(stop_signal)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == (130 if stop_signal == signal.SIGINT else -stop_signal)
    assert count_lines(actual_path) < LARGE_IMAGE_COUNT
    run_cli(*arguments, "-o", actual_path)
    assert_same_rows(parse_rows(actual_path.read_text()), parse_rows(expected_path.read_text()))


def test_classify_exits_silently_on_closed_pipe(cli_options, large_directory):
    command = [*COMMAND, "classify", large_directory, *cli_options, "--format=jsonl", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert parse_rows(process.stdout.readline())[0]["label"] in LABELS
        process.stdout.close()
        assert process.stderr.read() == b""


def test_classify_exits_silently_with_triton_imported(cli_options, image_directory):
    pytest.importorskip("triton")
    script = "import triton; from dop_rt.__main__ import run; run()"
    command = [sys.executable, "-c", script, "classify", image_directory, *cli_options, "-q"]
    process = subprocess.run(command, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_classify_rejects_invalid_arguments(run_cli, cli_options, model_options, image_directory, tmp_path):
    (tmp_path / "labels.txt").write_text("dog\n\n" + "very " * 90)
    (tmp_path / "empty").mkdir()
    for arguments, exit_code, message in [
        ([image_directory, *model_options], 2, "no labels were given"),
        ([image_directory, *model_options, "--labels", tmp_path / "labels.txt"], 2, "line 3"),
        ([tmp_path / "missing", *cli_options], 2, "does not exist"),
        ([image_directory, *cli_options, "-o", tmp_path / "out.xlsx"], 2, "cannot infer the format"),
        ([image_directory, *cli_options, "--rho=2"], 2, "rho must be"),
        ([image_directory, *cli_options, "--workers=2"], 2, "needs --ray"),
        ([tmp_path / "empty", *cli_options], 1, "no images were found"),
    ]:
        assert_cli_error(run_cli("classify", *arguments), exit_code, message)
