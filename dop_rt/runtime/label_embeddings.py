"""Computes a label set's text embeddings. They are cached for each label, so changing one label re-encodes one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dop_rt.config import Label, Settings, TdlConfig
from dop_rt.data.labels import deduplicate_labels
from dop_rt.errors import UsageError
from dop_rt.method.prompt_ensemble import build_prompt_ensemble, select_templates
from dop_rt.method.prompts import CLASS_PROMPT, PHOTO_PROMPT, SAMPLE_PROMPT, PromptBuilder
from dop_rt.method.state import LabelEmbeddings
from dop_rt.method.tdl import StyleTokens, learn_style_tokens
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.priors import NOUN_LABELS
from dop_rt.utils.cache import compute_cache_key, compute_digest, get_cache_directory
from dop_rt.utils.kv_store import KeyValueStore
from dop_rt.utils.logging import make_progress_bar

_MAX_STORE_BYTES = 2**30
_LABEL_BATCH_SIZE = 128
_TOKEN_DIGEST_LENGTH = 24  # a cached label starts with this many bytes, which identify its token ids
_IGNORABLE_CHARACTERS = re.compile(r"(?<=[^\W\d])([-'](?=[^\W\d])|[.,!](?!\d))|\s")


def _open_default_store() -> KeyValueStore:
    return KeyValueStore(get_cache_directory() / "prompts" / "store.sqlite", _MAX_STORE_BYTES)


@dataclass
class TextEmbeddingCache:
    """Serialized text embeddings: `entries` in memory, backed by `store`. A pickle holds only `entries`."""

    store: KeyValueStore | None = field(default_factory=_open_default_store)
    entries: dict[bytes, bytes] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextEmbeddingCache, (None, self.entries)

    def get_or_compute(self, keys: Sequence[str], compute: Callable[[Sequence[int]], Sequence[bytes]]) -> list[bytes]:
        """Return the value of each hexadecimal key. `compute` receives the indices of a batch of missing keys."""
        raw_keys = [bytes.fromhex(key) for key in keys]
        if self.store:
            self.entries |= self.store.get([key for key in raw_keys if key not in self.entries])
        missing_indices = [index for index, key in enumerate(raw_keys) if key not in self.entries]
        batches = list(batched(missing_indices, _LABEL_BATCH_SIZE))
        for indices in make_progress_bar("labels", batches) if len(batches) > 1 else batches:
            computed = {raw_keys[index]: value for index, value in zip(indices, compute(indices), strict=True)}
            self.entries |= computed
            if self.store:
                self.store.put(computed)
        return [self.entries[key] for key in raw_keys]


def prepare_label_embeddings(
    labels: Sequence[Label], backbone: Backbone, settings: Settings, cache: TextEmbeddingCache, deduplicate: bool = True
) -> LabelEmbeddings:
    """Encode `labels`, or read them from `cache`.

    With `deduplicate`, labels that have the same tokens and differ only in spelling are merged.

    Raises:
        UsageError: A label is too long or has no tokens, or two different labels have the same tokens.
    """
    encoder = _LabelEncoder(backbone, settings, cache)
    with backbone.runner.activate_text():
        values = encoder.encode_anchors(labels)
        if deduplicate:
            token_digests = (value[:_TOKEN_DIGEST_LENGTH] for value in values)
            indices = deduplicate_labels(labels, token_digests, _normalize_name, _describe_token_collision)
            labels, values = [labels[index] for index in indices], [values[index] for index in indices]
        embeddings = encoder.deserialize([value[_TOKEN_DIGEST_LENGTH:] for value in values], len(labels), 2, -1)
        anchor, photo = (tensor.contiguous() for tensor in embeddings.unbind(1))
        styles = encoder.get_style_tokens(labels) if settings.styles else None
        styled = encoder.encode_styled_labels(labels, styles.tokens) if styles and not settings.has_anchor else None
        return LabelEmbeddings(list(labels), anchor, photo, styles, styled)


class _LabelEncoder:
    """The cached computations behind `prepare_label_embeddings`. On a cache hit, not even the tokenizer is loaded."""

    def __init__(self, backbone: Backbone, settings: Settings, cache: TextEmbeddingCache) -> None:
        self._backbone, self._settings, self._cache = backbone, settings, cache
        self._runner = backbone.runner
        self._text = backbone.runner.get_encoders(settings.is_baseline).text

    def encode_anchors(self, labels: Sequence[Label]) -> list[bytes]:
        """Return, for each label, its token digest followed by its anchor and photo-prompt embeddings."""
        text, templates = self._text, select_templates(self._settings, self._backbone.family.templates)

        def encode_batch(indices: Sequence[int]) -> list[bytes]:
            builder, batch = PromptBuilder(text.tokenizer), [labels[index] for index in indices]
            builder.tokenize_labels(SAMPLE_PROMPT, batch, True)  # rejects a label that is too long for a later stage
            for label in batch:
                if not all(map(text.tokenizer.clean_text, label.synonyms)):
                    hint = f"write `{label.name} = some words`"
                    raise UsageError(f"{label.source_location}: this model's tokenizer drops punctuation; {hint}")
            token_ids = builder.tokenize_labels(PHOTO_PROMPT, batch)
            digests = [compute_cache_key(sorted(set(synonyms))).encode() for synonyms in token_ids]
            embeddings = self._runner.retry_on_oom(
                text.inference, lambda: build_prompt_ensemble(batch, templates, builder, text.inference)
            )
            return [digest + _serialize(row) for digest, row in zip(digests, embeddings.cpu(), strict=True)]

        return self._get_label_values(labels, templates, encode_batch)

    def get_style_tokens(self, labels: Sequence[Label]) -> StyleTokens:
        """Return the backbone's priors under the default settings, and otherwise run TDL."""
        text, config, width = self._text, self._settings.extract(TdlConfig), self._backbone.width
        if config == TdlConfig():
            return self._backbone.priors.styles
        labels = labels if config.tdl_on == "labels" else NOUN_LABELS

        def learn_tokens(_: Sequence[int]) -> list[bytes]:
            builder = PromptBuilder(text.tokenizer)
            styles = self._runner.retry_on_oom(
                text.tdl, lambda: learn_style_tokens(labels, builder, text.tdl, self._runner.ops, config)
            )
            return [_serialize(torch.cat(styles, 1))]

        key = compute_cache_key(text.selection.text_key, asdict(config), sorted(label.synonyms for label in labels))
        values = self.deserialize(self._cache.get_or_compute([key], learn_tokens), config.styles, -1)
        return StyleTokens(values[:, :-width].contiguous(), values[:, -width:].contiguous())

    def encode_styled_labels(self, labels: Sequence[Label], tokens: Tensor) -> Tensor:
        """Return the class embeddings [K, M, D] under each of the style `tokens`."""
        text = self._text

        def encode_batch(indices: Sequence[int]) -> list[bytes]:
            builder = PromptBuilder(text.tokenizer)
            prompts = builder.pack(builder.tokenize_labels(CLASS_PROMPT, [labels[index] for index in indices], True))
            embeddings = self._runner.retry_on_oom(
                text.inference, lambda: torch.cat([text.inference(prompts, token[None]) for token in tokens])
            )
            return list(map(_serialize, embeddings.unbind(1)))

        values = self._get_label_values(labels, compute_digest(_serialize(tokens)), encode_batch)
        return self.deserialize(values, len(labels), len(tokens), -1).transpose(0, 1).contiguous()

    def deserialize(self, values: Sequence[bytes], *shape: int) -> Tensor:
        array = np.frombuffer(bytearray().join(values), np.float32).reshape(shape)
        return torch.from_numpy(array).to(self._backbone.device)

    def _get_label_values(
        self, labels: Sequence[Label], prompt_key: object, compute: Callable[[Sequence[int]], Sequence[bytes]]
    ) -> list[bytes]:
        prefix = compute_cache_key(self._text.selection.text_key, prompt_key)
        return self._cache.get_or_compute([compute_cache_key(prefix, label.synonyms) for label in labels], compute)


def _serialize(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _normalize_name(name: str) -> str:
    return _IGNORABLE_CHARACTERS.sub("", name.casefold())


def _describe_token_collision(label: Label, first_label: Label) -> str:
    hint = "give them different prompt texts, as in `C++ = C plus plus`"
    return f"this model tokenizes {label.name!r} and {first_label.name!r} identically; {hint}"
