import os
import shutil
import subprocess

import pytest

from dop_rt import DopError
from dop_rt.results.overwrite_check import OverwriteGuard
from tests.helpers import COMMAND, assert_cli_error, count_lines


@pytest.mark.parametrize("create_link", [None, os.symlink, os.link], ids=["path", "symbolic link", "hard link"])
@pytest.mark.parametrize("input_name", ["labels.txt", "images/07.png", "bundle/manifest.json"])
def test_classify_refuses_to_overwrite_input(run_cli, clip_bundle, image_directory, tmp_path, input_name, create_link):
    (tmp_path / "labels.txt").write_text("dog\ncat\n")
    (tmp_path / "bundle").mkdir()
    shutil.copy(clip_bundle / "manifest.json", tmp_path / "bundle")
    original_bytes = (tmp_path / input_name).read_bytes()
    output_path = image_directory / ".." / input_name
    if create_link:
        output_path = tmp_path / "output"
        create_link(tmp_path / input_name, output_path)
    inputs = [image_directory, "--labels", tmp_path / "labels.txt", "--bundle", tmp_path / "bundle"]
    result = run_cli("classify", *inputs, "-o", output_path, "--format=csv", "--overwrite")
    assert_cli_error(result, 2, "was not modified")
    assert (tmp_path / input_name).read_bytes() == original_bytes


def test_classify_refuses_to_overwrite_stdin_or_listed_image(run_cli, cli_options, image_directory, tmp_path):
    text = f"{image_directory}/00.png\n{image_directory}/01.png\n"
    list_path = tmp_path / "list.txt"
    list_path.write_text(text)
    command = ["classify", "-", *cli_options, "--overwrite", "--format=csv", "-o"]
    with list_path.open() as file:
        result = subprocess.run([*COMMAND, *command, list_path], stdin=file, capture_output=True, timeout=60)
    assert result.returncode == 2
    assert b"list on standard input" in result.stderr
    assert_cli_error(run_cli(*command, list_path, input=text), 2, "list on standard input")
    assert_cli_error(run_cli(*command, image_directory / "01.png", input=text), 2, "one of the images")
    assert list_path.read_text() == text


def test_classify_skips_results_file_in_input_directory(run_cli, cli_options, image_directory):
    output_path = image_directory / "r.jsonl"
    for _ in range(2):
        assert run_cli("classify", *image_directory.iterdir(), *cli_options, "-o", output_path).exit_code == 0
    assert run_cli("classify", image_directory, *cli_options, "-o", output_path, "--overwrite").exit_code == 0
    assert count_lines(output_path) == 12


def test_plot_refuses_to_overwrite_input(run_cli, image_directory, tmp_path):
    assert_cli_error(run_cli("eval", tmp_path, "--plot", image_directory / "00.png"), 2, "one of the images")
    (tmp_path / "labels.svg").write_text("dog\ncat\n")
    result = run_cli("styles", "--labels", tmp_path / "labels.svg", "--plot", tmp_path / "labels.svg")
    assert_cli_error(result, 2, "the labels file")


def test_check_options_protects_examples_and_weights(image_directory, tmp_path):
    corrections_path = tmp_path / "corrections.csv"
    corrections_path.write_text("path,label\nimages/00.png,dog\n")
    for output_path, options in [
        (corrections_path, {"examples": corrections_path}),
        (image_directory / "00.png", {"examples": corrections_path}),
        (image_directory / "00.png", {"examples": tmp_path}),
        (corrections_path, {"backbone": f"ViT-B-16:{corrections_path}"}),
    ]:
        with pytest.raises(DopError, match="was not modified"):
            OverwriteGuard(output_path).check_options(options)
    OverwriteGuard(corrections_path).check_options({"examples": tmp_path})
