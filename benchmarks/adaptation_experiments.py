"""The experiments of `benchmarks.adaptation`, on precomputed features. All metrics are in percentage points."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.transductive import run_moon, run_stata
from dop_rt.evaluation.metrics import compute_calibration_error
from dop_rt.method.few_shot import fit_few_shot
from dop_rt.method.logit_adapter import LogitAdapter
from dop_rt.method.transductive import MAX_SAMPLE_SIZE, MIN_SAMPLE_SIZE, fit_transductive

Metrics = dict[str, float]

_MAX_DOMINANT_LABEL_COUNT = 100


@dataclass(frozen=True)
class EncodedDataset:
    """The features, targets and logits of N images, for M labels."""

    features: Tensor  # [N, D]
    targets: Tensor  # [N] label indices; -1 excludes an image from the metrics
    label_features: Tensor  # [M, D] the prompt ensemble
    zero_shot_logits: Tensor  # [N, M] from `label_features`; gains are relative to these

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor) -> "EncodedDataset":
        return EncodedDataset(self.features[rows], self.targets[rows], self.label_features, self.zero_shot_logits[rows])

    def compute_accuracy(self, logits: Tensor) -> float:
        return 100 * float((logits.argmax(1) == self.targets)[self.targets >= 0].float().mean())

    def compute_accuracy_gain(self, logits: Tensor) -> float:
        return self.compute_accuracy(logits) - self.compute_accuracy(self.zero_shot_logits)

    def compute_calibration_error(self, logits: Tensor) -> float:
        has_target = self.targets >= 0
        confidences, predictions = logits[has_target].softmax(1).max(1)
        return 100 * compute_calibration_error(confidences.tolist(), (predictions == self.targets[has_target]).tolist())

    def apply_adapter(self, adapter: LogitAdapter | None) -> Tensor:
        """Return the adapted logits, or the zero-shot logits if `adapter` is None."""
        if adapter is None:
            return self.zero_shot_logits
        return self.zero_shot_logits + adapter.compute_offsets(self.features, self.zero_shot_logits)


def _make_permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _shuffle_dataset(dataset: EncodedDataset, seed: int) -> EncodedDataset:
    return dataset[_make_permutation(len(dataset), seed)]


def sample_long_tail(dataset: EncodedDataset, seed: int, imbalance_ratio: float = 30) -> EncodedDataset:
    """Subsample the labels, in a seeded order, by fractions that decay geometrically from 1 to 1/`imbalance_ratio`."""
    dataset = _shuffle_dataset(dataset, seed)
    labels = dataset.targets.unique()
    selected_rows = []
    for rank, label in enumerate(labels[_make_permutation(len(labels), seed)]):
        rows = (dataset.targets == label).nonzero()[:, 0]
        fraction = imbalance_ratio ** (-rank / max(1, len(labels) - 1))
        selected_rows.append(rows[: max(1, round(len(rows) * fraction))])
    return dataset[torch.cat(selected_rows)]


def sample_dominant(dataset: EncodedDataset, label: int, other_fraction: float, seed: int) -> EncodedDataset:
    """Return all images of `label`, and a seeded sample of `other_fraction` of the other images."""
    dataset = _shuffle_dataset(dataset, seed)
    rows, other_rows = (dataset.targets == label).nonzero()[:, 0], (dataset.targets != label).nonzero()[:, 0]
    return dataset[torch.cat([rows, other_rows[: round(other_fraction * len(other_rows))]])]


def add_distractors(dataset: EncodedDataset, features: Tensor, logits: Tensor) -> EncodedDataset:
    """Return equally many images of `dataset` and unscored distractors, which have `features` and `logits`."""
    count = min(len(dataset), len(features))
    dataset = dataset[_make_permutation(len(dataset), 0)[:count]]
    rows = _make_permutation(len(features), 0)[:count]
    return replace(
        dataset,
        features=torch.cat([dataset.features, features[rows]]),
        targets=torch.cat([dataset.targets, torch.full((count,), -1)]),
        zero_shot_logits=torch.cat([dataset.zero_shot_logits, logits[rows]]),
    )


def _run_adapt(
    dataset: EncodedDataset, known_labels: Tensor | None = None, few_shot_adapter: LogitAdapter | None = None
) -> Tensor:
    """Return the logits that `--adapt` gives. The optional arguments are those of `fit_transductive`."""
    rows = _make_permutation(len(dataset), 0)[:MAX_SAMPLE_SIZE]
    if known_labels is not None:
        rows = torch.cat([rows, (known_labels >= 0).nonzero()[:, 0]]).unique()
        known_labels = known_labels[rows]
    adapter = fit_transductive(dataset.features[rows], dataset.zero_shot_logits[rows], known_labels, few_shot_adapter)
    return dataset.apply_adapter(adapter or few_shot_adapter)


TRANSDUCTIVE_METHODS: dict[str, Callable[[EncodedDataset], Tensor]] = {
    "--adapt": _run_adapt,
    "StatA": lambda dataset: run_stata(dataset.features, dataset.label_features, dataset.zero_shot_logits),
    "MOON": lambda dataset: run_moon(dataset.features, dataset.label_features, dataset.zero_shot_logits),
}


def evaluate_transductive(
    dataset: EncodedDataset,
    distractor_features: Tensor,
    distractor_logits: Tensor,
    method_names: Iterable[str] = TRANSDUCTIVE_METHODS,
    trial_count: int = 5,
) -> dict[str, Metrics]:
    """Return each method's metrics on `dataset`, on `trial_count` long-tailed samples, and with distractors.

    The distractors are another dataset's images; `distractor_logits` are their logits for this dataset's labels.
    """
    long_tails = [sample_long_tail(dataset, seed) for seed in range(trial_count)]
    with_distractors = add_distractors(dataset, distractor_features, distractor_logits)
    metrics = {}
    for name in method_names:
        method = TRANSDUCTIVE_METHODS[name]
        logits = method(dataset)
        long_tail_gains = [long_tail.compute_accuracy_gain(method(long_tail)) for long_tail in long_tails]
        metrics[name] = {
            "gain": dataset.compute_accuracy_gain(logits),
            "calibration error": dataset.compute_calibration_error(logits),
            "long-tail mean": fmean(long_tail_gains),
            "long-tail minimum": min(long_tail_gains),
            "with 50% distractors": with_distractors.compute_accuracy_gain(method(with_distractors)),
        }
    return metrics


def evaluate_samples(samples: Iterable[EncodedDataset]) -> Metrics:
    """Return the metrics of `--adapt` over those `samples` that are large enough to fit; empty if there are none."""
    gains, calibration_errors, zero_shot_calibration_errors = [], [], []
    for sample in samples:
        if len(sample) >= MIN_SAMPLE_SIZE:
            logits = _run_adapt(sample)
            gains.append(sample.compute_accuracy_gain(logits))
            calibration_errors.append(sample.compute_calibration_error(logits))
            zero_shot_calibration_errors.append(sample.compute_calibration_error(sample.zero_shot_logits))
    if not gains:
        return {}
    return {
        "trials": len(gains),
        "gain": fmean(gains),
        "minimum gain": min(gains),
        "calibration error": fmean(calibration_errors),
        "zero-shot calibration error": fmean(zero_shot_calibration_errors),
    }


def evaluate_dominant_classes(dataset: EncodedDataset, other_fraction: float, trial_count: int = 3) -> Metrics:
    """Return the metrics of `--adapt` with each class dominant in turn, in `trial_count` samples of `sample_dominant`.

    Of more than `_MAX_DOMINANT_LABEL_COUNT` classes, a seeded sample of that many is used.
    """
    labels = dataset.targets.unique()
    labels = labels[_make_permutation(len(labels), 0)[:_MAX_DOMINANT_LABEL_COUNT]].tolist()
    return evaluate_samples(
        sample_dominant(dataset, label, other_fraction, seed=trial_count * label + trial)
        for label in labels
        for trial in range(trial_count)
    )


def _evaluate_logistic_regression(train_set: EncodedDataset, test_set: EncodedDataset) -> float:
    """Return a logistic regression's accuracy gain. In its favour, the penalty is tuned on `test_set`."""
    from sklearn.linear_model import LogisticRegression

    accuracies = []
    for exponent in range(4):
        model = LogisticRegression(alpha=10.0**-exponent, max_iter=500)
        model.fit(train_set.features.numpy(), train_set.targets.numpy())
        accuracies.append(model.score(test_set.features.numpy(), test_set.targets.numpy()))
    return 100 * max(accuracies) - test_set.compute_accuracy(test_set.zero_shot_logits)


def _run_few_shot_trial(dataset: EncodedDataset, shot_count: int, compare_methods: bool) -> Metrics:
    """Train on each label's first `shot_count` images, or at most half of them, and test on the others."""
    known_labels = torch.full_like(dataset.targets, -1)
    for label in dataset.targets.unique():
        rows = (dataset.targets == label).nonzero()[:, 0]
        known_labels[rows[: min(shot_count, len(rows) // 2)]] = label
    is_held_out = known_labels < 0
    train_set, test_set = dataset[~is_held_out], dataset[is_held_out]
    adapter = fit_few_shot(train_set.features, train_set.zero_shot_logits, train_set.targets)
    logits = test_set.apply_adapter(adapter)
    metrics = {
        "gain": test_set.compute_accuracy_gain(logits),
        "calibration error": test_set.compute_calibration_error(logits),
    }
    if compare_methods:
        adapted_logits = _run_adapt(dataset, known_labels, adapter)
        metrics["with --adapt"] = test_set.compute_accuracy_gain(adapted_logits[is_held_out])
        metrics["logistic regression"] = _evaluate_logistic_regression(train_set, test_set)
    return metrics


def evaluate_few_shot(
    dataset: EncodedDataset, shot_count: int, trial_count: int = 5, compare_methods: bool = True
) -> Metrics:
    """Return the held-out metrics with `shot_count` examples per label, averaged over `trial_count` random splits.

    With `compare_methods`, also measure the few-shot fit combined with `--adapt`, and a logistic regression.
    """
    trials = [
        _run_few_shot_trial(_shuffle_dataset(dataset, seed), shot_count, compare_methods) for seed in range(trial_count)
    ]
    means = {name: fmean(trial[name] for trial in trials) for name in trials[0]}
    return means | {"minimum gain": min(trial["gain"] for trial in trials)}


def evaluate_corrections(dataset: EncodedDataset, correction_count: int = 20) -> Metrics:
    """Correct the `correction_count` least confident zero-shot errors, and return the gains on the other images."""
    confidences, predictions = dataset.zero_shot_logits.softmax(1).max(1)
    order = confidences.argsort(stable=True)
    corrected_rows = order[(predictions != dataset.targets)[order]][:correction_count]
    known_labels = torch.full_like(dataset.targets, -1)
    known_labels[corrected_rows] = dataset.targets[corrected_rows]
    is_held_out = known_labels < 0
    test_set = dataset[is_held_out]
    return {
        "gain": test_set.compute_accuracy_gain(_run_adapt(dataset, known_labels)[is_held_out]),
        "without corrections": test_set.compute_accuracy_gain(_run_adapt(dataset)[is_held_out]),
    }
