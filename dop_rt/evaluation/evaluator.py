"""Evaluate methods on a dataset: select the images, build the classifiers, and compute the metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dop_rt.batch_job import describe_run
from dop_rt.classifier import Classifier
from dop_rt.config import PRESETS, ClassifierConfig, Label, OutputConfig, Thresholds
from dop_rt.data.locations import redact_url
from dop_rt.errors import DopError
from dop_rt.evaluation.config import EvaluationConfig
from dop_rt.evaluation.dataset import read_dataset
from dop_rt.evaluation.disagreements import Disagreement
from dop_rt.evaluation.formatting import MetricsByMethod
from dop_rt.evaluation.metrics import Outcomes, compute_metrics, diagnose_outcomes, is_near_chance_level
from dop_rt.evaluation.multi_label import classify_multi_label, compute_multi_label_metrics
from dop_rt.evaluation.run import run_methods
from dop_rt.evaluation.selection import ExpectedLabels, select_images
from dop_rt.results import RunMetadata
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.prediction import Prediction, Score


@dataclass(frozen=True)
class EvaluationReport:
    """The result of `evaluate_dataset`.

    Attributes:
        metrics: The metrics of each method, in the order of the report.
        labels: The dataset's classes.
        image_count: The number of images that every method classified.
        failed_count: The number of other images.
        backbone_name: The name of the backbone.
        engine: The engine selection of the last method.
        baseline_name: The method that "fixed" and "broken" are counted against. None in multi-label mode.
        disagreements: The images on which the last method disagrees with the dataset.
        metadata: Describes the last method's run.
    """

    metrics: MetricsByMethod
    labels: Sequence[Label]
    image_count: int
    failed_count: int
    backbone_name: str
    engine: str
    baseline_name: str | None
    disagreements: Sequence[Disagreement]
    metadata: RunMetadata

    @property
    def is_near_chance_level(self) -> bool:
        """Whether even the best top-1 accuracy is close to that of random guessing."""
        if self.metadata.multi_label:
            return False
        best_accuracy = max(metrics["accuracy"] for metrics in self.metrics.values())
        return is_near_chance_level(best_accuracy, len(self.labels))

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `dop-rt eval --json` prints."""
        return {
            "backbone": self.backbone_name,
            "engine": self.engine,
            "classes": len(self.labels),
            "images": self.image_count,
            "failed": self.failed_count,
            "baseline": self.baseline_name,
            "methods": self.metrics,
        }


def evaluate_dataset(config: EvaluationConfig) -> EvaluationReport:
    """Run every method of `config` on the same images. An image that cannot be read is logged and skipped.

    With examples or adaptation, each adapted method is also reported without them, as "<name>, from text alone".

    Raises:
        DopError: The dataset or the examples are invalid, the model cannot be loaded, or no image can be read.
    """
    output = config.classifier.output
    images, labels = read_dataset(
        config.dataset,
        config.preset,
        config.labels,
        output.multi_label,
        config.image_column,
        config.label_column,
    )
    thresholds = output.thresholds
    min_scores = thresholds.get_min_scores([label.name for label in labels])
    # Single-label thresholds are applied to the outcomes, so that the stored ones serve every `min_score`.
    output = replace(output, top_k=len(labels)) if output.multi_label else OutputConfig()
    config = replace(config, classifier=replace(config.classifier, labels=labels, output=output))
    expected_labels, examples = select_images(config, images)
    config = replace(config, shot_count=None, classifier=replace(config.classifier, examples=examples))
    classifiers, baseline_name = _build_classifiers(config, [image.path for image in expected_labels])

    metrics: dict[str, dict[str, Any]] = {}
    if output.multi_label:
        for name, classifier in classifiers.items():
            multi_label_outcomes = classify_multi_label(classifier, expected_labels)
            metrics[name] = compute_multi_label_metrics(multi_label_outcomes, min_scores)
        image_count = min(method_metrics["images"] for method_metrics in metrics.values())
        disagreements = multi_label_outcomes.disagreements
    else:
        outcomes_by_method = _run_single_label(config, classifiers, expected_labels)
        for name, outcomes in outcomes_by_method.items():
            metrics[name] = compute_metrics(outcomes, outcomes_by_method[baseline_name])
            metrics[name] |= diagnose_outcomes(outcomes, list(min_scores), thresholds)
        image_count, disagreements = len(outcomes), _find_disagreements(outcomes, thresholds)

    *_, last_classifier = classifiers.values()
    return EvaluationReport(
        metrics=metrics,
        labels=labels,
        image_count=image_count,
        failed_count=len(expected_labels) - image_count,
        backbone_name=last_classifier.backbone.name,
        engine=str(last_classifier.engine_selection),
        baseline_name=None if output.multi_label else baseline_name,
        disagreements=disagreements,
        metadata=describe_run(last_classifier),
    )


def _build_classifiers(config: EvaluationConfig, paths: Sequence[str]) -> tuple[dict[str, Classifier], str]:
    """Return a classifier for each row of the report, and the name of the baseline: plain `clip`, or the first row.

    The classifiers share the backbones. One that needs adaptation adapts to `paths`.
    """
    shared = config.classifier
    backbone = Backbone(shared.model, shared.runtime)
    escalation_backbone = Backbone(shared.escalation_model, shared.runtime) if shared.escalation_model else None
    configs: dict[str, ClassifierConfig] = {}
    baseline_name = None
    for name, settings in config.methods.items():
        is_plain_clip = name == "clip" and settings == PRESETS["clip"]
        # Plain `clip` learns from images only if there is no other method to do so.
        is_adapted = (shared.examples or shared.adapt) and not (is_plain_clip and len(config.methods) > 1)
        zero_shot_name = f"{name}, from text alone" if is_adapted else name
        configs[zero_shot_name] = replace(shared, settings=settings, examples=None, adapt=False)
        if is_plain_clip:
            configs[zero_shot_name] = replace(configs[zero_shot_name], escalation_model=None)
            baseline_name = zero_shot_name
        if is_adapted:
            configs[name] = replace(shared, settings=settings)
    classifiers = {
        name: Classifier.from_config(
            method, paths, (backbone, escalation_backbone if method.escalation_model else None)
        )
        for name, method in configs.items()
    }
    return classifiers, baseline_name or next(iter(classifiers))


def _run_single_label(
    config: EvaluationConfig, classifiers: Mapping[str, Classifier], expected_labels: ExpectedLabels
) -> Mapping[str, Outcomes]:
    images = [image._replace(label=labels[0]) for image, labels in expected_labels.items()]
    outcomes_by_method = run_methods(classifiers, images, config.fresh)
    if not all(outcomes_by_method.values()):
        raise DopError(f"none of the images in {redact_url(config.dataset)} could be read")
    return outcomes_by_method


def _find_disagreements(outcomes: Outcomes, thresholds: Thresholds) -> list[Disagreement]:
    """Return the images whose best label is wrong and passes its threshold."""
    disagreements = []
    for image, outcome in outcomes.items():
        label, score = outcome.top_labels[0], outcome.score
        if label != image.label and thresholds.passes_score(label, score):
            top = tuple(map(Score, outcome.top_labels, (score, *outcome.runner_up_scores)))
            prediction = Prediction(
                image.path, label, score, outcome.cosine, top, outcome.style, outcome.view_count, outcome.backbone
            )
            disagreements.append(Disagreement(score, prediction, image.label))
    return disagreements
