"""The request and response schemas of Hugging Face's inference API, and request parsing.

The names, docstrings and field descriptions of the pydantic models are published in /openapi.json.
"""

import base64
import binascii
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_core import from_json

from dop_rt.config import ServerLimits
from dop_rt.config.thresholds import parse_min_score
from dop_rt.data.labels import MAX_LABEL_LENGTH
from dop_rt.errors import ImageError, UsageError
from dop_rt.server.forms import Fields, parse_form

BoundedText = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]

# JSON is detected by content, because curl sends a form Content-Type for any body. No image format matches this.
_JSON_PREFIX = re.compile(rb"(?P<bom>\xef\xbb\xbf)?\s*[{\[]")
_DATA_URL_PREFIX = re.compile(r"data:[\w/.+-]*;base64,")
_MAX_DELIMITERS_PER_LABEL = 50  # commas and opening brackets; a label that fits the context length has fewer
_MAX_ECHOED_NAME_LENGTH = 80  # error messages truncate a client's parameter names to this length


class Parameters(BaseModel, extra="forbid"):
    candidate_labels: list[BoundedText] | None = Field(
        None, fail_fast=True, description="Default: the labels that the server was started with."
    )
    hypothesis_template: BoundedText | None = Field(
        None, description="A prompt template with {} as the placeholder for the label."
    )
    top_k: int | None = Field(None, ge=1, description="Default: all of candidate_labels, or 5 if that is omitted.")
    multi_label: bool | None = Field(
        None, description="Score every label independently; a score of 0.5 or more means that the label applies."
    )
    min_score: float | dict[str, float] | None = Field(
        None,
        description="The score threshold, from 0 to 1, or the thresholds by label. A label without one has that of the "
        'key "", or else the server\'s.',
    )
    function_to_apply: Literal["softmax"] | None = None

    @field_validator("min_score", mode="plain", json_schema_input_type=float | dict[str, float] | None)
    @classmethod
    def validate_min_score(cls, min_score: Any) -> Any:
        """Keep the value as it is, because the thresholds that it leaves out are the server's."""
        parse_min_score(min_score, 0.0)
        return min_score


_FIELD_HINT = f"a request has inputs and parameters, which are {', '.join(Parameters.model_fields)}"


class Options(BaseModel, extra="forbid"):
    """Accepted for compatibility. Neither has an effect: the model is always loaded, and results are deterministic."""

    wait_for_model: bool = False
    use_cache: bool = True


class ImageInput(BaseModel, extra="forbid"):
    """The form of `inputs` that Hugging Face's JavaScript client sends."""

    image: str


def _unwrap_image(value: Any) -> str:
    return ImageInput.model_validate(value if isinstance(value, dict) else {"image": value}).image


class Query(BaseModel, extra="forbid"):
    inputs: str | list[str] = Field(
        description="A base64-encoded image file, or a list of them. URLs and paths are not accepted."
    )
    parameters: Parameters | None = None
    options: Options | None = None

    @field_validator("inputs", mode="plain", json_schema_input_type=str | ImageInput | list[str | ImageInput])
    @classmethod
    def unwrap_images(cls, inputs: Any) -> str | list[str]:
        return list(map(_unwrap_image, inputs)) if isinstance(inputs, list) else _unwrap_image(inputs)


class LabelScore(BaseModel):
    label: str
    score: float


class Failure(BaseModel):
    error: str


class RawRequest(NamedTuple):
    """The unparsed parts of an HTTP request."""

    body: bytes
    content_type: str
    query_fields: Fields


class ClassificationRequest(NamedTuple):
    images: bytes | str | list[str]  # a file, a base64-encoded file, or a list of those
    parameters: Parameters


def parse_request(request: RawRequest, limits: ServerLimits) -> ClassificationRequest:
    """Extract the image files and the parameters from a request.

    Args:
        request: Its body is JSON, a multipart form or an image file. Its query string may add parameters.
        limits: Bounds the number of images, and of values that are parsed.

    Raises:
        UsageError: If the body is malformed, or a parameter is unknown, invalid or duplicated.
    """
    body = request.body
    images: bytes | str | list[str]
    parameter_items = _parse_fields(request.query_fields, limits)
    if request.content_type.lower().startswith("multipart/"):
        images, form_fields = parse_form(body, request.content_type, limits.max_labels)
        parameter_items += _parse_fields(form_fields, limits)
    elif json_prefix := _JSON_PREFIX.match(body):
        json_bytes = body.removeprefix(json_prefix["bom"] or b"")
        query = validate_model(Query, parse_json(json_bytes, "the request body", limits))
        images = query.inputs
        if isinstance(images, list):
            check_input_count(len(images), limits)
        if query.parameters:
            parameter_items += _list_given_parameters(query.parameters)
    else:
        images = body
    values: dict[str, Any] = {}
    for name, value in parameter_items:
        if name in values:
            raise UsageError(f"duplicate parameter {name[:_MAX_ECHOED_NAME_LENGTH]}; pass it only once")
        values[name] = value
    return ClassificationRequest(images, validate_model(Parameters, values))


def check_input_count(input_count: int, limits: ServerLimits) -> None:
    if not 1 <= input_count <= limits.max_inputs:
        raise UsageError(f"the request has {input_count:,} inputs; send 1 to {limits.max_inputs:,} (--max-inputs)")


def _parse_fields(fields: Fields, limits: ServerLimits) -> list[tuple[str, Any]]:
    """Convert form or query string fields to (parameter name, value) pairs.

    `candidate_labels` is either repeated, or passed once as a JSON array or a comma-separated list. `min_score` may
    be repeated, as `[LABEL=]X`. A field named `parameters` is a JSON object that may contain any parameter.
    """
    parameter_items: list[tuple[str, Any]] = []
    labels, min_scores = [], []
    for name, text in fields:
        if name == "parameters":
            parameters = validate_model(Parameters, parse_json(text.encode(), name, limits))
            parameter_items += _list_given_parameters(parameters)
        elif name == "candidate_labels":
            labels.append(text)
        elif name == "min_score":
            min_scores.append(text)
        else:
            parameter_items.append((name, text))
    if labels:
        parameter_items.append(("candidate_labels", labels if len(labels) > 1 else _split_labels(labels[0], limits)))
    if min_scores:
        parameter_items.append(("min_score", min_scores))
    return parameter_items


def _list_given_parameters(parameters: Parameters) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in parameters if value is not None]


def _split_labels(text: str, limits: ServerLimits) -> Any:
    """Parse `text` as a JSON array or a comma-separated list."""
    if text.lstrip().startswith("["):
        return parse_json(text.encode(), "candidate_labels", limits)
    _check_value_count(text.encode(), limits)
    return [label.strip() for label in text.split(",")]


def _check_value_count(data: bytes, limits: ServerLimits) -> None:
    """Bound the number of values in `data` by counting its delimiters, none of which occurs in base64.

    Parsing millions of values would allocate gigabytes and block every other thread.
    """
    if sum(map(data.count, b",[{")) > _MAX_DELIMITERS_PER_LABEL * (limits.max_labels + limits.max_inputs + 1):
        raise UsageError(
            f"the request has too many values; this server's limit is {limits.max_labels:,} labels (--max-labels) "
            f"and {limits.max_inputs:,} inputs (--max-inputs)"
        )


def parse_json(data: bytes, source_name: str, limits: ServerLimits) -> Any:
    """Parse `data`, which error messages refer to as `source_name`."""
    _check_value_count(data, limits)
    try:
        return from_json(data)
    except ValueError as error:
        raise UsageError(f"{source_name} is not valid JSON: {error}") from None


def validate_model[Model: BaseModel](model_type: type[Model], values: Any, field_hint: str = _FIELD_HINT) -> Model:
    """Validate `values`, or raise a UsageError for one validation error; an unknown field takes precedence."""
    try:
        return model_type.model_validate(values)
    except ValidationError as error:
        details = error.errors(include_input=False)
        detail = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
        field_path = ".".join(str(part)[:_MAX_ECHOED_NAME_LENGTH] for part in detail["loc"]) or "the request"
        if detail["type"] == "extra_forbidden":
            raise UsageError(f"unknown field {field_path}; {field_hint}") from None
        raise UsageError(f"{field_path}: {detail['msg']}") from None


def decode_base64(text: str) -> bytes:
    """Decode an image file, ignoring whitespace and a data URL prefix."""
    if prefix := _DATA_URL_PREFIX.match(text):
        text = text[prefix.end() :]
    try:
        return base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)
    except binascii.Error:
        raise ImageError("an image must be a base64-encoded file; this server opens no URL or path") from None
