"""Format an evaluation's metrics and diagnosis as text."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.evaluation.diagnosis import rank_classes

Metrics = Mapping[str, Any]
MetricsByMethod = Mapping[str, Metrics]

_MAX_LISTED_CLASSES = 40
_MAX_LISTED_CONFUSIONS = 10
_MAX_ADVISED_CLASSES = 3
_MULTI_LABEL_KEYS_BY_HEADER = {"F1": "f1", "precision": "precision", "recall": "recall", "mAP": "map"}
_RATIO_KEYS_BY_HEADER = {"precision": "precision", "recall": "recall", "F1": "f1"}


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as a text table. The first column is left-aligned, and the others are right-aligned."""
    rows = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def format_table(metrics_by_method: MetricsByMethod) -> str:
    """Return single-label metrics with one row per method. With several domains, each gets an accuracy column."""
    domains = list(next(iter(metrics_by_method.values()))["domains"])
    domains = domains if len(domains) > 1 else []
    change_keys = ["fixed", "broken"] if len(metrics_by_method) > 1 else []
    rows = [["method", *domains, "accuracy", "95% interval", "top-5", *change_keys, "calibration", "views", "ms"]]
    for name, metrics in metrics_by_method.items():
        rows.append(
            [
                name,
                *(_format_percentage(metrics["domains"][domain]) for domain in domains),
                _format_percentage(metrics["accuracy"]),
                "-".join(map(_format_percentage, metrics["interval"])),
                _format_percentage(metrics["top5"]),
                *(str(metrics[key]) for key in change_keys),
                _format_percentage(metrics["calibration_error"]),
                f"{metrics['views_per_image']:.2f}",
                f"{metrics['ms_per_image']:.1f}",
            ]
        )
    return align_columns(rows)


def format_multi_label_table(metrics_by_method: MetricsByMethod) -> str:
    """Return multi-label metrics with one row per method."""
    rows = [["method", *_MULTI_LABEL_KEYS_BY_HEADER]]
    for name, metrics in metrics_by_method.items():
        rows.append([name, *(f"{metrics[key]:.3f}" for key in _MULTI_LABEL_KEYS_BY_HEADER.values())])
    return align_columns(rows)


def format_diagnosis(method_name: str, metrics: Metrics, multi_label: bool) -> str:
    """Return the tables of one method's classes, commonest confusions and thresholds."""
    tables = [
        _format_classes(method_name, metrics["per_class"], multi_label),
        _format_confusions(metrics),
        _format_multi_label_thresholds(metrics["thresholds"]) if multi_label else _format_coverage(metrics),
    ]
    return "\n\n".join(filter(None, tables))


def format_advice(metrics: Metrics, labels_file: str | None) -> str:
    """Return how to reword the classes that do badly, or "" if there are none.

    Args:
        metrics: One method's metrics.
        labels_file: The value of `--labels`. A `--label` would only add to a label of that file.
    """
    weak_names = metrics["weak_classes"]
    if not weak_names:
        return ""
    lines = []
    for name in weak_names[:_MAX_ADVISED_CLASSES]:
        counts = metrics["per_class"][name]
        lines.append(
            f"{name!r} does badly: it is given to {counts['correct']:,} of its {counts['images']:,} images, "
            f"and wrongly to {counts['predicted'] - counts['correct']:,}"
        )
    if omitted_count := len(weak_names[_MAX_ADVISED_CLASSES:]):
        lines.append(f"and {omitted_count:,} more, which --json lists as weak_classes")
    label_line = f"{weak_names[0]} = DESCRIPTION | ANOTHER DESCRIPTION"
    syntax = f"in {labels_file}, write {label_line}" if labels_file else f"add --label {shlex.quote(label_line)}"
    lines.append(f"reword a class with what its images show: {syntax}")
    if (min_score := metrics["per_class"][weak_names[0]].get("best_min_score")) is not None:
        option_value = shlex.quote(f"{weak_names[0]}={min_score:g}")
        lines.append(f"or give it examples with --examples, or its best threshold with --min-score {option_value}")
    return "\n".join(map(escape_unprintable, lines))


def _format_classes(method_name: str, per_class: Mapping[str, Metrics], multi_label: bool) -> str:
    ratio_keys = _RATIO_KEYS_BY_HEADER | ({"AP": "average_precision"} if multi_label else {})
    format_ratio = _format_fraction if multi_label else _format_percentage
    names = rank_classes(per_class)
    rows = [[f"class ({method_name})", "images", "predicted", *ratio_keys, *["best --min-score"] * multi_label]]
    for name in names[:_MAX_LISTED_CLASSES]:
        metrics = per_class[name]
        row = [name, f"{metrics['images']:,}", f"{metrics['predicted']:,}"]
        row += [format_ratio(metrics[key]) for key in ratio_keys.values()]
        if multi_label:
            row.append("-" if metrics["best_min_score"] is None else f"{metrics['best_min_score']:g}")
        rows.append(row)
    omitted_count = len(names[_MAX_LISTED_CLASSES:])
    footer = f"\n({omitted_count:,} more classes have at least this F1; --json lists them)" if omitted_count else ""
    return align_columns(rows) + footer


def _format_confusions(metrics: Metrics) -> str:
    rows = [["confusion (class -> prediction)", "images", "% of class"]]
    for confusion in metrics["confusions"][:_MAX_LISTED_CONFUSIONS]:
        expected, image_count = confusion["expected"], confusion["images"]
        class_metrics = metrics["per_class"].get(expected)  # "none of these" is not a class
        fraction = image_count / class_metrics["images"] if class_metrics else None
        rows.append([f"{expected} -> {confusion['predicted']}", f"{image_count:,}", _format_percentage(fraction)])
    return align_columns(rows) if metrics["confusions"] else ""


def _format_coverage(metrics: Metrics) -> str:
    points = {f"{point['min_score']:g}": point for point in metrics["thresholds"]}
    if metrics["at_min_score"]:
        points["as given"] = metrics["at_min_score"]
    rows = [
        [name, f"{point['images']:,}", _format_percentage(point["coverage"]), _format_percentage(point["accuracy"])]
        for name, point in points.items()
    ]
    return align_columns([["--min-score", "labelled", "coverage", "accuracy"], *rows])


def _format_multi_label_thresholds(points: Sequence[Metrics]) -> str:
    rows = [
        [f"{point['min_score']:g}", *(_format_fraction(point[key]) for key in _RATIO_KEYS_BY_HEADER.values())]
        for point in points
    ]
    return align_columns([["--min-score", *_RATIO_KEYS_BY_HEADER], *rows])


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def _format_fraction(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.3f}"
