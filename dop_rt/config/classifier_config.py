"""The complete description of a classifier, and the rules between its options."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from dop_rt.config.model_spec import ModelSpec
from dop_rt.config.options import OutputConfig, RuntimeConfig, Settings
from dop_rt.errors import UsageError
from dop_rt.utils.option_fields import pop_fields

ExampleSource = str | os.PathLike[str] | Mapping[str, str | Sequence[str]]
"""A directory of `<label>/image`, a corrections file, or a mapping from each path to its label or labels."""


class Label(NamedTuple):
    """One class that an image can be assigned to."""

    name: str  # reported in the results
    synonyms: tuple[str, ...]  # the texts that are inserted into the prompts
    source_location: str  # such as "labels.txt, line 3", for error messages


@dataclass(frozen=True)
class ClassifierConfig:
    """Everything that `Classifier.from_config` needs. Every interface builds one, and Ray workers receive it.

    Raises:
        UsageError: `multi_label` is combined with `adapt` or an escalation model, or `min_score` has an unknown key.
    """

    labels: Sequence[Label]
    model: ModelSpec
    escalation_model: ModelSpec | None = None
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    settings: Settings = field(default_factory=Settings)
    output: OutputConfig = field(default_factory=OutputConfig)
    examples: ExampleSource | None = None
    adapt: bool = False
    store: bool = True
    embeddings: bool = False  # whether each prediction has its image's embedding

    def __post_init__(self) -> None:
        if self.output.multi_label and self.escalation_model:
            raise UsageError("escalate cannot be combined with multi_label; use the larger model as the backbone")
        if self.output.multi_label and self.adapt:
            raise UsageError("adapt cannot be combined with multi_label, which scores labels independently; drop one")
        if self.labels:  # eval and the server may not know them yet
            self.output.thresholds.validate_labels([label.name for label in self.labels])

    @classmethod
    def from_options(
        cls,
        labels: Sequence[Label],
        *,
        backbone: str | ModelSpec | None = None,
        bundle: str | os.PathLike[str] | None = None,
        escalate: str | os.PathLike[str] | ModelSpec | None = None,
        method: str | Settings = "dop",
        examples: ExampleSource | None = None,
        adapt: bool = False,
        store: bool = True,
        embeddings: bool = False,
        **options: Any,
    ) -> Self:
        """Build a configuration from the flat option names that the command line and `Classifier` share.

        Raises:
            UsageError: An option is unknown or invalid, or two options conflict.
        """
        runtime = RuntimeConfig(**pop_fields(RuntimeConfig, options))
        output = OutputConfig(**pop_fields(OutputConfig, options))
        settings = Settings.preset(method, **options)
        model = backbone if isinstance(backbone, ModelSpec) else ModelSpec.parse(backbone, bundle)
        if not isinstance(escalate, ModelSpec):
            escalate = ModelSpec.parse_name_or_bundle(escalate) if escalate else None
        return cls(labels, model, escalate, runtime, settings, output, examples, adapt, store, embeddings)

    @property
    def needs_adaptation(self) -> bool:
        """Whether to adapt to unlabelled images. Corrections imply it, as they only spread through such images."""
        has_corrections = isinstance(self.examples, str | os.PathLike) and not os.path.isdir(self.examples)
        return self.adapt or (has_corrections and not self.output.multi_label)
