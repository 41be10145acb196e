"""The commands that the page shows after a download."""

import shlex
from pathlib import Path

import pytest

from tests.helpers import LABELS, make_test_image
from tests.report.page_helpers import download_corrections, read_csv_rows, read_page_data, send_keys


@pytest.fixture
def run_shown_command(run_cli, page, tmp_path, monkeypatch):
    """A function that runs the page's command for a subcommand, from the download directory."""

    def run_shown_command(subcommand):
        command = page.text_content(f"#{subcommand}-command")
        tokens = shlex.split(command.replace("~/Downloads", str(tmp_path / "Downloads")))
        monkeypatch.chdir(tokens[1] if tokens[0] == "cd" else tmp_path / "Downloads")
        result = run_cli(*tokens[tokens.index("dop-rt") + 1 :])
        assert result.exit_code == 0, result.output

    return run_shown_command


def select_label(page, file_name, label):
    page.fill("#path-filter", file_name)
    send_keys(page, "Enter /")
    page.fill("#search", label)
    send_keys(page, "Enter")


@pytest.mark.parametrize(
    ("input_path", "results_name"),
    [(".", "Ada's shots.jsonl"), ("../images", "out.csv")],
)
def test_shown_commands_work_for_two_rounds(
    run_cli, run_shown_command, cli_options, page, image_directory, tmp_path, monkeypatch, input_path, results_name
):
    monkeypatch.chdir(image_directory)
    page_path = tmp_path / "review.html"
    assert run_cli("classify", input_path, *cli_options, "--top-k=2", "-o", results_name).exit_code == 0
    assert run_cli("report", results_name, "-o", page_path, "--images", 20).exit_code == 0
    predictions = {Path(image["path"]).name: image["labels"][0] for image in read_page_data(page_path)["images"]}
    other_labels = {name: sorted(set(LABELS) - {label}) for name, label in predictions.items()}
    rounds = [
        {"00.png": predictions["00.png"], "01.png": other_labels["01.png"][0]},
        {"01.png": other_labels["01.png"][1], "02.png": predictions["02.png"]},
    ]
    expected_labels = {}
    page.goto(page_path.as_uri())
    for round_index, answers in enumerate(rounds):
        for file_name, label in answers.items():
            select_label(page, file_name, label)
        expected_labels |= answers
        progress = page.inner_text("#progress")
        corrections_path = download_corrections(page, tmp_path / "Downloads")
        make_test_image(12 + round_index).save(image_directory / f"{12 + round_index}.png")
        assert page.text_content("#report-command").endswith(f"-o {page_path} --images 20")
        for subcommand in ("classify", "sort", "report"):
            run_shown_command(subcommand)

        sorted_files = list(image_directory.glob("sorted-*/*/*.png"))
        assert len(sorted_files) == 13 + round_index
        assert {path.name: path.parent.name for path in sorted_files}.items() >= expected_labels.items()
        page.reload()
        assert page.inner_text("#totals") == f"{13 + round_index} classified, 0 failed"
        assert page.inner_text("#progress") == progress

    page.evaluate("localStorage.clear()")
    page.reload()
    assert page.inner_text("#progress") == "0 confirmed, 0 corrected, 3 reviewed earlier"
    assert sorted(read_csv_rows(download_corrections(page, tmp_path))) == sorted(read_csv_rows(corrections_path))


def test_results_files_get_different_output_directories(run_cli, cli_options, image_directory, tmp_path):
    output_directories = set()
    for results_name in ("pets.csv", "pets.jsonl", "rooms.csv"):
        run_cli("classify", image_directory / "00.png", *cli_options, "-o", tmp_path / results_name)
        run_cli("report", tmp_path / results_name, "-o", tmp_path / "out.html")
        output_directories.add(read_page_data(tmp_path / "out.html")["commands"]["sort"].partition("--into ")[2])
    assert len(output_directories) == 3


def test_page_omits_working_directory_and_cluster_address(
    run_cli, model_options, image_directory, tmp_path, monkeypatch
):
    (tmp_path / "labels.txt").write_text("dog\nhorse\n")
    (tmp_path / "private").mkdir()
    monkeypatch.chdir(tmp_path / "private")
    arguments = ["../images", "--labels=../labels.txt", "--label=--ray", "--no-store", "-o../out.csv", *model_options]
    assert run_cli("classify", *arguments).exit_code == 0
    sidecar_path = tmp_path / ".out.csv.dop-rt.json"
    sidecar_path.write_text(sidecar_path.read_text().replace('"--no-store"', '"--no-store", "--ray", "private:6379"'))
    assert run_cli("report", "../out.csv").exit_code == 0
    assert "private:6379" not in (tmp_path / "out.html").read_text()
    assert str(tmp_path / "private") not in (tmp_path / "out.html").read_text()

    monkeypatch.chdir(image_directory)
    _, subcommand, _, _, *shown_arguments = shlex.split(read_page_data(tmp_path / "out.html")["commands"]["classify"])
    assert "--no-store" in shown_arguments
    assert "12 already done" in run_cli(subcommand, *shown_arguments).stderr


def test_moved_images_are_shown_and_corrected_in_their_output_directory(
    run_cli, run_shown_command, cli_options, page, image_directory, tmp_path
):
    results_path, page_path = tmp_path / "out.csv", tmp_path / "out.html"
    run_cli("classify", image_directory, *cli_options, "-o", results_path)
    run_cli("report", results_path)
    expected_thumbnails = [image["thumbnail"] for image in read_page_data(page_path)["images"]]
    assert run_cli("sort", results_path, "--into", tmp_path / "library", "--move").exit_code == 0
    make_test_image(20).save(image_directory / "00.png")
    run_cli("report", results_path)
    data = read_page_data(page_path)
    assert [image["thumbnail"] for image in data["images"]] == expected_thumbnails
    assert {image["url"] for image in data["images"]} == {path.as_uri() for path in tmp_path.glob("library/*/*.png")}

    (sorted_path,) = tmp_path.glob("library/*/01.png")
    corrected_label = next(label for label in LABELS if label != sorted_path.parent.name)
    page.goto(page_path.as_uri())
    select_label(page, str(sorted_path), corrected_label)
    download_corrections(page, tmp_path / "Downloads")
    for command in page.locator("#next-commands pre").all():
        run_shown_command(command.get_attribute("id").removesuffix("-command"))
    assert [path.parent.name for path in tmp_path.glob("library/*/01.png")] == [corrected_label]
