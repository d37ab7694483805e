"""A real S3 server (SeaweedFS) on loopback, and a proxy in front of it that adds faults."""

import http.client
import itertools
import os
import socket
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from tests.servers import ROOT, free_ports, running, wait_for

KEYS = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class S3:
    port: int

    def uri(self):
        """Return a location in the bucket that nothing uses yet."""
        return f"s3://ndspark/{uuid.uuid4().hex}"


def pointed_at(port):
    return mock.patch.dict(os.environ, KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"})


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server(folder):
    """Run the server, with the AWS variables of this process pointing at it."""
    port = free_ports(4)
    command = [ROOT / "cluster" / "s3.sh", folder / "data"]
    with pointed_at(port), running(command, folder / "s3.log", S3_PORT=port) as process:
        wait_for(lambda: (folder / "data" / "ready").exists() and listens(port), process)
        yield S3(port)


@contextmanager
def s3_proxy(s3, delay=0.0, fault=lambda number, method, path: None):
    """Route this process's S3 requests through a proxy that holds each for `delay` seconds.

    `fault` gets each request with its number, and may return "503", or "drop" to close the
    connection halfway through the answer. The proxy's `faults` lists those that it made.
    """
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(delay)
            action = fault(next(numbers), self.command, self.path)
            if action:
                proxy.faults.append(action)
            if action == "503":
                text = b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"
                self.answer(503, {"Content-Length": len(text)}, text)
                return
            upstream = http.client.HTTPConnection("127.0.0.1", s3.port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
            upstream.close()
            headers = {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
            headers.setdefault("Content-Length", len(data))
            self.close_connection = action == "drop"
            self.answer(reply.status, headers, data[: len(data) // 2] if action else data)

        def answer(self, status, headers, data):
            with suppress(ConnectionError):
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as proxy, pointed_at(proxy.server_port):
        proxy.faults = []
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
