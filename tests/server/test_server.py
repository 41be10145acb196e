"""The GET routes, access control, socket binding and shutdown."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from dop_rt import Classifier
from dop_rt.server.app import bind_socket
from tests.helpers import COMMAND, LABELS, assert_cli_error, wait_until
from tests.server.client import IMAGE_BYTES, make_json_body, send_request


def test_server_neither_needs_nor_writes_cache_after_startup(start_server, empty_cache):
    port, _ = start_server()
    shutil.rmtree(empty_cache)
    assert [send_request(port, body)[0] for body in (IMAGE_BYTES, make_json_body(["cat", "car"]))] == [200, 200]
    assert not empty_cache.exists()


def test_info_metrics_docs_and_health_routes(start_server):
    port, _ = start_server()
    curl_default_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert send_request(port, IMAGE_BYTES, **curl_default_headers)[0] == 200
    assert send_request(port, path="/info")[1]["labels"] == LABELS
    assert 'dop_rt_requests_total{status="200"} 1.0' in send_request(port, path="/metrics")[1]
    assert "candidate_labels" in json.dumps(send_request(port, path="/openapi.json")[1])
    assert "https://" not in send_request(port, path="/docs")[1]
    assert send_request(port, path="/health") == (200, {"status": "ok"})
    assert send_request(port, path="/absent") == (404, {"error": "Not Found"})


def test_health_returns_503_when_worker_stalls_or_exits(start_server, block_method):
    port, service = start_server(timeout=0.5)
    blocker = block_method(Classifier, "classify_batch")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(send_request, port, IMAGE_BYTES)
        wait_until(lambda: send_request(port, path="/health")[0] == 503)
        blocker.released.set()
    wait_until(lambda: send_request(port, path="/health")[0] == 200)
    service.batcher.close(60)
    expected = (503, {"error": "the worker thread has exited; restart the server"})
    assert send_request(port, path="/health") == send_request(port, IMAGE_BYTES) == expected


def test_token_is_required_except_for_health(start_server):
    port, _ = start_server("secret")
    for token, expected_status in [("secret", 200), ("wrong", 401), ("é", 401)]:
        assert send_request(port, IMAGE_BYTES, Authorization=f"Bearer {token}")[0] == expected_status
    assert [send_request(port, path=path)[0] for path in ("/info", "/metrics", "/health")] == [401, 401, 200]


def test_server_without_token_accepts_only_loopback(start_server, run_cli):
    port, _ = start_server()
    assert send_request(port, IMAGE_BYTES, Host="other.example")[0] == 403
    assert send_request(port, IMAGE_BYTES, Origin="http://other.example")[0] == 403
    assert_cli_error(run_cli("serve", "--host=0.0.0.0", env={"DOP_RT_TOKEN": None}), 2, "bearer token")


def test_serve_fails_when_port_is_in_use(start_server, run_cli):
    port, _ = start_server()
    assert_cli_error(run_cli("serve", "--port", port), 1, "cannot listen")


def test_socket_does_not_set_reuseaddr_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with bind_socket("127.0.0.1", 0) as listener:
        assert not listener.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)


def test_sigterm_finishes_in_flight_request_and_token_is_not_logged(cli_options):
    with subprocess.Popen([*COMMAND, "serve", *cli_options, "--port=0"], stderr=subprocess.PIPE, text=True) as process:
        listening_line = next(line for line in process.stderr if "listening on http://127.0.0.1:" in line)
        port = int(listening_line.rpartition(":")[2])

        def stream_body_with_sigterm():
            yield IMAGE_BYTES[:100]
            wait_until(lambda: "dop_rt_queue 1.0" in send_request(port, path="/metrics")[1])
            process.send_signal(signal.SIGTERM)
            yield IMAGE_BYTES[100:]

        try:
            assert send_request(port, b"junk", Authorization="Bearer hf_private")[0] == 400
            assert send_request(port, stream_body_with_sigterm(), Authorization="Bearer hf_private")[0] == 200
            assert "hf_private" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0
