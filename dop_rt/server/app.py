"""The FastAPI application: routes, request body limits, and the mapping from exceptions to HTTP status codes."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dop_rt import __version__
from dop_rt.config import ServerLimits
from dop_rt.errors import BusyError, DopError, ImageError, TooLargeError, UsageError, format_error
from dop_rt.server.auth import check_access
from dop_rt.server.connections import get_connection_limit, make_protocol_class
from dop_rt.server.embeddings_protocol import EmbeddingRequest, EmbeddingResponse
from dop_rt.server.protocol import Failure, ImageInput, LabelScore, Options, Parameters, Query, RawRequest
from dop_rt.server.service import Service
from dop_rt.utils.logging import logger

_RequestHandler = Callable[[RawRequest], Awaitable[bytes]]  # returns a JSON body

# The first matching entry applies, so a subclass must precede its base class.
_STATUS_CODES = {TooLargeError: 413, ImageError: 400, UsageError: 400, ClientDisconnect: 400, BusyError: 429}
_OPENAI_ERROR_RESPONSE = {"description": "An object whose error.message states the cause."}


def _convert_error(error: Exception) -> HTTPException:
    """An unexpected exception is logged, and its text is not sent to the client."""
    if isinstance(error, HTTPException):
        return error
    for error_type, status_code in _STATUS_CODES.items():
        if isinstance(error, error_type):
            return HTTPException(status_code, format_error(error), {"Retry-After": "1"} if status_code == 429 else None)
    logger.error("request failed: %s: %s", type(error).__name__, format_error(error))
    return HTTPException(500, "internal server error; see the server log for the cause")


def _make_error_response(request: Request, error: Exception) -> JSONResponse:
    """Return `error` in the format that the clients of the requested route read: OpenAI's or Hugging Face's."""
    http_error = _convert_error(error)
    detail = {"message": http_error.detail} if request.url.path.startswith("/v1/") else http_error.detail
    return JSONResponse({"error": detail}, http_error.status_code, http_error.headers)


def _check_body_size(byte_count: int, limits: ServerLimits) -> None:
    if byte_count > 1e6 * limits.max_body_mb:
        raise TooLargeError(f"the request body exceeds {limits.max_body_mb:g} MB (--max-body-mb); downscale the image")


async def _read_body(request: Request, limits: ServerLimits) -> bytes:
    """Read the body into memory. An oversized Content-Length is rejected before any of the body is read."""
    _check_body_size(int(request.headers.get("content-length", 0)), limits)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.timeout):
            async for chunk in request.stream():
                body += chunk
                _check_body_size(len(body), limits)
    except TimeoutError:
        raise HTTPException(408, f"the upload timed out after {limits.timeout:g} s (--timeout)") from None
    return bytes(body)


async def _run_until_disconnect(request: Request, limits: ServerLimits, handle: _RequestHandler) -> Response:
    """Return the response of `handle`, and cancel it if the client disconnects."""
    body = await _read_body(request, limits)
    raw_request = RawRequest(body, request.headers.get("content-type", ""), request.query_params.multi_items())
    handler_task = asyncio.ensure_future(handle(raw_request))
    disconnect_task = asyncio.ensure_future(request.receive())  # the only ASGI message after the body is a disconnect
    try:
        await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not handler_task.done():
            raise ClientDisconnect
        return Response(handler_task.result(), media_type="application/json")
    finally:
        handler_task.cancel()
        disconnect_task.cancel()


def _check_health(service: Service) -> None:
    if message := service.batcher.get_health_error(service.limits.timeout):
        raise HTTPException(503, message)


def _reject_query_parameters(request: Request) -> None:
    if request.query_params:
        raise HTTPException(400, f"{request.url.path} takes no parameters; remove the query string")


def _build_request_schema() -> dict[str, Any]:
    """Return the OpenAPI description of `POST /`, which FastAPI cannot infer because the route reads the raw body."""
    parameters_schema = Parameters.model_json_schema()
    json_schema = Query.model_json_schema()
    del json_schema["$defs"]
    json_schema["properties"] |= {"parameters": parameters_schema, "options": Options.model_json_schema()}
    image_schemas = [{"type": "string"}, ImageInput.model_json_schema()]
    json_schema["properties"]["inputs"]["anyOf"] = [
        *image_schemas,
        {"type": "array", "items": {"anyOf": image_schemas}},
    ]
    binary_schema = {"type": "string", "format": "binary"}
    form_schema = {"type": "object", "required": ["file"], "properties": {"file": binary_schema}}
    content = {
        "application/json": {"schema": json_schema},
        "multipart/form-data": {"schema": form_schema},
        "application/octet-stream": {"schema": binary_schema},
    }
    return {
        "requestBody": {"required": True, "content": content},
        "parameters": [
            {"name": name, "in": "query", "schema": schema} for name, schema in parameters_schema["properties"].items()
        ],
    }


def make_app(service: Service, token: str | None) -> FastAPI:
    """Create the ASGI application. The route handlers' docstrings are published at /docs.

    Args:
        service: Handles the classification and embedding requests. It is closed when the application shuts down.
        token: The bearer token that clients must send, or None to accept only loopback requests.
    """

    @asynccontextmanager
    async def close_on_shutdown(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPIOffline(title="dop-rt", version=__version__, redoc_url=None, lifespan=close_on_shutdown)

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> Response:
        return _make_error_response(request, error)

    async def respond(request: Request, handle: _RequestHandler) -> Response:
        """Apply the access rules and the limits to a request that needs the model."""
        try:
            check_access(request, token)
            _check_health(service)
            with service.acquire_queue_slot():
                response = await _run_until_disconnect(request, service.limits, handle)
        except Exception as error:
            response = _make_error_response(request, error)
        service.request_counter.labels(response.status_code).inc()
        return response

    error_responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": Failure}, "5XX": {"model": Failure}}

    # A route's `name` determines its OpenAPI operation id, on which generated clients depend.
    @app.post(
        "/",
        name="classify",
        response_model=list[LabelScore] | list[list[LabelScore] | Failure],
        responses=error_responses,
        openapi_extra=_build_request_schema(),
    )
    async def classify_image(request: Request) -> Response:
        """Return an image's label scores in descending order. The body is JSON, a multipart form or an image file.

        For a JSON list of inputs, the response lists each image's scores, or its error.
        """
        return await respond(request, service.classify)

    @app.post(
        "/v1/embeddings",
        name="embed",
        response_model=EmbeddingResponse,
        responses={"4XX": _OPENAI_ERROR_RESPONSE, "5XX": _OPENAI_ERROR_RESPONSE},
        openapi_extra={
            "requestBody": {
                "required": True,
                "content": {"application/json": {"schema": EmbeddingRequest.model_json_schema()}},
            }
        },
    )
    async def embed_inputs(request: Request) -> Response:
        """Return the embeddings of texts or images, in OpenAI's format."""
        return await respond(request, service.embed)

    @app.get("/health", name="health", responses={503: {"model": Failure}})
    async def get_health() -> dict[str, str]:
        """Return status 503 if the worker thread has stalled or exited. No token is required."""
        _check_health(service)
        return {"status": "ok"}

    @app.get("/info", name="info")
    async def get_info(request: Request) -> dict[str, Any]:
        """Return the model, the default labels, the settings and the limits."""
        check_access(request, token)
        _reject_query_parameters(request)
        return service.get_info()

    @app.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics(request: Request) -> Response:
        """Return the metrics in the Prometheus text format."""
        check_access(request, token)
        _reject_query_parameters(request)
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def make_server(service: Service, token: str | None) -> uvicorn.Server:
    """Create a uvicorn server for `make_app(service, token)` that finishes in-flight requests at shutdown."""
    protocol_class = make_protocol_class(service.limits.timeout, get_connection_limit())
    app = make_app(service, token)
    config = uvicorn.Config(app, http=protocol_class, ws="none", log_level="warning", access_log=False)
    config.timeout_graceful_shutdown = int(service.limits.timeout) + 1
    return uvicorn.Server(config)


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind a TCP socket without listening on it.

    Binding early reports a port that is in use before the model loads. Connections are refused until the caller
    calls `listen`.

    Args:
        host: A host name or an IP address.
        port: The port number, or 0 for any free port.

    Raises:
        DopError: If the address cannot be resolved or bound.
    """
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        if sys.platform != "win32":  # on Windows, SO_REUSEADDR allows binding a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise DopError(f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port") from error
    return listener
