"""Resuming a results file with other thresholds. The reference is a new file with those thresholds."""

import json
import random
from dataclasses import replace
from itertools import count
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dop_rt.results import ResultsReader, RunMetadata
from dop_rt.results.label_edits import get_labels, is_label_edited
from dop_rt.results.metadata import get_metadata_path
from dop_rt.results.threshold_change import ThresholdChange
from tests.helpers import LABELS, assert_cli_error

COMPARED_FIELDS = ("path", "label", "labels", "run", "label_checksum")


def read_rows(path):
    return sorted(ResultsReader(path), key=lambda row: row["path"])


@pytest.fixture
def classify(run_cli, cli_options, image_directory, encoded_view_counts):
    """Run `classify` without the embedding store, and return the number of views that it encoded."""

    def classify(output, *options):
        encoded_view_counts.clear()
        arguments = (image_directory, *cli_options, "--no-store", "--method=ensemble", "-o", output, *options)
        result = run_cli("classify", *arguments)
        assert result.exit_code == 0, result.output
        return sum(encoded_view_counts)

    return classify


@pytest.fixture
def assert_matches_new_file(classify, tmp_path):
    numbers = count()

    def assert_matches_new_file(path, *options):
        expected_path = tmp_path / f"expected-{next(numbers)}{path.suffix}"
        classify(expected_path, *options)
        actual, expected = (
            [list(map(row.get, COMPARED_FIELDS)) for row in read_rows(p)] for p in (path, expected_path)
        )
        assert actual == expected

    return assert_matches_new_file


@pytest.mark.parametrize("has_sidecar", [True, False])
@pytest.mark.parametrize("mode", [[], ["--multi-label", "--top-k=100"]])
@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_new_thresholds_need_no_encoder(classify, assert_matches_new_file, tmp_path, extension, mode, has_sidecar):
    path = tmp_path / f"results.{extension}"
    classify(path, *mode)
    best = read_rows(path)[0]["top"][0]
    thresholds = ["--min-score=0.03"], [f"--min-score={best['label']}={best['score']}"], ["--min-score=1"]
    for options in (*thresholds[:2], [*thresholds[2], *thresholds[1]], ["--min-score=0"], []):
        if not has_sidecar:
            get_metadata_path(path).unlink()
        assert classify(path, *mode, *options) == 0
        assert_matches_new_file(path, *mode, *options)


def test_score_of_row_reaches_equal_threshold(classify, tmp_path):
    classify(path := tmp_path / "results.jsonl")
    for index, row in enumerate(read_rows(path)[:4]):
        for offset, expected_label in ((0, row["label"]), (1e-6, None)):
            classify(path, f"--min-score={row['label']}={row['score'] + offset}")
            assert read_rows(path)[index]["label"] == expected_label


def test_new_min_cosine_needs_no_encoder(classify, assert_matches_new_file, tmp_path):
    classify(path := tmp_path / "results.csv")
    option = f"--min-cosine={median(row['cosine'] for row in read_rows(path))}"
    assert classify(path, option) == 0
    assert sum(row["label"] is None for row in read_rows(path)) == 6
    assert_matches_new_file(path, option)


def test_rows_that_lack_scores_are_reclassified(classify, assert_matches_new_file, tmp_path):
    path, mode = tmp_path / "results.jsonl", ["--multi-label", "--top-k=1"]
    classify(path, *mode, "--min-score=1")
    assert classify(path, *mode, "--min-score=0") == 12
    assert all(len(row["labels"]) == len(LABELS) for row in read_rows(path))
    assert_matches_new_file(path, *mode, "--min-score=0")


@pytest.mark.parametrize("has_checksums", [True, False])  # dop-rt 0.2.0 wrote none
def test_edits_survive_new_thresholds(classify, tmp_path, has_checksums):
    path = tmp_path / "results.jsonl"
    classify(path)
    original_rows = read_rows(path)
    classify(path, f"--min-score={median(row['score'] for row in original_rows)}")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    user_label = rows[0]["top"][1]["label"]
    rows[0]["label"], rows[1]["note"] = user_label, "blurred"
    for row in rows * (not has_checksums):
        del row["label_checksum"]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for option, expected_labels in (("0", [row["label"] for row in original_rows]), ("1", [None] * 12)):
        assert classify(path, f"--min-score={option}") == 0
        rows = read_rows(path)
        assert [row["label"] for row in rows] == [user_label, *expected_labels[1:]]
        assert list(map(is_label_edited, rows)) == [True] + [False] * 11
        assert rows[1]["note"] == "blurred"


def test_parquet_user_column_named_labels_survives(classify, tmp_path):
    classify(path := tmp_path / "results.parquet")
    notes = [f"note {index}" for index in range(12)]
    pq.write_table(pq.read_table(path).append_column("labels", pa.array(notes)), path)
    classify(path, "--min-score=1")
    assert pq.read_table(path, columns=["label", "labels"]).to_pydict() == {"label": [None] * 12, "labels": notes}


def test_none_of_these_example_stays_unlabelled(classify, assert_matches_new_file, image_directory, tmp_path):
    path, corrections = tmp_path / "results.jsonl", tmp_path / "corrections.csv"
    corrections.write_text(f"path,label\n{image_directory}/00.png,\n{image_directory}/01.png,{LABELS[0]}\n")
    classify(path, "--examples", corrections, "--min-score=1")
    for options in (["--min-score=0"], ["--min-cosine=1"]):
        classify(path, "--examples", corrections, *options)
        assert [row["label"] for row in read_rows(path)[:2]] == [None, LABELS[0]]
        assert_matches_new_file(path, "--examples", corrections, *options)


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_other_changes_still_need_overwrite(classify, run_cli, cli_options, image_directory, tmp_path, has_sidecar):
    classify(path := tmp_path / "results.jsonl")
    if not has_sidecar:
        get_metadata_path(path).unlink()
    content = path.read_bytes()
    result = run_cli("classify", image_directory, *cli_options, "--method=clip", "--min-score=0.4", "-o", path)
    assert_cli_error(result, 2, "--overwrite")
    assert path.read_bytes() == content


def test_converted_multi_label_rows_match_full_scores():
    """A row that is not marked as stale must have the labels that all of its scores and cosines give."""
    rng, names, stale_count = random.Random(0), list("abcdef"), 0

    def make_run(run_id):
        min_score = {"": rng.randrange(11) / 10} | {name: rng.randrange(11) / 10 for name in rng.sample(names, 2)}
        return RunMetadata(run_id, names, True, min_score, rng.choice([-1, -1, -1, 0.2, 0.4]))

    def select_labels(run, entries):
        return [n for s, c, n in entries if s >= run.min_score.get(n, run.min_score[""]) and c >= run.min_cosine]

    for _ in range(3000):
        old, new = make_run("r1t1"), make_run("r2t2")
        entries = sorted(((round(rng.random(), 3), round(rng.random(), 3), name) for name in names), reverse=True)
        labels = select_labels(old, entries)
        row = {"run": old.run, "label": next(iter(labels), None), "labels": labels}
        row |= {"score": entries[0][0], "cosine": entries[0][1]}
        row["top"] = [{"label": name, "score": score} for score, _, name in entries[: rng.randint(1, 6)]]
        known_run = old if rng.random() < 0.7 else replace(old, min_score=old.min_score[""])
        ThresholdChange(known_run, new).convert_row(row)
        stale_count += row["run"] != new.run
        assert get_labels(row) == (select_labels(new, entries) if row["run"] == new.run else labels)
    assert 500 < stale_count < 2500
