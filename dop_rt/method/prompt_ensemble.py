"""The prompt ensemble (`--anchor`): each label's text feature, averaged over fixed prompt templates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dop_rt.config import Label, Settings
from dop_rt.method.prompts import PHOTO_PROMPT, PromptBuilder
from dop_rt.method.text_encoder import TextEncoder
from dop_rt.models.layers import l2_normalize

TemplateGroups = tuple[tuple[str, ...], ...]


def select_templates(settings: Settings, family_templates: TemplateGroups) -> TemplateGroups:
    """Return the template groups that `settings.template`, or else `settings.anchor`, selects."""
    if settings.template:
        return ((settings.template,),)
    return {"ensemble": family_templates, "photo": ((PHOTO_PROMPT,),), "none": ()}[settings.anchor]


def build_prompt_ensemble(
    labels: Sequence[Label], template_groups: TemplateGroups, prompt_builder: PromptBuilder, text_encoder: TextEncoder
) -> Tensor:
    """Encode `labels` with every template, and average the features.

    Returns:
        A tensor [M, 2, D]. `[:, 0]` is the ensemble feature: the normalised sum of each group's normalised mean, or
        zero if `template_groups` is empty. `[:, 1]` is the feature of `PHOTO_PROMPT`.

    Raises:
        UsageError: A prompt exceeds the model's context length.
    """
    templates = dict.fromkeys([PHOTO_PROMPT, *(template for group in template_groups for template in group)])
    prompts = {template: prompt_builder.tokenize_labels(template, labels) for template in templates}
    features = {template: text_encoder(prompt_builder.pack(prompts[template]))[0] for template in templates}
    ensemble_features = torch.zeros_like(features[PHOTO_PROMPT])
    for group in template_groups:
        ensemble_features += l2_normalize(torch.stack([features[template] for template in group]).sum(0))
    return torch.stack([l2_normalize(ensemble_features), features[PHOTO_PROMPT]], dim=1)


def blend_with_ensemble(class_features: Tensor, ensemble_features: Tensor) -> Tensor:
    """Return the normalised sum of `class_features` and `ensemble_features`, both [..., D]."""
    return l2_normalize(class_features + ensemble_features)
