"""Bundles of every released format open, and reproduce the results of their release."""

from pathlib import Path

import pytest

from dop_rt import DopError
from dop_rt.bundle.bundle import Bundle
from dop_rt.bundle.migration import migrate_manifest
from tests.helpers import SHARED, assert_same_rows, needs_shared, parse_rows

CLASSIFY_OPTIONS = ["--label=dog", "--label=horse", "--label=house", "--format=jsonl"]


def assert_rows_match_release(result, results_path, ignored_keys):
    """Compare the rows of a CLI `result` with those in `results_path`, on the keys that the latter have."""
    text = results_path.read_text().replace("the file ends before the image does", "the image file is truncated")
    expected = [{key: value for key, value in row.items() if key not in ignored_keys} for row in parse_rows(text)]
    actual = [
        {key: row[key] for key in expected_row}
        for row, expected_row in zip(parse_rows(result.stdout), expected, strict=True)
    ]
    assert_same_rows(actual, expected)


def test_migrate_manifest_adds_logit_scale_to_format_1_only(tmp_path):
    assert migrate_manifest({"format": 1}, tmp_path) == {"format": 1, "scale": 100.0}
    assert migrate_manifest({"format": 2, "scale": 70.0}, tmp_path) == {"format": 2, "scale": 70.0}


def test_newer_format_error_suggests_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(DopError, match="upgrade dop-rt"):
        Bundle.open(tmp_path)


@needs_shared
def test_format_1_bundle_reproduces_released_rows(run_cli, monkeypatch):
    monkeypatch.chdir(SHARED / "released")
    command = ["classify", "images", "--bundle=bundle-1", *CLASSIFY_OPTIONS]
    result = run_cli(*command, "--method=clip", "--precision=fp32")
    assert result.exit_code == 1, result.exception  # cut.jpg is truncated
    assert_rows_match_release(result, Path("results-1.jsonl"), ignored_keys={"run"})

    refined_rows = parse_rows(run_cli(*command, "--no-early-exit", "--engine=torch").stdout)
    assert [row.get("views") for row in refined_rows] == [4, 4, None]


@needs_shared
def test_format_2_bundle_reproduces_released_rows_and_run_id(run_cli, monkeypatch):
    monkeypatch.chdir(SHARED / "released-2")
    result = run_cli("classify", "photos", "--bundle=bundle-2", *CLASSIFY_OPTIONS, "--precision=fp32")
    assert result.exit_code == 0, result.exception
    assert_rows_match_release(result, Path("results-2.jsonl"), ignored_keys={"file", "stamp"})
