"""The result for one image."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

OVERFLOW_MESSAGE = "the encoder overflowed on this image; use --precision fp32"


class Score(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one image. One that could not be classified has only `path` and `error`.

    Attributes:
        path: The image's path, or None for an image in memory.
        label: The best label, or None if it is below `min_score` or `min_cosine`.
        score: The best label's probability, or its independent score with `multi_label`.
        cosine: The similarity of the first view to "a photo of a {best label}.". Other labels do not affect it.
        top: The `top_k` best labels with their scores, best first.
        style: The word that the selected style token started from.
        views: The number of views that were encoded.
        backbone: The name of the backbone, or of the escalation backbone if the image was escalated.
        error: Why the image could not be classified.
        labels: With `multi_label`, every label that passes the thresholds, best first.
        sha256: The hexadecimal digest of a file that went through the embedding store.
        embedding: With `embeddings=True`, the image's row of `Classifier.embed`.
    """

    path: str | None = None
    label: str | None = None
    score: float = 0.0
    cosine: float = 0.0
    top: tuple[Score, ...] = ()
    style: str | None = None
    views: int = 0
    backbone: str | None = None
    error: str | None = None
    labels: tuple[str, ...] | None = None
    sha256: str | None = field(default=None, compare=False, repr=False)
    embedding: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)

    def to_dict(self, keep_array: bool = False) -> dict[str, Any]:
        """Return the row that the command line writes, with scores rounded to six decimals.

        Args:
            keep_array: Leave `embedding` as an array. By default it is converted to a list.
        """
        if self.error:
            return {"path": self.path, "error": self.error}
        row: dict[str, Any] = {
            "path": self.path,
            "label": self.label,
            **({} if self.labels is None else {"labels": list(self.labels)}),
            "score": round(self.score, 6),
            "cosine": round(self.cosine, 6),
            "top": [{"label": label, "score": round(score, 6)} for label, score in self.top],
            "style": self.style,
            "views": self.views,
            "backbone": self.backbone,
        }
        if self.embedding is not None:
            row["embedding"] = self.embedding if keep_array else self.embedding.tolist()
        return row
