"""The request and response schemas of OpenAI's embeddings API, with infinity's `modality` field for images.

The names, docstrings and field descriptions of the pydantic models are published in /openapi.json.
"""

import base64
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, field_validator

from dop_rt.config import ServerLimits
from dop_rt.errors import UsageError
from dop_rt.server.protocol import RawRequest, check_input_count, parse_json, validate_model


class EmbeddingRequest(BaseModel, extra="forbid"):
    input: list[str] = Field(
        fail_fast=True, description="Texts, or image files as base64 data URIs. URLs and token ids are not accepted."
    )
    modality: Literal["text", "image"] = "text"
    model: str | None = Field(None, description="If given, it must be the backbone that GET /info names.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="If given, it must be the model's embedding dimension.")
    user: str | None = Field(None, description="Accepted for compatibility, and ignored.")

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def wrap_single_input(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(description="Of unit length. In base64, it is little-endian float32.")


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(BaseModel):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: Usage


def parse_embedding_request(request: RawRequest, limits: ServerLimits, model: str, width: int) -> EmbeddingRequest:
    """Parse a request to a server whose backbone is named `model` and has embeddings of dimension `width`.

    Raises:
        UsageError: The request is malformed, exceeds `limits`, or names another model or dimension.
    """
    if request.query_fields:
        raise UsageError("/v1/embeddings takes its parameters in the JSON body; remove the query string")
    field_hint = f"the fields are {', '.join(EmbeddingRequest.model_fields)}"
    parsed = validate_model(EmbeddingRequest, parse_json(request.body, "the request body", limits), field_hint)
    check_input_count(len(parsed.input), limits)
    if parsed.model not in (None, model):
        raise UsageError(f"this server has only one model; set model to {model!r}")
    if parsed.dimensions not in (None, width):
        raise UsageError(f"this model's embeddings have {width} dimensions and cannot be truncated; omit dimensions")
    if parsed.modality == "text" and any(text.startswith("data:image/") for text in parsed.input):
        raise UsageError('input contains an image\'s data URI; add "modality": "image"')
    return parsed


def format_embedding_response(
    request: EmbeddingRequest, embeddings: Iterable[NDArray[np.float32]], model: str, token_count: int
) -> bytes:
    """Return the JSON body that answers `request`."""

    def encode_vector(vector: NDArray[np.float32]) -> Any:
        if request.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    data = [Embedding(index=index, embedding=encode_vector(vector)) for index, vector in enumerate(embeddings)]
    usage = Usage(prompt_tokens=token_count, total_tokens=token_count)
    return EmbeddingResponse(data=data, model=model, usage=usage).model_dump_json().encode()
