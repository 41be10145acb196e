"""Choosing thresholds in the report, and the command that applies them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from dop_rt.results import ResultsReader
from dop_rt.results.label_edits import get_labels
from tests.report.page_helpers import download_corrections, get_gallery_indices, read_page_data, send_keys

SHELL_LABELS = ["=a=0.1", 'it\'s, "b"', "-c $HOME `d` *!"]


def get_selected_labels(page):
    """Return the pressed labels of each card, by file name."""
    cards = page.locator("#gallery .card").evaluate_all(
        """cards => cards.map(card => [
            card.ariaLabel, [...card.querySelectorAll('.choice[aria-pressed=true] bdi')].map(node => node.textContent)
        ])"""
    )
    return {Path(path).name: sorted(labels) for path, labels in cards}


def split_in_shell(command):
    """Return the arguments that a real shell passes to dop-rt."""
    script = f"dop-rt() {{ printf '%s\\0' \"$@\"; }}; {command}"
    return os.fsdecode(subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout).split("\0")[:-1]


def test_label_below_top_k_is_placed_by_its_bounds(run_cli, page, image_directory, tmp_path):
    with (tmp_path / "out.jsonl").open("w") as file:
        for index, score in enumerate([0.6, 0.99]):
            row = {"path": f"images/{index:02}.png", "label": "dog", "labels": ["dog", "cat"], "score": score}
            print(json.dumps(row | {"top": [{"label": "dog", "score": score}]}), file=file)
    run_cli("report", tmp_path / "out.jsonl")
    page.goto((tmp_path / "out.html").as_uri())
    page.select_option("#label-filter", "cat")
    assert page.locator("#gallery h2").all_inner_texts() == ["cat: above 0.50, nearest first"]
    page.fill("#threshold", "95")
    expected_headings = ["cat: below 0.95, nearest first", "cat: may be above or below 0.95; --top-k omitted the score"]
    assert page.locator("#gallery h2").all_inner_texts() == expected_headings
    assert get_selected_labels(page) == {"00.png": ["dog"], "01.png": ["cat", "dog"]}
    assert not page.locator(".use-threshold").count()


def test_slider_separates_scores_above_99_percent(open_report, page):
    open_report([{"dog": score} for score in (0.991, 0.996, 0.9991, 0.99992, 1.0)])
    page.fill("#threshold", "99")
    kept_counts = set()
    for _ in range(12):
        kept_count = sum(map(len, get_selected_labels(page).values()))
        assert f"keeps {kept_count} of 5" in page.inner_text("#threshold-summary")
        kept_counts.add(kept_count)
        page.press("#threshold", "ArrowRight")
    assert kept_counts == {1, 2, 3, 4, 5}
    assert page.inner_text("#threshold-summary code") == "--min-score 1.00"


def test_cards_follow_each_threshold_and_keep_answers(open_report, page):
    open_report()
    send_keys(page, "Enter")
    initial_labels = get_selected_labels(page)
    assert page.is_hidden("#apply-thresholds")
    page.select_option("#label-filter", "cat")
    page.fill("#threshold", "20")
    page.click("#clear-filters")
    page.select_option("#order", "path")
    page.fill("#threshold", "60")
    assert list(get_selected_labels(page).values()) == [["dog"], ["cat"], [], ["dog"], ["cat"]]
    assert page.locator("#gallery .state").all_inner_texts() == ["✓ Confirmed", "", "Loses a label", "", ""]
    assert page.text_content("#threshold-command").endswith("--min-score 0.60 --min-score cat=0.20")
    page.click("#reset-thresholds")
    assert get_selected_labels(page) == initial_labels
    assert page.is_hidden("#apply-thresholds")


def test_image_sets_threshold_and_counts_include_omitted_rows(open_report, page):
    scores = [round(0.5 + index / 1201, 6) for index in range(600)]
    open_report([{"dog": score, "cat": 0.0} for score in scores], "--images", 200)
    page.select_option("#label-filter", "dog")
    page.fill("#threshold", "90")
    assert page.locator("#gallery h2").first.inner_text() == "dog: above 0.90, nearest first"
    index = get_gallery_indices(page)[3]
    send_keys(page, "Escape ArrowRight ArrowRight ArrowRight t")
    expected = f"--min-score dog={scores[index]:g} keeps {600 - index} of 600 images of dog."
    assert page.inner_text("#threshold-summary") == expected
    assert get_gallery_indices(page)[0] == index


@pytest.mark.parametrize("context_options", [{"permissions": ["clipboard-read", "clipboard-write"]}])
@pytest.mark.parametrize(("name", "mode"), [("out.csv", []), ("out.parquet", ["--multi-label"])])
def test_copied_command_gives_the_labels_on_the_cards(
    run_cli, model_options, page, image_directory, tmp_path, encoded_view_counts, name, mode
):
    path = tmp_path / name
    options = [*model_options, *(f"--label={label}" for label in SHELL_LABELS), *mode, "--no-store", "-o", path]
    assert run_cli("classify", image_directory, *options, "--min-score=0", "--min-score==a=0.1=1").exit_code == 0
    for _ in range(2):  # the second page starts from the first one's thresholds
        run_cli("report", path)
        page.goto((tmp_path / "out.html").as_uri())
        for label in SHELL_LABELS:
            page.select_option("#label-filter", label=label)
            page.fill("#threshold", "1")
            if (buttons := page.locator(".use-threshold")).count():
                buttons.nth(buttons.count() // 2).press("Enter")
        page.click("#clear-filters")
        page.select_option("#order", "path")
        expected = get_selected_labels(page)
        assert 0 < sum(map(len, expected.values())) < 12 * (3 if mode else 1)
        page.locator("#apply-thresholds [data-copy]").press("Enter")
        arguments = split_in_shell(page.evaluate("navigator.clipboard.readText()"))
        assert arguments.count("--min-score") == 3 + bool(mode)
        encoded_view_counts.clear()
        assert run_cli(*arguments).exit_code == 0
        assert not encoded_view_counts
        assert {Path(row["path"]).name: sorted(get_labels(row)) for row in ResultsReader(path)} == expected


def test_commands_have_one_examples_option_and_the_thresholds(run_cli, cli_options, page, image_directory, tmp_path):
    examples = tmp_path / "examples"
    (examples / "dog").mkdir(parents=True)
    (image_directory / "00.png").rename(examples / "dog" / "00.png")
    run_cli("classify", image_directory, *cli_options, "--examples", examples, "-o", tmp_path / "out.csv")
    run_cli("report", tmp_path / "out.csv")
    assert f"--examples {examples}" in read_page_data(tmp_path / "out.html")["thresholdCommand"]
    page.goto((tmp_path / "out.html").as_uri())
    send_keys(page, "Enter")
    page.fill("#threshold", "30")
    download_corrections(page, tmp_path)
    command = page.text_content("#classify-command")
    assert command.count("--examples") == 1
    assert command.endswith("--min-score 0.30")
    assert "replace the directory of examples" in page.text_content("#next-commands")


def test_dataset_label_is_a_choice_on_the_card(run_cli, page, image_directory, tmp_path):
    with (tmp_path / "out.jsonl").open("w") as file:
        for index, (score, label) in enumerate([(0.9, "fox"), (0.6, "cat")]):
            row = {"path": f"images/{index:02}.png", "label": "dog", "score": score, "dataset_label": label}
            print(json.dumps(row), file=file)
    run_cli("report", tmp_path / "out.jsonl")
    page.goto((tmp_path / "out.html").as_uri())
    assert page.locator(".choice:has(.tag) bdi").all_inner_texts() == ["fox", "cat"]
    send_keys(page, "2")
    assert get_selected_labels(page) == {"00.png": ["fox"], "01.png": ["dog"]}
    page.select_option("#label-filter", "cat")
    assert get_gallery_indices(page) == [1]
