"""Renders the HTML template with its styles, script and data inlined."""

import base64
import hashlib
from collections import defaultdict
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from dop_rt.config.thresholds import SCORE_DECIMALS, get_default_min_score
from dop_rt.data.corrections import Corrections
from dop_rt.data.csv_escaping import LITERAL_BACKSLASH_PATHS, escape_cell, escape_unprintable
from dop_rt.data.directory_names import parse_directory_name
from dop_rt.data.sort_history import SortHistory
from dop_rt.report.image_files import ImageFile, load_image_files
from dop_rt.report.next_commands import TIMESTAMP_PLACEHOLDER, CommandOptions, NextCommands, build_next_commands
from dop_rt.report.score_counts import SLIDER_STOPS
from dop_rt.report.summary import ImageEntry, ResultsSummary
from dop_rt.results import ResultsReader
from dop_rt.results.label_edits import is_label_edited
from dop_rt.results.metadata import get_base_run_id
from dop_rt.utils.cache import compute_cache_key

# The first bytes of page.html. They identify an existing file as a report that may be replaced, so do not change them.
MARK = b"<!doctype html>\n<!-- dop-rt report -->"

_STYLE_FILES = ("page.css", "card.css")
_SCRIPT_FILES = (
    "base.js",
    "storage.js",
    "thresholds.js",
    "corrections.js",
    "card.js",
    "gallery.js",
    "overview.js",
    "picker.js",
    "pointer.js",
    "review.js",
)

_PageImages = list[tuple[ImageEntry, ImageFile]]


def _read_assets(*file_names: str) -> str:
    return "\n".join(files(__package__).joinpath("web", name).read_text("utf-8") for name in file_names)


def _compute_storage_keys(results: ResultsReader, entries: list[ImageEntry]) -> dict[str, str]:
    """Return the keys under which the browser stores the user's edits. Changing either loses existing edits."""
    results_path = str(results.path.resolve())
    job = sorted(results.metadata.labels) if results.metadata else [entry.row.get("run") for entry in entries[:1]]
    return {"storageKey": compute_cache_key(results_path), "format1StorageKey": compute_cache_key(results_path, job)}


def _round_score(score: float) -> float:
    return round(score, SCORE_DECIMALS)


def _serialize_identity(path: Path | str, content_id: str | None) -> dict[str, str]:
    return {"file": escape_cell(str(path), LITERAL_BACKSLASH_PATHS), "content": content_id or ""}


def _serialize_image(entry: ImageEntry, image_file: ImageFile) -> dict[str, Any]:
    run_id, is_edited = str(entry.row.get("run")), is_label_edited(entry.row)
    return {
        **_serialize_identity(image_file.path, image_file.content_id),
        "path": escape_unprintable(entry.row["path"]),
        "url": image_file.location and image_file.location.as_uri(),
        "thumbnail": image_file.thumbnail,
        "labels": list(map(escape_cell, entry.labels)),
        "top": [(escape_cell(label), score) for label, score in entry.top_scores.items()],
        "candidates": [(escape_cell(label), *map(_round_score, bounds)) for label, *bounds in entry.candidates],
        "datasetLabels": entry.dataset_labels and list(map(escape_cell, entry.dataset_labels)),
        "pair": entry.confusable_pair and list(map(escape_cell, entry.confusable_pair)),
        "isEdited": is_edited,
        "mayHaveUserLabels": is_edited or run_id != get_base_run_id(run_id),
    }


def _serialize_corrections(corrections: Corrections, images: _PageImages) -> list[dict[str, Any]]:
    """Return every correction. One that applies to an image on the page gets the path and content of that image."""
    matches = [(entry.correction, str(file.path), file.content_id) for entry, file in images if entry.correction]
    matched_corrections = {correction for correction, *_ in matches}
    remaining = [(item, item.path, item.content_id) for item in corrections if item not in matched_corrections]
    return [
        {**_serialize_identity(path, content_id), "answer": list(map(escape_cell, correction.labels))}
        for correction, path, content_id in (*remaining, *matches)
    ]


def _find_sorted_directory(summary: ResultsSummary, images: _PageImages) -> Path | None:
    """Return the output directory into which `sort --move` has moved the images by this run's labels, if any."""
    moved_files = (file.location for _, file in images if file.location and file.location != file.path)
    label_directories = (path.parent for path in moved_files)
    return next(
        (path.parent for path in label_directories if parse_directory_name(path.name) in summary.label_counts), None
    )


def _serialize_labels(summary: ResultsSummary, entries: list[ImageEntry]) -> list[dict[str, Any]]:
    """A label's histogram has an edge at every threshold that the page offers, so that its counts are exact."""
    metadata, min_scores = summary.results.metadata, summary.thresholds.label_min_scores
    run_labels = set(metadata.labels if metadata else summary.label_counts)
    edges = defaultdict[str, list[float]](lambda: [summary.thresholds.default_min_score])
    for label, score in chain(min_scores.items(), (item[:2] for entry in entries for item in entry.candidates)):
        edges[label].append(score)
    corrected_labels = (label for correction in summary.corrections for label in correction.labels)
    return [
        {
            "id": escape_cell(label),
            "name": escape_unprintable(label),
            "count": summary.label_counts[label],
            "histogram": summary.score_counts.compute_histogram(label, map(_round_score, edges[label])),
            "isRunLabel": label in run_labels,
            "threshold": _round_score(min_scores[label]) if label in min_scores else None,
        }
        for label in dict.fromkeys([*summary.label_counts, *corrected_labels])
        if label is not None
    ]


def _build_page_data(summary: ResultsSummary, images: _PageImages, next_commands: NextCommands) -> dict[str, Any]:
    """Return the JSON data that the page's script reads.

    A label's id, and an image's `file` and `content`, are cells of a corrections file, without CSV quoting.
    """
    entries, threshold = [entry for entry, _ in images], _round_score(summary.thresholds.default_min_score)
    return {
        **_compute_storage_keys(summary.results, entries),
        "classifiedCount": summary.classified_count,
        "multiLabel": summary.multi_label,
        "threshold": threshold,
        "builtinThreshold": get_default_min_score(summary.multi_label),
        "sliderStops": SLIDER_STOPS,
        "topScoreHistogram": summary.score_counts.compute_histogram(None, [threshold]),
        "labels": _serialize_labels(summary, entries),
        "noLabelCount": summary.label_counts[None],
        "pairs": [(list(map(escape_cell, pair)), count) for pair, count in summary.get_top_pairs()],
        "images": [_serialize_image(entry, image_file) for entry, image_file in images],
        "corrections": _serialize_corrections(summary.corrections, images),
        "timestampPlaceholder": TIMESTAMP_PLACEHOLDER,
        "downloadName": next_commands.download_name,
        "commands": next_commands.commands,
        "thresholdCommand": next_commands.threshold_command,
    }


def render_page(summary: ResultsSummary, history: SortHistory, options: CommandOptions, corrections_time: float) -> str:
    """Return the report as a self-contained HTML document.

    Args:
        summary: The statistics and the images to show.
        history: Finds the images that `sort --move` has moved.
        options: The options that the page repeats in the commands that it suggests.
        corrections_time: The modification time of the corrections file in seconds since the epoch, or 0.
    """
    entries = summary.select_entries()
    image_files = load_image_files(summary.results, [entry.row for entry in entries], history)
    images = list(zip(entries, image_files, strict=True))
    sorted_directory = _find_sorted_directory(summary, images)
    next_commands = build_next_commands(summary.results, options, sorted_directory)
    data = _build_page_data(summary, images, next_commands) | {"correctionsTime": 1000 * corrections_time}
    script = _read_assets(*_SCRIPT_FILES)
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"escape_unprintable": escape_unprintable, "format_count": "{:,}".format}
    return environment.from_string(_read_assets("page.html")).render(
        title=summary.results.path.name,
        summary=summary,
        data=data,
        omitted_count=summary.classified_count - len(images),
        has_moved_images=sorted_directory is not None,
        classify_note=next_commands.classify_note,
        threshold_note=next_commands.threshold_note,
        styles=_read_assets(*_STYLE_FILES),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
