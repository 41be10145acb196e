"""The answers that the browser stores, and their relation to corrections files."""

import hashlib
import json
import os
import shutil

from playwright.sync_api import expect

from dop_rt.data.content_id import compute_content_id
from tests.helpers import LABELS, make_test_image, parse_rows
from tests.report.page_helpers import (
    IMAGE_SCORES,
    download_answers,
    download_corrections,
    get_gallery_indices,
    read_csv_rows,
    send_keys,
)


def test_keyboard_answers_can_be_undone_and_persist_across_reloads(open_report, page, tmp_path):
    open_report()
    assert get_gallery_indices(page) == [0, 1, 2, 3, 4]
    send_keys(page, "Enter 2 0 ArrowRight / e m Enter")
    send_keys(page, "ArrowLeft 3 ArrowLeft 2 Control+z u")
    assert page.inner_text("#progress") == "1 confirmed, 3 corrected"
    page.reload()
    assert download_answers(page, tmp_path) == [(0, "dog"), (1, "dog"), (2, ""), (4, "émeu")]
    page.reload()
    send_keys(page, "Backspace ArrowRight Enter")
    assert download_answers(page, tmp_path) == [(1, "dog"), (2, ""), (4, "émeu")]


def test_page_loads_edits_in_released_storage_format(open_report, page, image_directory, tmp_path):
    # Users' browsers hold keys and values in this format, so the key is derived here without the library's helper.
    key_source = json.dumps([str((tmp_path / "out.jsonl").resolve()), [None]])  # these rows have no run id
    storage_key = f"dop-rt report {hashlib.sha256(key_source.encode()).hexdigest()[:24]}"
    edits = [
        [str(image_directory / "00.png"), {"answer": ["cat"], "over": ["fox"]}],
        [str(image_directory / "01.png"), {"answer": []}],
        [str(image_directory / "02.png"), {"answer": None}],
    ]
    corrections_path = tmp_path / "corrections.csv"
    corrections_path.write_text("path,label\nimages/00.png,fox\n")
    open_report(IMAGE_SCORES, "--corrections", corrections_path)
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [storage_key, json.dumps(edits)])
    page.reload()
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "")]

    send_keys(page, "3")  # the import is not repeated, and ties each answer to the content
    make_test_image(20).save(image_directory / "01.png")
    open_report(IMAGE_SCORES, "--corrections", corrections_path)
    assert download_answers(page, tmp_path) == [(0, "fox"), (1, "")]
    assert page.inner_text("#progress") == "0 confirmed, 1 corrected, 1 not on this page"


def test_corrections_file_is_applied_and_its_later_change_overrides_edit(open_report, page, tmp_path):
    corrections_path = tmp_path / "corrections.csv"
    corrections_path.write_text("path,label\nimages/00.png,fox\nimages/01.png,\nimages/11.png,cat\n")
    open_report(IMAGE_SCORES, "--corrections", corrections_path)
    assert page.inner_text("#progress") == "0 confirmed, 2 corrected, 1 not on this page"
    send_keys(page, "2 1 1")
    corrections_path.write_text(corrections_path.read_text().replace("01.png,", "01.png,dog"))
    open_report(IMAGE_SCORES, "--corrections", corrections_path)
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "dog"), (2, "fox"), (11, "cat")]


def test_edits_from_two_tabs_are_merged(open_report, page, tmp_path):
    open_report()
    second_page = page.context.new_page()
    second_page.goto(page.url)
    send_keys(second_page, "ArrowRight 0")
    expect(page.locator("#progress")).to_have_text("0 confirmed, 1 corrected")
    send_keys(page, "Enter")
    assert download_answers(page, tmp_path) == [(0, "dog"), (1, "")]


def test_storage_failure_shows_warning_and_keeps_edits_in_memory(open_report, page, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    open_report()
    send_keys(page, "Enter Enter")
    expect(page.locator("#storage-warning")).to_be_visible()
    assert download_answers(page, tmp_path) == [(0, "dog"), (1, "cat")]


def test_answers_follow_content_and_not_file_name(open_report, page, image_directory, tmp_path):
    open_report()
    send_keys(page, "2")
    content_id = compute_content_id(image_directory / "00.png")
    corrections_path = download_corrections(page, tmp_path)
    assert read_csv_rows(corrections_path)[1:] == [[str(image_directory / "00.png"), "cat", content_id]]

    (image_directory / "00.png").replace(image_directory / "03.png")
    shutil.copy(image_directory / "03.png", image_directory / "04.png")
    make_test_image(20).save(image_directory / "00.png")
    for options in ((), ("--corrections", corrections_path)):
        open_report(IMAGE_SCORES, *options)
        assert page.locator(".state").all_text_contents() == ["", "", "", "✎ Corrected", "✓ Confirmed"]
        page.evaluate("localStorage.clear()")
    assert download_answers(page, tmp_path) == [(4, "cat")]


def test_answers_changed_after_download_override_that_file(open_report, page, tmp_path):
    open_report()
    send_keys(page, "2 2 2")
    corrections_path = download_corrections(page, tmp_path).rename(tmp_path / "first.csv")
    send_keys(page, "Escape ArrowLeft Backspace ArrowLeft 3")
    for _ in range(2):  # a second download changes nothing
        open_report(IMAGE_SCORES, "--corrections", corrections_path)
        assert download_answers(page, tmp_path) == [(0, "cat"), (1, "fox")]

    modified_time = corrections_path.stat().st_mtime + 3600  # the user saves the earlier answers again
    os.utime(corrections_path, (modified_time, modified_time))
    open_report(IMAGE_SCORES, "--corrections", corrections_path)
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "dog"), (2, "cat")]


def test_answers_survive_added_label_and_are_hidden_under_unrelated_labels(open_report, page, tmp_path):
    open_report(run_id="r1")
    send_keys(page, "2 0")
    open_report([{"indoor": 0.6, "outdoor": 0.4}] * 2, run_id="r2")
    assert page.inner_text("#progress") == "0 confirmed, 0 corrected"
    send_keys(page, "2")
    assert download_answers(page, tmp_path) == [(1, "outdoor")]
    open_report([*IMAGE_SCORES, {"owl": 1.0}], run_id="r3")
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "")]


def test_label_edited_in_results_file_is_shown_as_reviewed(run_cli, cli_options, page, image_directory, tmp_path):
    results_path = tmp_path / "out.jsonl"
    run_cli("classify", image_directory / "00.png", *cli_options, "-o", results_path)
    (row,) = parse_rows(results_path.read_text())
    edited_label = next(label for label in LABELS if label != row["label"])
    results_path.write_text(json.dumps(row | {"label": edited_label}) + "\n")
    run_cli("report", results_path)
    page.goto((tmp_path / "out.html").as_uri())
    assert page.inner_text(".choice[aria-pressed=true] bdi") == edited_label
    assert page.inner_text("#progress") == "0 confirmed, 0 corrected, 1 reviewed earlier"
    send_keys(page, "0")
    assert page.inner_text("#progress") == "0 confirmed, 1 corrected"
