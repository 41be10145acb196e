"""Access control: a bearer token, or loopback requests only."""

import hmac
import ipaddress

from fastapi import HTTPException, Request


def check_access(request: Request, token: str | None) -> None:
    """Reject an unauthorized request.

    Without a token the server listens on loopback, where the threat is a web page open in the user's browser. The
    Host header is then checked against DNS rebinding, and the Origin header against cross-origin requests.

    Args:
        request: The incoming request.
        token: The expected bearer token, or None if the server has none.

    Raises:
        HTTPException: Status 401 for a missing or incorrect token; 403 for a non-local Host or Origin header.
    """
    if token:
        scheme, _, client_token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(client_token.encode("latin-1"), token.encode()):
            message = "missing or invalid token; send the header Authorization: Bearer <token>"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    server_origin = f"{request.url.scheme}://{request.url.netloc}"
    if not is_loopback(request.url.hostname or "") or request.headers.get("origin", server_origin) != server_origin:
        raise HTTPException(403, "without a token this server accepts only localhost requests; set DOP_RT_TOKEN")


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address. Other host names are not resolved."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
