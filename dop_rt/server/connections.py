"""Closes the connections of stalled clients. uvicorn has no timeout until a request's headers are complete."""

import asyncio
import sys
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_CONNECTIONS = 16384


def get_connection_limit() -> int:
    """Return the number of connections that leaves half of the process's file descriptors for other uses."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    return min(descriptor_limit // 2, _MAX_CONNECTIONS)


def make_protocol_class(timeout: float, max_connections: int) -> type[asyncio.Protocol]:
    """Return the HTTP protocol class for one uvicorn server.

    A connection is idle while it has no request in progress, or while its client does not read the response. Data that
    does not complete a request's headers does not restart the timeout.

    Args:
        timeout: The seconds after which an idle connection is closed.
        max_connections: Above this count, each new connection closes the one that has been idle the longest.
    """
    idle_timers: dict[HttpToolsProtocol, asyncio.TimerHandle] = {}  # oldest first

    def cancel_timer(connection: HttpToolsProtocol) -> None:
        if timer := idle_timers.pop(connection, None):
            timer.cancel()

    def abort_connection(connection: HttpToolsProtocol) -> None:
        cancel_timer(connection)
        connection.transport.abort()  # `close` would wait until the client has read the buffered response

    def update_timer(connection: HttpToolsProtocol) -> None:
        has_request = connection.cycle is not None and not connection.cycle.response_complete
        if connection not in connection.connections or (has_request and not connection.flow.write_paused):
            cancel_timer(connection)
        elif connection not in idle_timers:
            idle_timers[connection] = connection.loop.call_later(timeout, abort_connection, connection)

    class IdleTimeoutProtocol(HttpToolsProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > max_connections and idle_timers:
                abort_connection(next(iter(idle_timers)))
            update_timer(self)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            cancel_timer(self)

        def on_headers_complete(self) -> None:
            super().on_headers_complete()
            update_timer(self)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            update_timer(self)

        def pause_writing(self) -> None:
            super().pause_writing()
            update_timer(self)

        def resume_writing(self) -> None:
            super().resume_writing()
            update_timer(self)

    return IdleTimeoutProtocol
