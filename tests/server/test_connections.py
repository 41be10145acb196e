"""Clients that never finish a request."""

import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from dop_rt import Classifier
from tests.helpers import COMMAND, wait_until
from tests.server.client import IMAGE_BYTES, send_request

INCOMPLETE_HEADERS = b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Padding: "
INCOMPLETE_BODY = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"


def open_connection(port, data):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(data)
    return connection


def is_closed_after_sending_byte(connection):
    connection.setblocking(False)
    try:
        connection.send(b"x")
        with suppress(BlockingIOError):
            return not connection.recv(65536)
    except ConnectionError:
        return True
    return False


def test_silent_connection_is_closed(start_server):
    port, _ = start_server(timeout=0.2)
    with open_connection(port, b"") as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "data", [INCOMPLETE_HEADERS, INCOMPLETE_BODY, INCOMPLETE_HEADERS + b"x\r\n\r\n" + INCOMPLETE_HEADERS]
)
def test_slowly_sent_request_is_closed(start_server, data):
    port, _ = start_server(timeout=0.2)
    with open_connection(port, data) as connection:
        assert wait_until(lambda: is_closed_after_sending_byte(connection), timeout=30)


def test_request_in_progress_outlives_timeout_and_eviction(start_server, block_method, monkeypatch):
    monkeypatch.setattr("dop_rt.server.app.get_connection_limit", lambda: 1)
    port, _ = start_server(timeout=0.5)
    blocker = block_method(Classifier, "classify_batch")
    headers = INCOMPLETE_BODY.replace(b"1000000", b"%d" % len(IMAGE_BYTES))
    with open_connection(port, headers + IMAGE_BYTES) as connection:
        assert blocker.entered.wait(60)
        with open_connection(port, b"") as idle_connection:
            assert idle_connection.recv(1) == b""
        blocker.released.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_server_responds_with_more_idle_connections_than_descriptors(cli_options):
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND, "serve", *cli_options, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ExitStack() as stack:
        stack.callback(process.kill)
        listening_line = next(line for line in process.stderr if "listening on http://127.0.0.1:" in line)
        port = int(listening_line.rpartition(":")[2])
        for index in range(300):
            stack.enter_context(open_connection(port, INCOMPLETE_HEADERS if index % 2 else b""))
        assert send_request(port, path="/health") == (200, {"status": "ok"})
        assert send_request(port, IMAGE_BYTES)[0] == 200
