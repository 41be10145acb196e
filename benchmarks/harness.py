"""Times runners in interleaved rounds on the same images, so that drift in machine speed affects all equally."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.timing import Table, measure_ms
from dop_rt.utils.logging import make_progress_bar

MS_PER_IMAGE = "ms/image"
SPEEDUP_PREFIX = "speed-up vs "

Runner = Callable[[Sequence[str]], list[str]]
"""A function from image paths to predicted labels."""


@dataclass
class RunnerResult:
    """The timings and predictions of one runner."""

    round_times_ms: list[float] = field(default_factory=list)
    predictions: dict[str, str] = field(default_factory=dict)  # path -> label

    def run_round(self, runner: Runner, paths: Sequence[str]) -> None:
        """Call `runner` on `paths`, and record its duration and predictions."""

        def predict() -> None:
            self.predictions.update(zip(paths, runner(paths), strict=True))

        self.round_times_ms.append(measure_ms(predict))

    @property
    def ms_per_image(self) -> float:
        return sum(self.round_times_ms) / len(self.predictions)

    def compute_accuracy(self, expected: Mapping[str, str], paths: Sequence[str]) -> float:
        """Return the percentage of `paths` whose prediction equals `expected[path]`."""
        return 100 * sum(self.predictions[path] == expected[path] for path in paths) / len(paths)


def run_interleaved(
    runners: Mapping[str, Runner],
    paths: Sequence[str],
    round_count: int,
    warmup_paths: Sequence[str],
    max_images: Mapping[str, int] = {},
) -> dict[str, RunnerResult]:
    """Time every runner on `paths`, reversing the order of the runners after every round.

    Args:
        runners: The runners, by name.
        paths: The images to time. They are partitioned among the rounds, so no runner processes one twice.
        round_count: The number of rounds.
        warmup_paths: Images that every runner processes first, untimed. May be empty.
        max_images: By runner name, a limit that restricts the runner to a prefix of `paths`.

    Returns:
        The results, by runner name.
    """
    if warmup_paths:
        for runner in runners.values():
            runner(warmup_paths)
    results = {name: RunnerResult() for name in runners}
    names = list(runners)
    for round_index in make_progress_bar("rounds", range(round_count), unit="round"):
        for name in names:
            if round_paths := paths[: max_images.get(name)][round_index::round_count]:
                results[name].run_round(runners[name], round_paths)
        names.reverse()
    return results


def compare_times(times: Mapping[str, float], *references: str, column: str = MS_PER_IMAGE) -> Table:
    """Return a table with `times` in `column`, and a speed-up column for every reference that is in `times`."""
    reference_times = {reference: times[reference] for reference in references if reference in times}
    return {
        name: {column: time}
        | {SPEEDUP_PREFIX + reference: reference_time / time for reference, reference_time in reference_times.items()}
        for name, time in times.items()
    }


def compare_results(results: Mapping[str, RunnerResult], *references: str) -> Table:
    """Return a table of every runner's ms/image and its speed-up over the runners named in `references`."""
    return compare_times({name: result.ms_per_image for name, result in results.items()}, *references)
