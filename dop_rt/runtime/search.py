"""Exact search: every image's embedding is compared with the query, and only the best hits are kept."""

import heapq
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, compress, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from dop_rt.data.csv_escaping import escape_unprintable
from dop_rt.data.decoding import ImageInput
from dop_rt.data.embedding_store import EmbeddingStore
from dop_rt.data.file_scanner import PreloadedImage
from dop_rt.data.request import ImageRequest
from dop_rt.data.sources import FileSource, ImageSource
from dop_rt.errors import ImageError, UsageError
from dop_rt.runtime.embedding_batches import iter_embedded_batches
from dop_rt.runtime.image_embedder import ImageEmbedder
from dop_rt.runtime.text_embedder import embed_texts
from dop_rt.utils.logging import logger, make_progress_bar

_MAX_LOGGED_FAILURES = 10
_LOOKUP_SIZE = 8192  # the store's keys are random, so a larger lookup reads and writes fewer pages for each key
_SCORING_SIZE = 256  # embeddings that fit in the CPU's cache


@dataclass(frozen=True, slots=True)
class SearchHit:
    """One image that a search found.

    Attributes:
        path: The image's path, or None for an image in memory.
        cosine: The similarity of its embedding to the query's.
        index: Its 0-based position among the searched images.
        source: Where its encoded bytes can be read. None if it arrived as pixels.
    """

    path: str | None
    cosine: float
    index: int
    source: ImageSource | None = field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the row that the command line writes, with `cosine` rounded to six decimals."""
        source_fields = self.source.get_row_fields() if self.source else {}
        return {"path": self.path, "cosine": round(self.cosine, 6), **source_fields}


class SearchResult(NamedTuple):
    hits: list[SearchHit]  # best first; equal cosines are in input order
    searched_count: int  # not including the images that failed
    encoded_count: int  # of those, the images that the store lacked
    failed_count: int


def embed_query(embedder: ImageEmbedder, texts: Sequence[str], images: Sequence[ImageInput]) -> NDArray[np.float32]:
    """Return the normalized mean [D] of the embeddings of `texts` and `images`.

    Raises:
        UsageError: There is no text and no image, or a text is invalid.
        ImageError: One of `images` cannot be read.
    """
    if not texts and not images:
        raise UsageError("the query is empty; give a text, or an example image as like")
    embeddings = [embed_texts(texts, embedder).embeddings] if texts else []
    for batch in iter_embedded_batches(embedder, images):
        for request in batch.requests:
            if request.error:
                raise ImageError(f"the example image {request.path or 'in memory'} cannot be used: {request.error}")
        embeddings.append(batch.embeddings)
    total = np.concatenate(embeddings).sum(0)
    return total / np.linalg.norm(total)


class _Ranking:
    """The best images so far. They may be added in any order."""

    def __init__(self, query: NDArray[np.float32], top_k: int) -> None:
        self._query, self._top_k = query, top_k
        self._heap: list[tuple[float, int, str | None, ImageSource | None]] = []  # the worst hit is at the root

    def add_images(
        self,
        embeddings: NDArray[np.float32],
        indices: Sequence[int],
        images: Sequence[FileSource] | Sequence[ImageRequest],
    ) -> None:
        """Add `images`, given their `embeddings` [B, D] and their `indices` among all inputs."""
        # Unlike BLAS, einsum rounds every row alike, so that identical images tie wherever they are in a batch.
        cosines = np.einsum("bd,d->b", embeddings, self._query).clip(-1, 1)
        min_cosine = self._heap[0][0] if len(self._heap) == self._top_k else -np.inf
        for row in np.flatnonzero(cosines >= min_cosine).tolist():
            image = images[row]
            path, source = (image.key, image) if isinstance(image, FileSource) else (image.path, image.source)
            push = heapq.heappush if len(self._heap) < self._top_k else heapq.heappushpop
            push(self._heap, (float(cosines[row]), -indices[row], path, source))

    def list_hits(self) -> list[SearchHit]:
        entries = sorted(self._heap, reverse=True)
        return [SearchHit(path, cosine, -negated_index, source) for cosine, negated_index, path, source in entries]


class _Search:
    """One pass over the images. Stored files are ranked in bulk, without a request object for each."""

    def __init__(self, embedder: ImageEmbedder, ranking: _Ranking, progress_bar: "tqdm[Any]") -> None:
        self.image_count = self.stored_count = self.failed_count = 0
        self._embedder, self._ranking, self._progress_bar = embedder, ranking, progress_bar
        self._loading_indices = deque[int]()  # of the images that the loader has taken and not yet returned

    def run(self, images: Iterable[ImageInput | PreloadedImage]) -> None:
        for requests, embeddings in iter_embedded_batches(self._embedder, self._iter_images_to_load(images)):
            indices, embedded = [], []
            for request in requests:
                index = self._loading_indices.popleft()
                if request.error:
                    self._log_failure(request.path or f"image {index}", request.error)
                else:
                    indices.append(index)
                    embedded.append(request)
                    self.stored_count += request.cached_embedding is not None
            self._ranking.add_images(embeddings, indices, embedded)
            self._progress_bar.update(len(requests))

    def _iter_images_to_load(
        self, images: Iterable[ImageInput | PreloadedImage]
    ) -> Iterator[ImageInput | PreloadedImage]:
        """Rank the files that the store has, and yield the other images. Only paths are read ahead."""
        store = self._embedder.loader.store
        for is_path, group in groupby(images, key=lambda image: isinstance(image, str | os.PathLike)):
            if store and is_path:
                for paths in batched(map(os.fspath, group), _LOOKUP_SIZE):  # type: ignore[arg-type]
                    yield from self._rank_stored_files(store, list(map(FileSource, paths)))
                continue
            for image in group:
                self._loading_indices.append(self.image_count)
                self.image_count += 1
                yield image

    def _rank_stored_files(self, store: EmbeddingStore, files: list[FileSource]) -> list[str]:
        """Rank those of `files` that are unchanged since they were stored, and return the paths of the others."""
        values = store.get_first_views([file.compute_change_stamp() for file in files])
        indices = range(self.image_count, self.image_count + len(files))
        self.image_count += len(files)
        stored_columns = (compress(indices, values), compress(files, values), filter(None, values))
        for chunk_indices, chunk_files, chunk_values in zip(
            *(batched(column, _SCORING_SIZE) for column in stored_columns), strict=True
        ):
            embeddings = np.frombuffer(b"".join(chunk_values), np.float32).reshape(len(chunk_values), -1)
            self._ranking.add_images(embeddings, chunk_indices, chunk_files)
            self.stored_count += len(chunk_values)
            self._progress_bar.update(len(chunk_values))
        are_missing = [not value for value in values]
        self._loading_indices.extend(compress(indices, are_missing))
        return [file.key for file in compress(files, are_missing)]

    def _log_failure(self, name: str, error: str) -> None:
        self.failed_count += 1
        if self.failed_count <= _MAX_LOGGED_FAILURES:
            logger.warning("skipped %s", escape_unprintable(f"{name}: {error}"))


def search_images(
    embedder: ImageEmbedder, images: Iterable[ImageInput | PreloadedImage], query: NDArray[np.float32], top_k: int
) -> SearchResult:
    """Return the `top_k` of `images` that are most similar to `query` [D]. Unreadable ones are logged and skipped."""
    ranking = _Ranking(query, top_k)
    with make_progress_bar("images", unit="image") as progress_bar:
        search = _Search(embedder, ranking, progress_bar)
        search.run(images)
    if search.failed_count > _MAX_LOGGED_FAILURES:
        logger.warning("skipped %s more unreadable images", f"{search.failed_count - _MAX_LOGGED_FAILURES:,}")
    searched_count = search.image_count - search.failed_count
    return SearchResult(ranking.list_hits(), searched_count, searched_count - search.stored_count, search.failed_count)
