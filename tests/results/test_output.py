import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tqdm import tqdm

from dop_rt import DopError
from dop_rt.batch_job import InputScan, classify_files
from dop_rt.results import ResultsReader, RunMetadata
from dop_rt.results.formats import JsonLinesFormat
from dop_rt.results.output import open_output
from tests.helpers import wait_until
from tests.results.fakes import make_row, read_predictions, run_fake_classify, run_until_killed, write_files

ESCAPED_PATH = 'p/=é, "d"\n\udcff.png'  # needs escaping in both formats
IMAGES = {"p/a.png": "dog", "p/b.png": "broken", "p/sub/c.png": "none", ESCAPED_PATH: "-é"}
EXPECTED_PREDICTIONS = IMAGES | {"p/sub/c.png": None}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """Make a directory with `IMAGES` the working directory."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_files(IMAGES)


@pytest.fixture(params=["out.jsonl", "out.csv"])
def output_path(request):
    return Path(request.param)


def test_resume_tracks_new_changed_and_deleted_images(output_path):
    run_fake_classify(output_path, "p")
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS
    original_status = os.stat("p/a.png")
    write_files({"p/a.png": "cat", "p/b.png": "cow", "p/new.png": "hen"})
    os.utime("p/a.png", ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    os.rename("p/sub/c.png", "p/e.png")
    summary = run_fake_classify(output_path, "p")
    assert "2 new, 2 changed, 1 removed, 1 already done" in str(summary)
    assert summary.failed == 0
    expected = {"p/a.png": "cat", "p/b.png": "cow", "p/new.png": "hen", "p/e.png": None, ESCAPED_PATH: "-é"}
    assert read_predictions(output_path) == expected


def test_resume_without_changes_retries_only_errors_and_keeps_bytes(output_path):
    run_fake_classify(output_path, "p")
    original_bytes = output_path.read_bytes()
    classified_paths = []
    assert run_fake_classify(output_path, "p", on_image=classified_paths.append).failed == 1
    assert output_path.read_bytes() == original_bytes
    assert classified_paths == ["p/b.png"]


def test_resume_matches_equivalent_paths_to_same_directory(output_path, monkeypatch):
    os.symlink("p", "link")
    run_fake_classify(output_path, "link/")
    os.unlink("link")
    run_fake_classify(output_path, Path("p").resolve())
    monkeypatch.chdir("p/sub")
    assert run_fake_classify(f"../../{output_path}", "..", "c.png").classified == 0
    assert read_predictions(f"../../{output_path}", "../..") == EXPECTED_PREDICTIONS


def test_resume_distinguishes_same_relative_path_in_different_directories(output_path, monkeypatch):
    images = {"a/1.png": "dog", "a/2.png": "broken", "b/1.png": "cat", "b/2.png": "cow"}
    write_files(images)
    for directory in ("a", "../b"):
        monkeypatch.chdir(directory)
        summary = run_fake_classify(f"../{output_path}", ".")
    assert not summary.failed
    assert read_predictions(f"../{output_path}", "..") == images


@pytest.mark.parametrize(
    ("input_path", "has_mount_point"),
    [
        pytest.param("p/sub", False, id="missing directory"),
        pytest.param("p/sub/c.png", False, id="file in missing directory"),
        pytest.param("q", False, id="dangling link"),
        pytest.param("p/sub", True, id="empty mount point"),
    ],
)
def test_resume_keeps_rows_on_unmounted_volume(output_path, input_path, has_mount_point):
    write_files({"q/drive/z.png": "yak", "q/y.png": "yak"})
    os.rename("q/drive", "volume")
    os.symlink("../volume", "q/drive")
    run_fake_classify(output_path, "p", "q")
    original_labels = {(row["path"], row.get("label")) for row in ResultsReader(output_path)}
    os.rename("p/sub", "unmounted sub")
    os.rename("volume", "unmounted volume")
    if has_mount_point:
        os.mkdir("p/sub")
    run_fake_classify(output_path, input_path)
    assert {(row["path"], row.get("label")) for row in ResultsReader(output_path)} >= original_labels
    os.rename("unmounted sub", "p/sub")
    os.rename("unmounted volume", "volume")
    run_fake_classify(output_path, "p", "q")
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS | {"q/drive/z.png": "yak", "q/y.png": "yak"}


def test_resume_treats_empty_directory_on_different_device_as_mount_point(output_path):
    run_fake_classify(output_path, "p")
    output_path.write_bytes(output_path.read_bytes().replace(f"-{os.stat('p').st_dev:x}".encode(), b"-fffff"))
    os.unlink("p/sub/c.png")
    run_fake_classify(output_path, "p")
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS


def test_resume_keeps_rows_under_unreadable_directory(output_path, monkeypatch):
    run_fake_classify(output_path, "p")

    def scan_or_deny(path, real_scandir=os.scandir):
        if str(path).endswith("sub"):
            raise PermissionError(13, "Permission denied")
        return real_scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_or_deny)
        run_fake_classify(output_path, "p")
    predictions = read_predictions(output_path)
    assert "permission denied" in predictions.pop("p/sub")
    assert predictions == EXPECTED_PREDICTIONS
    run_fake_classify(output_path, "p")
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS


@pytest.mark.parametrize("scenario", ["moved", "copied", "moved without sidecar"])
def test_resume_after_relocating_results_with_images(output_path, scenario, monkeypatch):
    run_fake_classify(output_path, "p")
    if scenario == "moved without sidecar":
        os.unlink(f".{output_path}.dop-rt.json")
    relocate = shutil.copytree if scenario == "copied" else os.rename
    relocate("../project", "../other")
    monkeypatch.chdir("../other")
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS
    for _ in range(2):
        run_fake_classify(output_path, "p")
        assert read_predictions(output_path) == EXPECTED_PREDICTIONS


def test_resume_after_moving_only_results_file(output_path):
    run_fake_classify(output_path, "p")
    moved_path = output_path.rename(f"../{output_path}")
    run_fake_classify(moved_path, "p")
    assert read_predictions(moved_path) == EXPECTED_PREDICTIONS


def test_adapted_run_replaces_only_rows_of_its_inputs(output_path):
    write_files({"q/z.png": "yak"})
    run_fake_classify(output_path, "p", "q")
    assert "3 reclassified" in str(run_fake_classify(output_path, "p", run_id="r1-adapted"))
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS | {"q/z.png": "yak"}
    assert [row["run"] for row in ResultsReader(output_path) if "run" in row] == ["r1"] + ["r1-adapted"] * 3


def test_resume_completes_file_truncated_at_any_offset(output_path):
    run_fake_classify(output_path, "p")
    data = output_path.read_bytes()
    ignored_fields = {"stamp": None, "label_checksum": None}  # the last cells of a CSV row, which may stay truncated
    expected_rows = [row | ignored_fields for row in ResultsReader(output_path)]
    # Around each line terminator and each two-byte character.
    boundaries = [offset + shift for offset, byte in enumerate(data) if byte in b"\n\xc3" for shift in (-2, -1, 0, 1)]
    for length in sorted({*range(0, len(data), 17), *range(4), *boundaries}):
        output_path.write_bytes(data[:length])
        run_fake_classify(output_path, "p")
        assert [row | ignored_fields for row in ResultsReader(output_path)] == expected_rows, length
        assert read_predictions(output_path) == EXPECTED_PREDICTIONS


def test_kill_at_any_step_of_replacing_rows_loses_no_row(output_path):
    run_fake_classify(output_path, "p")
    original_bytes = output_path.read_bytes().replace(b"\r\n", b"\n")  # so that a CSV file is also normalized
    write_files({"p/a.png": "cat"})
    os.unlink("p/b.png")
    expected = {"p/a.png": "cat", "p/sub/c.png": None, ESCAPED_PATH: "-é"}
    for call_number in range(1, 999):
        output_path.write_bytes(original_bytes)
        exit_code = run_until_killed(call_number, lambda: run_fake_classify(output_path, "p", run_id="r1-x"))
        paths = [row["path"] for row in ResultsReader(output_path)]
        assert paths.count("p/a.png") == 1
        assert set(paths) >= expected.keys()
        run_fake_classify(output_path, "p", run_id="r1-x")
        assert read_predictions(output_path) == expected
        assert sorted(os.listdir()) == [f".{output_path}.dop-rt.json", str(output_path), "p"]
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0
    assert call_number > 5


def test_resume_preserves_user_csv_columns(caplog):
    run_fake_classify("out.csv", "p")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    notes = {"p/a.png": "=SUM(A1)\ntwo; lines", "p/b.png": "to delete", "p/sub/c.png": "1,5"}
    with open("out.csv", "w", newline="") as file:
        edited_rows = [[notes.get(row[0], ""), *(cell.replace("0.75", "0,75") for cell in row)] for row in rows]
        csv.writer(file, delimiter=";").writerows([["My Note", *header], [], *edited_rows])
    write_files({"p/a.png": "cat"})
    os.unlink("p/b.png")
    run_fake_classify("out.csv", "p")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        actual = {row["path"]: (row["label"], row["score"], row["My Note"]) for row in csv.DictReader(file)}
    assert actual["p/a.png"] == ("cat", "0.75", notes["p/a.png"])
    assert actual["p/sub/c.png"] == ("", "0.75", "1,5")
    assert len(actual) == 3
    assert "My Note='to delete'" in caplog.text


@pytest.mark.parametrize("field", ["note", "added"])
def test_resume_preserves_user_json_field_and_logs_its_removal(field, caplog):
    output_path = Path("out.jsonl")
    run_fake_classify(output_path, "p/a.png")
    output_path.write_text(json.dumps({field: [1]} | json.loads(output_path.read_text())))
    write_files({"p/a.png": "cat"})
    run_fake_classify(output_path, "p/a.png")
    assert [(row["label"], row[field]) for row in ResultsReader(output_path)] == [("cat", [1])]
    os.unlink("p/a.png")
    run_fake_classify(output_path, "p")
    assert f"{field}=[1]" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"a,b\r\n1,2\r\n",
        b'{"path": "mine"}',
        b'{"a": 1}\n',
        b"\xff\xd8\n",
        b"{ mine",
        b'{"path": "/", "error": "404", "time": 1}\n',
        b"path,label\na,b\n",
    ],
)
def test_unrelated_file_is_not_modified_without_overwrite(output_path, content):
    output_path.write_bytes(content)
    with pytest.raises(DopError, match="--overwrite"):
        run_fake_classify(output_path, "p")
    assert output_path.read_bytes() == content
    assert sorted(os.listdir()) == [str(output_path), "p"]
    run_fake_classify(output_path, "p", overwrite=True)
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS


def test_progress_total_omits_excluded_images(monkeypatch):
    progress_bar = tqdm(file=io.StringIO())
    monkeypatch.setattr("dop_rt.batch_job.make_progress_bar", lambda *args, **kwargs: progress_bar)
    with open_output(Path("out.jsonl"), JsonLinesFormat(), RunMetadata("r1", []), overwrite=False) as output:
        classify_files(lambda sources: [list(map(make_row, sources))], InputScan(["p"], ["sub"]), output, ["p"])
    wait_until(lambda: progress_bar.total is not None)
    assert progress_bar.total == 3


def test_resume_rejects_different_run_id(output_path):
    run_fake_classify(output_path, "p")
    with pytest.raises(DopError, match="other labels, settings or weights"):
        run_fake_classify(output_path, "p", run_id="r2")
    assert ResultsReader(output_path).metadata.run == "r1"


def test_concurrent_run_on_same_file_is_rejected(output_path):
    def start_second_run(source):
        with pytest.raises(DopError, match="another run is writing"):
            run_fake_classify(output_path, "p", overwrite=True)

    run_fake_classify(output_path, "p", on_image=start_second_run)
    assert read_predictions(output_path) == EXPECTED_PREDICTIONS


def test_file_modified_during_run_keeps_all_its_lines(output_path):
    run_fake_classify(output_path, "p")
    edited_bytes = b"\n" + output_path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    with pytest.raises(DopError, match="another program changed"):
        run_fake_classify(output_path, "p", run_id="r1-x", on_image=lambda _: output_path.write_bytes(edited_bytes))
    assert output_path.read_bytes().startswith(edited_bytes)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_disk_error_explains_how_to_resume():
    with pytest.raises(DopError, match=r"no space left on device; .* run the same command"):
        run_fake_classify("/dev/full", "p")


SNAPSHOT_STRATEGY = st.dictionaries(
    st.sampled_from(["a.png", "b.png", "x/a.png", "x/y/c.png"]), st.sampled_from(["dog", "broken"])
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(SNAPSHOT_STRATEGY, min_size=2, max_size=4), st.sampled_from(["r.jsonl", "r.csv"]))
def test_rows_match_directory_after_any_sequence_of_changes(tmp_path_factory, snapshots, output_name):
    root = tmp_path_factory.mktemp("history")
    previous_snapshot = {}
    for snapshot in snapshots:
        for deleted_path in previous_snapshot.keys() - snapshot.keys():
            (root / deleted_path).unlink()
        images = snapshot | {"z.png": "yak"}
        write_files({root / path: text for path, text in images.items() if previous_snapshot.get(path) != text})
        run_fake_classify(root / output_name, root)
        assert read_predictions(root / output_name, root) == images
        previous_snapshot = snapshot
