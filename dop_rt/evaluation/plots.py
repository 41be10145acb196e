"""Draw the figure of `dop-rt eval --plot`: a confusion matrix, beside the accuracy and the thresholds' effect."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogFormatter
from numpy.typing import NDArray

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.evaluation.formatting import Metrics, MetricsByMethod

_MAX_MATRIX_CLASSES = 24
_MAX_TICK_LENGTH = 28
_OTHER_CLASSES = "(other classes)"


def plot_evaluation(metrics_by_method: MetricsByMethod, multi_label: bool, output_path: Path) -> None:
    """Write the figure to `output_path`. The confusion matrix is that of the last method."""
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():  # a label may contain $
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # once for each character
        figure = Figure(figsize=(15, 9), layout="constrained")
        grid = figure.add_gridspec(1, 2, width_ratios=(2, 1))
        matrix_figure, side_figure = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        *_, last_name = metrics_by_method
        _plot_confusion_matrix(matrix_figure.subplots(), last_name, metrics_by_method[last_name])
        if multi_label:
            _plot_thresholds(side_figure.subplots(), metrics_by_method, "recall", "precision")
        else:
            accuracy_axes, coverage_axes = side_figure.subplots(2, 1)
            _plot_accuracy(accuracy_axes, metrics_by_method)
            _plot_thresholds(coverage_axes, metrics_by_method, "coverage", "accuracy")
        figure.savefig(output_path, dpi=120)


def select_matrix_classes(metrics: Metrics) -> list[str]:
    """Return all classes in use if they fit. Otherwise return those of the commonest confusions, pairs adjacent."""
    names = [name for name, counts in metrics["per_class"].items() if counts["images"] or counts["predicted"]]
    if len(names) <= _MAX_MATRIX_CLASSES:
        return names
    confused_names = (confusion[key] for confusion in metrics["confusions"] for key in ("expected", "predicted"))
    ranked_names = dict.fromkeys([*(name for name in confused_names if name in metrics["per_class"]), *names])
    return list(ranked_names)[:_MAX_MATRIX_CLASSES]


def build_confusion_matrix(metrics: Metrics, names: Sequence[str]) -> NDArray[np.int64]:
    """Return image counts [expected, predicted] of `names`. A last column counts the predictions of other classes."""
    index_by_name = {name: index for index, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names) + 1), np.int64)
    for name, index in index_by_name.items():
        matrix[index, index] = metrics["per_class"][name]["correct"]
    for confusion in metrics["confusions"]:
        if (row := index_by_name.get(confusion["expected"])) is not None:
            matrix[row, index_by_name.get(confusion["predicted"], -1)] += confusion["images"]
    return matrix


def _plot_confusion_matrix(axes: Axes, method_name: str, metrics: Metrics) -> None:
    per_class, names = metrics["per_class"], select_matrix_classes(metrics)
    counts, column_names = build_confusion_matrix(metrics, names), [*names, _OTHER_CLASSES]
    if not counts[:, -1].any():
        counts, column_names = counts[:, :-1], names
    image_counts = [per_class[name]["images"] for name in names]
    percentages = 100 * counts / np.maximum(image_counts, 1)[:, None]
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="% of the class's images", shrink=0.6)
    for index in range(len(names)):  # outline the diagonal, which is otherwise invisible where it is 0
        axes.add_patch(Rectangle((index - 0.5, index - 0.5), 1, 1, fill=False, edgecolor="grey"))
    font_size = 8 if len(names) > _MAX_MATRIX_CLASSES / 2 else 11
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if percentages[row, column] > 55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=font_size)
    row_labels = [f"{_shorten(name)} ({count:,})" for name, count in zip(names, image_counts, strict=True)]
    axes.set_yticks(range(len(names)), row_labels)
    axes.set_xticks(range(len(column_names)), map(_shorten, column_names), rotation=45, ha="right")
    axes.set(xlabel="prediction", ylabel="class (images)")
    subset = f": {len(names)} of {len(per_class):,} classes, the most confused" if len(names) < len(per_class) else ""
    axes.set_title(f"Confusion matrix of {escape_unprintable(method_name)}{subset}")


def _plot_accuracy(axes: Axes, metrics_by_method: MetricsByMethod) -> None:
    """Plot each method's top-1 accuracy and its confidence interval against its time per image."""
    for name, metrics in metrics_by_method.items():
        accuracy = 100 * metrics["accuracy"]
        errors = [[abs(100 * bound - accuracy)] for bound in metrics["interval"]]
        axes.errorbar(metrics["ms_per_image"], accuracy, errors, fmt="o", capsize=4, label=name)
    axes.set(title="Accuracy and cost", xscale="log", xlabel="ms/image", ylabel="accuracy, % (95% interval)")
    # The default formatters of a logarithmic axis emit math text.
    axes.xaxis.set_major_formatter(LogFormatter())
    axes.xaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3, which="both")
    axes.legend()


def _plot_thresholds(axes: Axes, metrics_by_method: MetricsByMethod, x_key: str, y_key: str) -> None:
    """Plot one curve per method, with a point for each threshold. Those of the last method are annotated."""
    for name, metrics in metrics_by_method.items():
        points = [point for point in metrics["thresholds"] if None not in (point[x_key], point[y_key])]
        positions = {point["min_score"]: (100 * point[x_key], 100 * point[y_key]) for point in points}
        axes.plot([x for x, _ in positions.values()], [y for _, y in positions.values()], "o-", label=name)
    for position, min_score in {position: min_score for min_score, position in positions.items()}.items():
        axes.annotate(f"{min_score:g}", position, xytext=(4, 4), textcoords="offset points", size=8)
    axes.set(title="By --min-score", xlabel=f"{x_key}, %", ylabel=f"{y_key}, %")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")


def _shorten(name: str) -> str:
    text = escape_unprintable(name)
    return text if len(text) <= _MAX_TICK_LENGTH else text[: _MAX_TICK_LENGTH - 1] + "…"
