"""Drive the report page."""

import csv
import json
import re
from pathlib import Path

IMAGE_SCORES = [  # by ascending confidence, which is the gallery's default order
    {"dog": 0.4, "cat": 0.35, "fox": 0.25},
    {"cat": 0.5, "dog": 0.45, "fox": 0.05},
    {"fox": 0.57, "cat": 0.3, "dog": 0.13},
    {"dog": 0.9, "cat": 0.06, "émeu": 0.04},
    {"cat": 1.0, "dog": 0.0, "fox": 0.0},
]


def read_page_data(page_path):
    return json.loads(re.search('type="application/json">(.*?)</script>', page_path.read_text())[1])


def send_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def get_gallery_indices(page):
    return [int(Path(path).stem) for path in page.locator("#gallery .path").all_text_contents()]


def download_corrections(page, output_directory):
    with page.expect_download() as download_info:
        page.click("#download")
    path = output_directory / download_info.value.suggested_filename
    download_info.value.save_as(path)
    send_keys(page, "Escape")
    return path


def read_csv_rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def download_answers(page, output_directory):
    """Download the corrections file, and return its sorted (image index, label) pairs."""
    header, *rows = read_csv_rows(download_corrections(page, output_directory))
    assert header == ["path", "label", "content"]
    return sorted((int(Path(path).stem), label) for path, label, _ in rows)
