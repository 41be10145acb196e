"""Prompt templates, style words, and prompt tokenization."""

import random
from collections.abc import Sequence

from dop_rt.config import Label
from dop_rt.errors import UsageError
from dop_rt.models.packing import STYLE_TOKEN_ID, PackedPrompts, Prompt, Synonyms, pack_prompts
from dop_rt.models.tokenizer import Tokenizer

# {} is replaced by the label. With `styled=True`, a template is prefixed with "a" and the style token.
STYLE_PROMPT = "style photo"
SAMPLE_PROMPT = "style photo of a {}."
CLASS_PROMPT = "style of a {}."
PHOTO_PROMPT = "a photo of a {}."

MAIN_STYLES = (
    *("painting", "cartoon", "sketch", "photo", "clipart", "watercolor"),
    *("graffiti", "sculpture", "origami", "embroidery", "tattoo", "toy"),
)
EXTRA_STYLES = (
    *("drawing", "anime", "comic", "poster", "mosaic", "pixel", "pencil", "charcoal", "ink", "pastel", "oil"),
    *("acrylic", "crayon", "chalk", "doodle", "collage", "stencil", "silhouette", "icon", "logo", "sticker"),
    *("emoji", "infographic", "diagram", "blueprint", "product", "render", "plush", "clay", "lego", "wooden"),
    *("ceramic", "knitted", "paper", "glass", "metal", "neon", "vintage", "retro", "abstract", "surreal"),
    *("impressionist", "minimalist", "monochrome", "sepia", "blurry", "night", "aerial", "macro", "thermal"),
    *("engraving", "mural"),
)


def make_permutation(count: int, seed: str) -> list[int]:
    """Return a permutation of `range(count)`. Unlike `random.shuffle`, it is stable across Python versions."""
    rng = random.Random(seed)
    return sorted(range(count), key=lambda _: rng.random())


def sample_style_words(count: int, seed: int) -> list[str]:
    """Return the first `count` words of the shuffled `MAIN_STYLES` followed by the shuffled `EXTRA_STYLES`."""
    words = [group[index] for group in (MAIN_STYLES, EXTRA_STYLES) for index in make_permutation(len(group), str(seed))]
    return words[:count]


class PromptBuilder:
    """Fills prompt templates with labels, and tokenizes and packs the prompts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # A styled prompt is tokenized with the placeholder word "photo", which the style token then replaces.
        id_pairs = enumerate(zip(tokenizer("a photo"), tokenizer("a toy"), strict=False))
        self._placeholder_start = next(index for index, (photo_id, toy_id) in id_pairs if photo_id != toy_id)
        self._placeholder_end = self._placeholder_start + len(tokenizer.encode_word("photo"))

    def tokenize_prompt(self, template: str, label_text: str = "", styled: bool = False) -> Prompt:
        """Return the token ids of `template` filled with `label_text`; if `styled`, after "a" and the style token."""
        if not styled:
            return self.tokenizer(template.replace("{}", label_text))
        token_ids = self.tokenize_prompt(f"a photo {template}", label_text)
        return (*token_ids[: self._placeholder_start], STYLE_TOKEN_ID, *token_ids[self._placeholder_end :])

    def tokenize_labels(self, template: str, labels: Sequence[Label], styled: bool = False) -> list[Synonyms]:
        """Return, for each label, one tokenized prompt per synonym.

        Raises:
            UsageError: A prompt exceeds the model's context length, and would be truncated.
        """
        prompts = [[self.tokenize_prompt(template, synonym, styled) for synonym in label.synonyms] for label in labels]
        for label, synonym_prompts in zip(labels, prompts, strict=True):
            excess_length = max(map(len, synonym_prompts)) - self.tokenizer.context_length
            if excess_length > 0:
                raise UsageError(
                    f"{label.source_location}: the label is {excess_length} tokens too long for the model; shorten it"
                )
        return list(prompts)

    def pack(self, *groups: Sequence[Synonyms], multiple: int = 1) -> PackedPrompts:
        """Pack equally sized `groups` of prompts with this tokenizer's padding. See `pack_prompts`."""
        return pack_prompts(groups, self.tokenizer.padding, multiple)
