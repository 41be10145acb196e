"""A classification job without a model.

A fake image is a text file that contains its labels joined by "+", or "none", or "broken" for a decoding error. Text
after "#" is ignored, so that images with the same labels can have different content.
"""

import csv
import json
import os
import signal
import sys
import threading
from pathlib import Path

from tqdm import tqdm

from dop_rt.batch_job import InputScan, classify_files
from dop_rt.results import ResultsReader, RunMetadata
from dop_rt.results.formats import CsvFormat, JsonLinesFormat
from dop_rt.results.output import open_output
from dop_rt.results.parquet_journal import ParquetFormat

MIN_COSINE = -0.5  # only a "none" image is below it
MUTATING_CALLS = {"write", "writelines", "truncate", "rename", "replace", "unlink", "symlink", "fsync", "sendfile"}


def write_files(text_by_path):
    for path, text in text_by_path.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


def make_row(source, run_id="r1", multi_label=False):
    """Return the result row of a fake image, or the error row of a scanner error."""
    if not isinstance(source, str):
        return {"path": source.path, "error": source.content}
    try:
        text = Path(source).read_text().partition("#")[0]
    except OSError:
        return {"path": source, "error": "unreadable"}
    if text == "broken":
        return {"path": source, "error": text}
    labels = [] if text == "none" else text.split("+")
    label = labels[0] if labels else None
    top = [{"label": "nearest" if label is None else label, "score": 0.75}, {"label": "-cat", "score": 0.25}]
    row = {"path": source, "label": label, "score": 0.75, "cosine": -0.1 if labels else -0.9, "top": top, "style": None}
    return row | {"views": 1, "backbone": "b", "run": run_id} | ({"labels": labels} if multi_label else {})


def run_fake_classify(
    output_path,
    *paths,
    run_id="r1",
    overwrite=False,
    multi_label=False,
    labels=(),
    exclude_patterns=(),
    on_image=lambda source: None,
):
    """Classify the fake images in `paths` and return the `RunSummary`. `on_image` is called before each one."""

    def classify_images(sources):
        for source in sources:
            on_image(source)
            yield [make_row(source, run_id, multi_label)]

    output_path = Path(output_path)
    row_format = {".csv": CsvFormat(2, True, multi_label), ".parquet": ParquetFormat(multi_label)}.get(
        output_path.suffix, JsonLinesFormat()
    )
    metadata = RunMetadata(
        run_id, list(labels), multi_label, min_cosine=MIN_COSINE, home=str(output_path.resolve().parent)
    )
    with open_output(output_path, row_format, metadata, overwrite) as output:
        return classify_files(classify_images, InputScan(map(str, paths), exclude_patterns), output)


def read_predictions(results_path, root="."):
    """Return each image's label or error by its path relative to `root`. Assert that no image has two rows."""
    reader = ResultsReader(Path(results_path))
    resolve_file = reader.path_resolver.resolve_file
    predictions = {
        str(Path(resolve_file(row)).relative_to(Path(root).resolve())): row.get("error") or row["label"]
        for row in reader
    }
    assert len(predictions) == len(list(reader.open_parser()))
    return predictions


def read_records(results_path):
    """Return the unparsed rows of a results file by their `path`."""
    with open(results_path, encoding="utf-8-sig", newline="") as file:
        records = csv.DictReader(file) if Path(results_path).suffix == ".csv" else map(json.loads, file)
        return {record["path"]: record for record in records}


def edit_rows(results_path, changes_by_path):
    """Change or add fields of rows, as a spreadsheet or a script would."""
    records = read_records(results_path)
    for path, changes in changes_by_path.items():
        records[path] |= changes
    with open(results_path, "w", encoding="utf-8", newline="") as file:
        if Path(results_path).suffix != ".csv":
            file.writelines(json.dumps(record) + "\n" for record in records.values())
            return
        writer = csv.DictWriter(file, list({name: None for record in records.values() for name in record}))
        writer.writeheader()
        for record in records.values():
            writer.writerow(
                {name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in record.items()}
            )


def read_tree(directory):
    """Return the text of each file under `directory`, except the sort journal, by its relative path."""
    return {
        str(path.relative_to(directory)): path.read_text()
        for path in Path(directory).rglob("*")
        if not path.is_dir() and not path.name.startswith(".dop-rt-sorted")
    }


def run_until_killed(call_number, function):
    """Run `function` in a child process that gets SIGKILL just before mutating call `call_number`, counted from 1.

    Return the child's exit code.
    """
    remaining_calls = call_number

    def count_call(frame, event, callee):
        nonlocal remaining_calls
        if event == "c_call" and callee.__name__ in MUTATING_CALLS and not isinstance(callee.__self__, str):
            remaining_calls -= 1
            if not remaining_calls:
                os.kill(os.getpid(), signal.SIGKILL)

    child_pid = os.fork()
    if not child_pid:
        try:
            tqdm.set_lock(threading.RLock())  # the default is shared with the parent, and a kill would leave it locked
            sys.setprofile(count_call)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
