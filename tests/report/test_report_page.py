"""The report page's gallery, charts and input handling."""

import json
import time

import pytest
from playwright.sync_api import expect

from dop_rt.data.corrections import load_corrections
from tests.helpers import make_test_image
from tests.report.page_helpers import (
    IMAGE_SCORES,
    download_answers,
    download_corrections,
    get_gallery_indices,
    read_csv_rows,
    send_keys,
)

HTML_MARKUP = '</script><img src=x onerror="document.title=1">&amp;'


def test_click_review_works_without_overflow_in_narrow_viewport(open_report, page, tmp_path):
    page.set_viewport_size({"width": 320, "height": 640})
    open_report([{"w" * 90: 0.3, "cat": 0.2}, *IMAGE_SCORES])
    cards = page.locator("#gallery .card")
    for index, button_text in enumerate(["cat", "Confirm", "None", "Other"]):
        cards.nth(index).locator("button", has_text=button_text).click()
    page.locator("#search-results li", has_text="émeu").click()
    cards.nth(4).get_by_text("Confirm").click()
    page.click("#undo")
    assert page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('.choice')]"
        ".every(element => element.scrollWidth <= element.clientWidth)"
    )
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "dog"), (2, ""), (3, "émeu")]


def test_viewer_shows_original_file_and_falls_back_to_thumbnail(open_report, page, image_directory, tmp_path):
    make_test_image(0, (1200, 900)).save(image_directory / "00.png")
    open_report()
    (image_directory / "01.png").unlink()
    send_keys(page, "Space")
    expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 1200)
    send_keys(page, "2")
    expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 90)
    send_keys(page, "/ f Enter Escape Enter")
    assert download_answers(page, tmp_path) == [(0, "cat"), (1, "fox"), (2, "fox")]


def test_charts_show_counts_and_follow_threshold(open_report, page):
    open_report()
    assert page.locator("#labels button").all_text_contents() == ["cat2", "dog2", "fox1", "émeu0"]
    assert page.locator("#pairs button").all_text_contents() == ["cat or dog2", "cat or fox1"]
    for hundredths, kept_count in ((57, 3), (58, 2), (99, 1)):
        page.fill("#threshold", str(hundredths))
        expected = f"--min-score {hundredths / 100:.2f} keeps {kept_count} of 5 images."
        assert page.inner_text("#threshold-summary") == expected


def test_gallery_filters_by_pair_label_path_and_state(open_report, page):
    open_report()
    page.click("#pairs button")
    assert get_gallery_indices(page) == [0, 1]
    page.select_option("#label-filter", "dog")
    assert get_gallery_indices(page) == [0, 3]
    send_keys(page, "f 3 . P Enter")
    assert get_gallery_indices(page) == [3]
    assert page.inner_text("#gallery-status") == "Showing 1 of 5 images."
    send_keys(page, "n")
    page.click("#clear-filters")
    page.select_option("#label-filter", label="None of these")
    assert get_gallery_indices(page) == [3]
    page.click("#clear-filters")
    page.select_option("#state-filter", "unreviewed")
    assert get_gallery_indices(page) == [0, 1, 2, 4]


def test_keyboard_navigation_reaches_every_embedded_image(open_report, page):
    open_report([{"dog": index / 200} for index in range(200)], "--images", 130)
    assert page.inner_text("#gallery-status") == "Showing 130 of 200 images."
    assert "--images" in page.inner_text("#omitted-note")
    send_keys(page, "ArrowDown " * 40)
    assert get_gallery_indices(page) == list(range(130))


def test_multi_label_gallery_groups_by_threshold_and_toggles_labels(open_report, page, tmp_path):
    scores = [{"dog": 0.9, "cat": 0.51}, {"cat": 0.48, "dog": 0.1}, {"cat": 0.7, "dog": 0.6}, {"dog": 0.8, "cat": 0.2}]
    open_report(scores, multi_label=True)
    page.select_option("#label-filter", "cat")
    assert get_gallery_indices(page) == [0, 2, 1, 3]
    expected_headings = ["cat: above 0.50, nearest first", "cat: below 0.50, nearest first"]
    assert page.locator("#gallery h2").all_inner_texts() == expected_headings
    assert page.inner_text("#threshold-summary") == "--min-score cat=0.50 keeps cat on 2 of 4 images."
    send_keys(page, "Escape 2 Enter Enter Enter 2")
    assert download_answers(page, tmp_path) == [(0, "dog"), (1, ""), (2, "cat"), (2, "dog"), (3, "cat"), (3, "dog")]
    page.fill("#threshold", "60")
    assert get_gallery_indices(page) == [2, 0, 1, 3]


def test_labels_and_paths_are_escaped_in_html_and_csv(open_report, page, image_directory, tmp_path):
    labels = [HTML_MARKUP, "=1+1", '@a, "b"', "'-c", "__proto__", "a\\nb"]
    file_names = [HTML_MARKUP.replace("/", ""), "=1+1", 'a, "b"', "new\nline", "not utf-8 \udce9", "back\\n"]
    for index, file_name in enumerate(file_names):
        (image_directory / f"{index:02}.png").rename(image_directory / file_name)
    open_report([{label: index / 10} for index, label in enumerate(labels)], file_names=file_names)
    assert page.locator("#gallery .choice bdi").all_text_contents() == labels
    assert page.locator("#gallery .path").first.text_content() == f"images/{file_names[0]}"
    send_keys(page, "Enter " * 6)
    corrections_path = download_corrections(page, tmp_path)
    assert page.title() == "out.jsonl"
    assert page.locator("img").count() == 6
    assert [label for _, label, _ in read_csv_rows(corrections_path)[2:4]] == ["'=1+1", '\'@a, "b"']
    assert {correction.path: correction.labels for correction in load_corrections(corrections_path)} == {
        str(image_directory / file_name): (label,) for file_name, label in zip(file_names, labels, strict=True)
    }


def test_page_works_when_every_row_is_a_failure(run_cli, page, tmp_path):
    (tmp_path / "out.jsonl").write_text(json.dumps({"path": HTML_MARKUP, "error": "<b>no"}) + "\n")
    run_cli("report", tmp_path / "out.jsonl")
    page.set_viewport_size({"width": 400, "height": 640})
    page.goto((tmp_path / "out.html").as_uri())
    send_keys(page, "Enter ArrowDown / Space u d")
    page.click("#totals a")
    assert page.inner_text("#totals") == "0 classified, 1 failed"
    assert page.inner_text("#failures dl") == f"{HTML_MARKUP}\n<b>no"


def double_click_at(page, element):
    """Click twice at the centre of `element`, whatever is there for the second click."""
    box = element.bounding_box()
    page.mouse.dblclick(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_double_click_acts_once(open_report, page, tmp_path):
    open_report([dict.fromkeys("abcdefghijklmno", 0.01 * rank) for rank in range(1, 6)])
    double_click_at(page, page.locator("#gallery .image").nth(3))  # the viewer's label buttons appear here
    assert page.inner_text("#position") == "4 of 5"
    assert page.inner_text("#progress") == "0 confirmed, 0 corrected"
    double_click_at(page, page.locator("#viewer .choice").nth(1))
    assert page.inner_text("#position") == "5 of 5"
    send_keys(page, "Escape ArrowLeft ArrowLeft ArrowLeft ArrowLeft /")
    double_click_at(page, page.locator("#search-results li").nth(3))  # a card's label button is behind it
    assert download_answers(page, tmp_path) == [(0, "d"), (3, "b")]


def test_double_click_toggles_one_label_once_and_repeats_navigation(open_report, page, tmp_path):
    open_report([{"dog": 0.9, "cat": 0.2}] * 3, multi_label=True)
    send_keys(page, "Space")
    page.dblclick("#next")
    assert page.inner_text("#position") == "3 of 3"
    double_click_at(page, page.locator("#viewer .choice").nth(1))
    send_keys(page, "Escape")
    assert download_answers(page, tmp_path) == [(0, "cat"), (0, "dog")]


@pytest.mark.parametrize("context_options", [{"has_touch": True, "viewport": {"width": 320, "height": 640}}])
def test_double_tap_in_viewer_answers_one_image(open_report, page, tmp_path):
    open_report()
    send_keys(page, "Space")
    box = page.locator("#viewer .choice").nth(1).bounding_box()
    session = page.context.new_cdp_session(page)
    point = {"x": box["x"] + 50, "y": box["y"] + 20}
    start_time = time.time()
    for index, (event_type, points) in enumerate([("touchStart", [point]), ("touchEnd", [])] * 2):
        timestamp = start_time + 0.12 * index  # the taps are 240 ms apart, however slowly the test runs
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points, "timestamp": timestamp})
    send_keys(page, "Escape")
    assert download_answers(page, tmp_path) == [(0, "cat")]


def test_searches_ignore_separators_and_accept_full_paths(open_report, page, image_directory):
    (image_directory / "01.png").rename(image_directory / "back_pack.png")
    open_report([{"sun hat": 0.5, "back_pack": 0.4}, {"T-shirt": 0.6}], file_names=["00.png", "back_pack.png"])
    full_path = image_directory / "back_pack.png"
    for query in ("backpack", "pack.png ", f"{full_path}", f'"{full_path}"', "images\\back"):
        page.fill("#path-filter", query)
        assert page.locator("#gallery .path").all_text_contents() == ["images/back_pack.png"]
    send_keys(page, "Enter /")
    for query, label in (("backpack", "back_pack"), ("tshirt ", "T-shirt"), ("hat sun", "sun hat")):
        page.fill("#search", query)
        assert page.locator("#search-results li bdi").all_text_contents() == [label]


def test_narrow_viewport_has_short_header_whole_words_and_large_targets(open_report, page):
    page.set_viewport_size({"width": 320, "height": 640})
    open_report([{"Staffordshire": 0.5, "great_crested_grebe_in_winter_plumage": 0.4}])
    assert page.locator("header").bounding_box()["height"] <= 80
    assert page.locator(".choice bdi").first.bounding_box()["height"] < 25  # one line
    assert page.evaluate("[...document.querySelectorAll('.choice bdi')].every(e => e.scrollWidth <= e.clientWidth)")
    for keys in ("", "Space", "/"):
        send_keys(page, keys)
        targets = page.locator("button:visible, select:visible, input:visible, summary:visible, li:visible")
        sizes = targets.evaluate_all("elements => elements.flatMap(e => [e.offsetWidth, e.offsetHeight])")
        assert min(sizes) >= 44
        assert targets.evaluate_all("elements => elements.every(e => e.getBoundingClientRect().right <= innerWidth)")
