"""A SeaweedFS S3 server on the loopback interface, behind a proxy that records requests and can drop connections."""

import json
import os
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.helpers import wait_until

HOST = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
_PORT_OPTIONS = [f"{role}.port{suffix}" for role in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")]


def _find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_seaweedfs(directory):
    """Yield the S3 port, once the server listens on it."""
    identity = {"name": "test", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    ports = _find_free_ports(len(_PORT_OPTIONS))
    command = [
        *("weed", "-logtostderr", "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-master.peers=none"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *(f"-{option}={port}" for option, port in zip(_PORT_OPTIONS, ports, strict=True)),
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        (directory / "server.log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, env=environment, stderr=log) as process,
    ):

        def list_addresses():
            assert process.poll() is None, f"the server has exited; see its log in {directory}"
            return [item.laddr for item in psutil.Process(process.pid).net_connections() if item.status == "LISTEN"]

        try:
            wait_until(lambda: (HOST, ports[0]) in list_addresses())
            assert {address.ip for address in list_addresses()} == {HOST}
            yield ports[0]
        finally:
            process.kill()
            for port in ports:
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):  # no option moves all of them
                    path.unlink()


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, is_dropping = self.server, False
        with suppress(OSError), socket.create_connection((HOST, proxy.target_port)) as upstream:
            while (sender := select.select([self.request, upstream], [], [])[0][0]) and (data := sender.recv(2**16)):
                if sender is self.request:
                    if data.startswith((b"GET ", b"HEAD ")):
                        proxy.requests.append(data.decode(errors="replace"))
                        is_dropping = proxy.should_drop(proxy.requests[-1])
                    upstream.sendall(data)
                elif is_dropping:
                    self.request.sendall(data[: data.find(b"\r\n\r\n") + 5])
                    return
                else:
                    self.request.sendall(data)


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards to `target_port`. If `should_drop(request)`, it closes the connection just after the response's head."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port):
        super().__init__((HOST, 0), _ProxyHandler)
        self.target_port = target_port
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests = []
        self.should_drop = lambda request: False

    def list_downloads(self):
        return [request for request in self.requests if request.startswith("GET") and "list-type" not in request]
