"""A hub on loopback, with as much of the protocol as its real client needs to download."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "org/net"
_ROUTE = re.compile(r"(?:/api/models)?/(.+?)/(revision|tree|resolve)/([^/?]+)/?([^?]*)")


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class HubOrigin(ThreadingHTTPServer):
    """It has the one repository `REPO`. `sent` lists the files that were downloaded."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.sent = {}, {}, []

    def push(self, files, *tags):
        commit = _sha(repr(files).encode())
        self.commits[commit] = files
        self.refs |= dict.fromkeys(["main", commit, *tags], commit)
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, action, revision, name = _ROUTE.match(self.path).groups()
        if repo != REPO or not (commit := self.server.refs.get(revision)):
            code = "RevisionNotFound" if repo == REPO else "RepoNotFound"
            return self._send(404, b"{}", {"X-Error-Code": code})
        files = self.server.commits[commit]
        if action == "resolve":
            self.server.sent += [name] * (self.command == "GET")
            return self._send(
                200, files[name], {"X-Repo-Commit": commit, "ETag": _sha(files[name])}
            )
        tree = [
            {"type": "file", "path": n, "size": len(d), "oid": _sha(d)} for n, d in files.items()
        ]
        about = {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self._send(200, json.dumps(tree if action == "tree" else about).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    hub = HubOrigin()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()
