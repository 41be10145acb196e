"""The description of one evaluation, and the rules between its options. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dop_rt.config import ClassifierConfig, Label, Settings
from dop_rt.errors import UsageError
from dop_rt.evaluation.presets import DatasetPreset


@dataclass(frozen=True)
class EvaluationConfig:
    """Everything that `evaluate_dataset` needs.

    Attributes:
        dataset: A directory of `<domain>/<class>/image` or `<class>/image`, or the path, pattern or URL of shards.
        methods: The settings of each method, by its name in the report.
        classifier: What the methods share. Its `settings` and `labels` are ignored.
        labels: The labels of some or all of the classes. Other classes use the dataset's names.
        preset: The dataset's metadata, if it is one of the paper's.
        sample_size: The number of images to evaluate. None evaluates all.
        shot_count: The number of images per class to hold out as few-shot examples.
        seed: The seed of the sample and of the held-out images.
        fresh: Whether to ignore the stored outcomes of earlier runs.
        corrections: A corrections file whose labels replace the dataset's.
        image_column: The Parquet column with the images.
        label_column: The Parquet column with the classes.

    Raises:
        UsageError: Two options conflict.
    """

    dataset: str
    methods: Mapping[str, Settings]
    classifier: ClassifierConfig
    labels: Sequence[Label] = ()
    preset: DatasetPreset | None = None
    sample_size: int | None = None
    shot_count: int | None = None
    seed: int = 0
    fresh: bool = False
    corrections: Path | None = None
    image_column: str | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        if self.shot_count and self.classifier.examples:
            raise UsageError("pass --shots or --examples, not both")
