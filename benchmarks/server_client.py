"""Starts a server process, and posts images to it."""

import http.client
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple


class RunningServer(NamedTuple):
    port: int
    process_id: int
    startup_seconds: float


@contextmanager
def start_server(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[RunningServer]:
    """Run `command` until the context exits. It must log "listening on ...:PORT" to standard error."""
    start_time, line = time.perf_counter(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr or ():
                if "listening on" in line:
                    break
            else:
                raise RuntimeError(f"the server did not start: {line}")
            yield RunningServer(int(line.rpartition(":")[2]), process.pid, time.perf_counter() - start_time)
        finally:
            process.terminate()


def post_body(port: int, target: str, body: bytes, headers: Mapping[str, str] = {}) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", target, body, dict(headers))
        response = connection.getresponse()
        response_body = response.read()
        if response.status != 200:
            raise RuntimeError(f"the server returned HTTP {response.status} for {target}: {response_body!r}")


def post_image(port: int, query: str, path: str) -> None:
    post_body(port, f"/?{query}", Path(path).read_bytes())
