import datetime
import decimal
import json
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dop_rt.errors import DopError, UsageError
from dop_rt.results import ResultsReader, parquet_writer
from dop_rt.results.label_edits import is_label_edited
from dop_rt.results.parquet_file import serialize_rows
from dop_rt.results.parquet_journal import get_journal_path
from dop_rt.results.parquet_schema import to_array, to_field_values
from tests.results.fakes import read_predictions, run_fake_classify, run_until_killed, write_files

RESULTS = Path("results.parquet")
IMAGES = {"in/a.png": "dog", "in/b.png": "cat", "in/c.png": "broken", "in/d.png": "none"}
PREDICTIONS = IMAGES | {"in/d.png": None}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    write_files(IMAGES)


def read_column(name):
    table = pq.read_table(RESULTS)
    return dict(zip(table["path"].to_pylist(), table[name].to_pylist(), strict=True))


def add_columns(**arrays):
    table = pq.read_table(RESULTS)
    for name, array in arrays.items():
        table = table.append_column(name, array)
    pq.write_table(table, RESULTS)


@pytest.mark.parametrize("multi_label", [False, True])
def test_rows_equal_those_of_json_lines(multi_label):
    for path in (RESULTS, "results.jsonl"):
        run_fake_classify(path, "in", multi_label=multi_label)
    assert list(ResultsReader(RESULTS)) == list(ResultsReader(Path("results.jsonl")))
    schema = pq.read_schema(RESULTS)
    assert schema.field("score").type == pa.float64()
    assert schema.field("views").type == pa.int32()
    assert schema.field("top").type.value_type == pa.struct({"label": pa.string(), "score": pa.float64()})
    assert ("labels" in schema.names) == multi_label
    assert not get_journal_path(RESULTS).exists()


def test_resuming_updates_only_what_changed():
    run_fake_classify(RESULTS, "in")
    modification_time = RESULTS.stat().st_mtime_ns
    assert run_fake_classify(RESULTS, "in").resume_counts.up_to_date == 3
    assert RESULTS.stat().st_mtime_ns == modification_time
    write_files({"in/a.png": "horse", "in/e.png": "dog#2"})
    os.remove("in/b.png")
    counts = run_fake_classify(RESULTS, "in").resume_counts
    assert (counts.new, counts.changed, counts.removed, counts.up_to_date) == (1, 1, 1, 1)
    assert read_column("label") == {"in/c.png": None, "in/d.png": None, "in/a.png": "horse", "in/e.png": "dog"}


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("overwrite", [False, True])
def test_kill_at_any_write_leaves_valid_file_and_keeps_edits(overwrite, monkeypatch):
    run_fake_classify("original.parquet", "in/a.png")
    frame = pd.read_parquet("original.parquet").assign(label="cat", note="checked")
    labels = ["dog", "cat"]
    options = {"run_id": "r1-2", "overwrite": overwrite, "labels": labels}
    for call_number in count(1, 3):
        frame.to_parquet(RESULTS)
        exit_code = run_until_killed(call_number, lambda: run_fake_classify(RESULTS, "in", **options))
        assert "path" in pq.read_table(RESULTS).column_names
        run_fake_classify(RESULTS, "in", run_id="r1-2", labels=labels)
        assert read_predictions(RESULTS) == PREDICTIONS | {"in/a.png": "cat"}
        assert read_column("note")["in/a.png"] == "checked"
        if exit_code != -signal.SIGKILL:
            break
    assert (exit_code, call_number > 6) == (0, True)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize(("merge_interval_seconds", "merged_count"), [(3600, 0), (0, 1)])
def test_rows_of_killed_run_are_read_and_not_classified_again(merge_interval_seconds, merged_count, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_MIN_MERGE_INTERVAL_SECONDS", merge_interval_seconds)
    monkeypatch.setattr(parquet_writer, "_MAX_MERGE_TIME_FRACTION", 1e9)

    def kill_at_third_image(source):
        if source == "in/c.png":
            os.kill(os.getpid(), signal.SIGKILL)

    run_until_killed(10**6, lambda: run_fake_classify(RESULTS, "in", on_image=kill_at_third_image))
    with get_journal_path(RESULTS).open("ab") as journal:
        journal.write(b'{"path": "in/c.pn')
    assert len(pq.read_table(RESULTS)) == merged_count
    assert read_predictions(RESULTS) == {"in/a.png": "dog", "in/b.png": "cat"}
    stale_journal = get_journal_path(RESULTS).read_bytes()
    assert run_fake_classify(RESULTS, "in").resume_counts.up_to_date == 2
    get_journal_path(RESULTS).write_bytes(stale_journal)
    assert read_predictions(RESULTS) == PREDICTIONS
    RESULTS.unlink()
    assert run_fake_classify(RESULTS, "in").classified == 3


@pytest.mark.parametrize("overwrite", [False, True])
def test_edits_from_pandas_keep_their_values_and_types(overwrite):
    run_fake_classify(RESULTS, "in")
    frame = pd.read_parquet(RESULTS).astype({"backbone": "category"})
    frame.loc[frame.path == "in/a.png", "label"] = "cat"
    frame.assign(kind=pd.Categorical(["x", "y", "x", None])).to_parquet(RESULTS)
    arrays = {
        "seen": pa.array([datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)] * 4),
        "price": pa.array([decimal.Decimal("1.10")] * 4),
        "tags": pa.array([["a"], [], None, ["b", "c"]]),
        "row": pa.array([0.5, 1, 2, 3]),
    }
    add_columns(**arrays)
    run_fake_classify(RESULTS, "in", run_id="r1-2", overwrite=overwrite, labels=["dog", "cat"])
    table = pq.read_table(RESULTS).sort_by("path")
    assert {name: table[name].combine_chunks() for name in arrays} == arrays
    assert table["kind"].to_pylist() == ["x", "y", "x", None]
    assert table["run"].to_pylist() == ["r1-2", "r1-2", None, "r1-2"]
    assert [(row["path"], row["label"]) for row in ResultsReader(RESULTS) if is_label_edited(row)] == [
        ("in/a.png", "cat")
    ]


def test_column_of_unsupported_type_is_never_lost():
    run_fake_classify(RESULTS, "in")
    add_columns(thumbnail=pa.array([b"\xff"] * 4))
    original = RESULTS.read_bytes()
    assert read_predictions(RESULTS) == PREDICTIONS
    with pytest.raises(UsageError, match="'thumbnail' has the unsupported type binary"):
        run_fake_classify(RESULTS, "in")
    run_fake_classify(RESULTS, "in", overwrite=True)
    assert Path("results.parquet.1.bak").read_bytes() == original


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda data: data[:-20], "not a valid Parquet file"),
        (lambda data: serialize_rows([{"path": "a"}], ["path"]), "not a results file"),
        (lambda data: b"notes", "not a results file"),
        (lambda data: data, "other labels"),
    ],
)
def test_file_that_cannot_be_resumed_is_not_modified(make_content, message):
    run_fake_classify(RESULTS, "in")
    RESULTS.write_bytes(content := make_content(RESULTS.read_bytes()))
    with pytest.raises(UsageError, match=message):
        run_fake_classify(RESULTS, "in", run_id="r2")
    assert RESULTS.read_bytes() == content
    shutil.copy(RESULTS, "results.jsonl")
    with pytest.raises(UsageError, match="was not modified"):
        run_fake_classify("results.jsonl", "in")


def test_file_saved_during_run_is_not_replaced():
    run_fake_classify(RESULTS, "in/a.png")
    with pytest.raises(DopError, match="another program changed"):
        run_fake_classify(RESULTS, "in/b.png", on_image=lambda _: add_columns(note=pa.array(["new"])))
    run_fake_classify(RESULTS, "in/b.png")
    assert read_column("note") == {"in/a.png": "new", "in/b.png": None}


def test_moved_job_gets_current_paths(tmp_path, monkeypatch):
    write_files({os.fsdecode(b"in/\xff.png"): "horse"})
    run_fake_classify(RESULTS, "in")
    monkeypatch.chdir((tmp_path / "job").rename(tmp_path / "moved"))
    assert run_fake_classify(RESULTS, "in").classified == 0
    assert read_column("file")["in/\\udcff.png"] == f"{tmp_path}/moved/in/\\udcff.png"
    assert read_predictions(RESULTS) == PREDICTIONS | {os.fsdecode(b"in/\xff.png"): "horse"}


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["\\", "\udcff", "udcff", "é", "\n", "=", "u"])).map("".join))
def test_any_file_name_round_trips(name):
    assert to_field_values("path", to_array("path", [name], pa.string())) == [name]


@pytest.mark.parametrize(
    ("values", "is_struct"),
    [
        ([{"id": 1}, None, {"id": 2, "tags": ["a"]}], True),
        ([{"id": 1}, {"id": "a"}], False),
        ([{"id": 2**64 - 1}], False),
        ([{"meta": {}}], False),
    ],
)
def test_dataset_columns_are_struct_unless_types_conflict(values, is_struct):
    data = serialize_rows([{"columns": value} for value in values], ["columns"])
    cells = pq.read_table(pa.BufferReader(data))["columns"].to_pylist()
    assert cells == ([{"id": 1, "tags": None}, None, values[2]] if is_struct else list(map(json.dumps, values)))
