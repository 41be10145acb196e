"""Prints the results of `benchmarks.gpu`, compares them with the targets, and saves them as JSON."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from dop_rt.utils.files import write_atomically

THROUGHPUT_UNIT = "images/s"
_PRINTED_KERNEL_COUNT = 8


@dataclass
class RowResult:
    """The outcome of one row, or of a task that produced no more rows.

    Attributes:
        note: What ran, or why the row failed or was skipped.
        kernels: For a profile, each kernel's name, and its calls and milliseconds per batch, slowest first.
    """

    name: str = ""
    status: Literal["passed", "failed", "skipped"] = "passed"
    value: float | None = None
    unit: str = ""
    label_count: int | None = None
    peak_memory_gb: float | None = None
    note: str = ""
    kernels: list[dict[str, Any]] = field(default_factory=list)


class Target(NamedTuple):
    """A target on an H100: a minimum speed-up over `baseline_row`, or without one, a limit on the row's value."""

    row: str
    limit: float
    unit: str = "x"
    baseline_row: str | None = None
    uses_paper_model: bool = False


_COMPILED_ENCODER_ROW = "open_clip, compiled, encoder"
_COMPILED_FILES_ROW = "open_clip, compiled, JPEG files"
TARGETS = (
    Target("dop, torch, encoder", 2, baseline_row=_COMPILED_ENCODER_ROW),
    Target("dop, fp8, encoder", 2, baseline_row=_COMPILED_ENCODER_ROW),
    Target("exact, torch, encoder", 2, baseline_row=_COMPILED_ENCODER_ROW),
    Target("dop, torch, JPEG files", 2, baseline_row=_COMPILED_FILES_ROW),
    Target("dop, fp8, JPEG files", 2, baseline_row=_COMPILED_FILES_ROW),
    Target("paper, torch, one image", 20, baseline_row="TPT, one image", uses_paper_model=True),
    Target("paper, torch, one image", 6, "ms", uses_paper_model=True),
    Target("dop, torch, one image", 1, "ms"),
    Target("dop, new process, five images", 1, baseline_row="open_clip, new process, five images"),
    Target("dop, torch, decoded pixels", 10_000, THROUGHPUT_UNIT),
    Target("paper, torch, one image, many labels", 15, "ms", uses_paper_model=True),
)


def _format_value(value: float, unit: str) -> str:
    decimals = {THROUGHPUT_UNIT: 0, "ms": 3}.get(unit, 2)
    return f"{value:,.{decimals}f} {unit}"


def _print_row(name: str, label_count: object, measurement: str, peak_memory: str, note: str) -> None:
    click.echo(f"{name:<42}{label_count!s:>7}{measurement:>18}{peak_memory:>9}  {note}".rstrip())


class Report:
    """Collects results. The JSON file is complete and valid after every row.

    Args:
        json_path: The output file.
        header: Descriptions of the machine and the inputs, by JSON key.
        default_model: The name of the model that most targets apply to.
        paper_model: The name of the model that the targets of the `paper` method apply to.
    """

    def __init__(self, json_path: Path, header: dict[str, str], default_model: str, paper_model: str) -> None:
        self._json_path, self._header = json_path, header
        self._default_model, self._paper_model = default_model, paper_model
        self._start_time = time.monotonic()
        self._rows: list[dict[str, Any]] = []
        self._write_json()
        click.echo("\n".join(header.values()) + "\n")
        _print_row("", "labels", "measured", "peak GB", "")

    @property
    def has_failures(self) -> bool:
        return any(row["status"] == "failed" for row in self._rows)

    def add_result(self, model_name: str, result: RowResult) -> None:
        """Save and print `result`. `model_name` is empty for a row that does not depend on a model."""
        if not self._rows or self._rows[-1]["model"] != model_name:
            click.echo(f"\n{model_name or 'Any model'}")
        elapsed_seconds = round(time.monotonic() - self._start_time, 1)
        self._rows.append({"model": model_name, **asdict(result), "elapsed_seconds": elapsed_seconds})
        self._write_json()
        if result.status == "skipped":
            click.echo(f"skipped {result.name}: {result.note}")
        elif result.status == "failed":
            click.echo(f"{result.name:<41} FAILED: {result.note}")
        else:
            measurement = "passed" if result.value is None else _format_value(result.value, result.unit)
            peak_memory = f"{result.peak_memory_gb:.1f}" if result.peak_memory_gb else ""
            _print_row(result.name, result.label_count or "", measurement, peak_memory, result.note)
        for kernel in result.kernels[:_PRINTED_KERNEL_COUNT]:
            click.echo(f"{kernel['ms']:>10.3f} ms {kernel['calls']:>5.0f} calls  {kernel['name'][:80]}")

    def print_summary(self) -> None:
        click.echo(f"\n{'Targets on an H100':<74}{'measured':>17}{'target':>17}")
        for target in self._compare_with_targets():
            measured = "not measured" if target["value"] is None else _format_value(target["value"], target["unit"])
            outcome = {True: "met", False: "MISSED", None: ""}[target["is_met"]]
            limit = f"{target['limit']:,} {target['unit']}"
            click.echo(f"{target['name']:<74}{measured:>17}{limit:>17}  {outcome}".rstrip())
        if self.has_failures:
            click.echo("\nFailed: " + "; ".join(row["name"] for row in self._rows if row["status"] == "failed"))
        click.echo(f"\nThe results are in {self._json_path}.")

    def _compare_with_targets(self) -> list[dict[str, Any]]:
        rows = {(row["model"], row["name"]): row for row in self._rows if row["value"]}
        comparisons = []
        for target in TARGETS:
            model_name = self._paper_model if target.uses_paper_model else self._default_model
            row, baseline = rows.get((model_name, target.row)), rows.get((model_name, target.baseline_row))
            value = None
            if row and not target.baseline_row:
                value = row["value"]
            elif row and baseline:
                ratio = row["value"] / baseline["value"]
                value = ratio if row["unit"] == THROUGHPUT_UNIT else 1 / ratio
            is_met = None if value is None else value <= target.limit if target.unit == "ms" else value >= target.limit
            comparisons.append(
                {
                    "model": model_name,
                    "name": f"{target.row} vs {target.baseline_row}" if target.baseline_row else target.row,
                    "value": value,
                    "unit": target.unit,
                    "limit": target.limit,
                    "is_met": is_met,
                }
            )
        return comparisons

    def _write_json(self) -> None:
        document = self._header | {"targets": self._compare_with_targets(), "rows": self._rows}
        with write_atomically(self._json_path) as temporary_path:
            temporary_path.write_text(json.dumps(document, indent=1))
