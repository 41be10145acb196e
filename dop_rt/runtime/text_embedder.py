"""Embeds free text as it is written, with no prompt template and no cache."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dop_rt.data.labels import MAX_LABEL_LENGTH
from dop_rt.errors import UsageError
from dop_rt.models.packing import Prompt, pack_prompts
from dop_rt.models.tokenizer import Tokenizer
from dop_rt.runtime.image_embedder import ImageEmbedder

_TEXT_BATCH_SIZE = 128


class TextEmbeddings(NamedTuple):
    embeddings: NDArray[np.float32]  # [texts, D], with rows of unit length
    token_count: int


def _tokenize_text(text: str, index: int, tokenizer: Tokenizer) -> Prompt:
    if not isinstance(text, str):
        raise UsageError(f"text {index} must be a string, not {type(text).__name__}")
    if len(text) > MAX_LABEL_LENGTH:
        raise UsageError(f"text {index} has {len(text):,} characters, and the limit is {MAX_LABEL_LENGTH}; shorten it")
    if not tokenizer.clean_text(text):
        raise UsageError(f"text {index} is empty after this model's normalization; give at least one word")
    prompt = tokenizer(text)
    if (excess_length := len(prompt) - tokenizer.context_length) > 0:
        raise UsageError(f"text {index} is {excess_length} tokens too long for the model; shorten it")
    return prompt


def embed_texts(texts: Sequence[str], image_embedder: ImageEmbedder) -> TextEmbeddings:
    """Embed `texts` in the same space as the images of `image_embedder`.

    Raises:
        UsageError: A text is empty, or would be truncated.
    """
    runner, text_encoders = image_embedder.runner, image_embedder.encoders.text
    prompts = [_tokenize_text(text, index, text_encoders.tokenizer) for index, text in enumerate(texts)]

    def encode_batch(batch: Sequence[Prompt]) -> NDArray[np.float32]:
        packed = pack_prompts([[[prompt] for prompt in batch]], text_encoders.tokenizer.padding)
        with runner.activate_text():
            encoder = text_encoders.inference
            return runner.retry_on_oom(encoder, lambda: encoder(packed)[0]).cpu().numpy()

    no_rows = np.empty((0, image_embedder.backbone.width), np.float32)
    embeddings = np.concatenate([no_rows, *map(encode_batch, batched(prompts, _TEXT_BATCH_SIZE))])
    return TextEmbeddings(embeddings, sum(map(len, prompts)))
