"""A tokenizer that is built on the `tokenizers` library and returns the same ids as open_clip."""

import html
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ftfy
import tokenizers

from dop_rt.models.packing import Padding, Prompt

_STRIP_PUNCTUATION_TABLE = str.maketrans("_", " ", string.punctuation.replace("_", ""))


class Tokenizer:
    """Convert text to token ids.

    Args:
        path: The bundle's tokenizer.json.
        text_config: The "text_cfg" entry of open_clip's model configuration.

    Attributes:
        context_length: The maximum number of tokens in a prompt.
        padding: How prompts must be padded, or None if the text tower's output does not depend on padding.
    """

    def __init__(self, path: Path, text_config: Mapping[str, Any]) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(path))
        self._backend.encode_special_tokens = True  # encode a special token's name in a label as ordinary text
        pad_id = (self._backend.padding or {})["pad_id"]
        self._backend.no_padding()
        options = text_config.get("tokenizer_kwargs", {})
        self._clean_mode = options.get("clean", "whitespace" if text_config.get("hf_tokenizer_name") else "lower")
        self._should_strip_end_token = options.get("strip_sep_token", False)
        self.context_length: int = text_config.get("context_length", 77)
        pools_last_slot = text_config.get("pool_type") == "last"
        needs_padding = pools_last_slot or text_config.get("no_causal_mask")
        self.padding = Padding(self.context_length, pad_id, pools_last_slot) if needs_padding else None

    def clean_text(self, text: str) -> str:
        """Return `text` after the normalization that open_clip applies before tokenizing."""
        # ftfy and html.unescape do not change printable ASCII that has no "&".
        if not (text.isascii() and text.isprintable() and "&" not in text):
            text = html.unescape(html.unescape(ftfy.fix_text(text)))
        if self._clean_mode == "canonicalize":
            text = text.translate(_STRIP_PUNCTUATION_TABLE)
        if self._clean_mode != "whitespace":
            text = text.lower()
        return " ".join(text.split())

    def __call__(self, text: str) -> Prompt:
        """Return the ids of `text`, including the model's start and end tokens, without padding or truncation."""
        ids = self._backend.encode(self.clean_text(text)).ids
        return tuple(ids[:-1] if self._should_strip_end_token else ids)

    def encode_word(self, word: str) -> Sequence[int]:
        """Return the ids that `word` has in the middle of a sentence."""
        prefix_ids = self._backend.encode("a", add_special_tokens=False).ids
        ids = self._backend.encode(f"a {word}", add_special_tokens=False).ids
        return ids[len(prefix_ids) :]

    def list_whole_words(self) -> dict[int, str]:
        """Return the lowercase ASCII words that encode to a single token, keyed by token id."""
        subwords = {token.removesuffix("</w>").lstrip("▁") for token in self._backend.get_vocab()}
        words = sorted(subword for subword in subwords if subword.isascii() and subword.isalpha() and subword.islower())
        return {ids[0]: word for word in words if len(ids := self.encode_word(word)) == 1}
