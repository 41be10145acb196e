"""Fixtures that open a report in Chromium, offline."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.page_helpers import IMAGE_SCORES


@pytest.fixture(scope="module")
def browser():
    chromium_path = shutil.which("chromium")
    if not chromium_path:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path)  # its defaults disable background networking


@pytest.fixture
def context_options():
    return {}


@pytest.fixture
def page(browser, context_options):
    """A tab in a new browser context. An uncaught JavaScript error fails the test."""
    with browser.new_context(offline=True, **context_options) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.set_default_timeout(20_000)
        yield context.new_page()
        assert not errors


@pytest.fixture
def open_report(run_cli, page, image_directory, tmp_path):
    """A function that writes one row per item of `image_scores`, runs `report`, and opens the result in `page`."""

    def open_report(image_scores=IMAGE_SCORES, *options, multi_label=False, file_names=(), run_id=None):
        with (tmp_path / "out.jsonl").open("w") as file:
            for index, scores in reversed(list(enumerate(image_scores))):
                top = [{"label": label, "score": score} for label, score in scores.items()]
                file_name = file_names[index] if file_names else f"{index:02}.png"
                row = {"path": f"images/{file_name}", **top[0], "top": top}
                if run_id:
                    row["run"] = run_id
                if multi_label:
                    labels = [label for label, score in scores.items() if score >= 0.5]
                    row |= {"labels": labels, "label": labels[0] if labels else None}
                print(json.dumps(row), file=file)
        assert run_cli("report", tmp_path / "out.jsonl", *options).exit_code == 0
        page.goto((tmp_path / "out.html").as_uri())

    return open_report
