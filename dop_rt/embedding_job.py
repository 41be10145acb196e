"""What `dop-rt embed` and `dop-rt search` run: an image encoder with the embedding store, and no labels."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from dop_rt.config import RuntimeConfig, Settings
from dop_rt.data.content_id import format_content_id
from dop_rt.data.input_scanner import ScannedImage
from dop_rt.results.formats import EMBEDDING_RUN_PREFIX, Row
from dop_rt.runtime.backbone import Backbone
from dop_rt.runtime.embedding_batches import iter_embedded_batches
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.utils.cache import compute_cache_key
from dop_rt.utils.cpu import freeze_gc
from dop_rt.utils.kv_store import open_feature_store


def load_embedder(
    backbone: str | None = None,
    bundle: str | os.PathLike[str] | None = None,
    store: bool = True,
    whole: bool = True,
    **runtime_options: Any,
) -> ImageEmbedder:
    """Return the embedder that `dop-rt classify` uses with the same options, so that they share stored embeddings."""
    loaded_backbone = Backbone.load(backbone, bundle, RuntimeConfig(**runtime_options))
    embedder = ImageEmbedder(loaded_backbone, Settings(whole=whole), open_feature_store() if store else None)
    freeze_gc()
    return embedder


def compute_run_id(embedder: ImageEmbedder, whole: bool = True) -> str:
    """Return the `run` of the rows of `embedder`, which `load_embedder` returned for `whole`."""
    weights_key, image_numerics_key, _ = embedder.encoders.selection.result_key
    return EMBEDDING_RUN_PREFIX + compute_cache_key(weights_key, image_numerics_key, whole)[:11]


def embed_to_rows(embedder: ImageEmbedder, run_id: str, images: Iterable[ScannedImage]) -> Iterator[list[Row]]:
    """Embed `images` and yield batches of rows in input order. Each `embedding` is a float32 array."""
    backbone_name = embedder.backbone.name
    for requests, embeddings in iter_embedded_batches(embedder, images):
        rows: list[Row] = []
        vectors = iter(embeddings)
        for request in requests:
            if request.error:
                rows.append({"path": request.path, "error": request.error})
                continue
            rows.append({"path": request.path, "backbone": backbone_name, "embedding": next(vectors), "run": run_id})
            if request.sha256:
                rows[-1]["content"] = format_content_id(request.sha256.hex())
        yield rows
