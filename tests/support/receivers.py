"""Receivers of notifications on loopback: a webhook, which can pass for ntfy, and a mail server."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SECRET = "s3cr3tw0rd"


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, status = self.server, self.server.status
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hook.tries += 1
        hook.answering.wait(120)
        if status == 200:
            hook.got.append(payload)
        # As some services do, it repeats the secret in its error.
        body = json.dumps({"error": f"no such topic {SECRET}"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", "/sign-in")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Hook)
        self.got, self.tries, self.status = [], 0, 200
        self.answering = threading.Event()
        self.answering.set()
        address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"json://user:{SECRET}@{address}/hooks/a,{SECRET}"
        self.ntfy = f"ntfy://{address}/{SECRET}?mode=private"

    @property
    def titles(self):
        return [each["title"] for each in self.got]

    def handle_error(self, *_):
        """A sender that was killed has gone."""


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 test\r\n")
        for line in self.rfile:
            answer = b"250 ok"
            if line.upper().startswith(b"RCPT") and self.server.refused in line:
                answer = b"550 no " + self.server.refused
            elif line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.got.append(email.message_from_bytes(data, policy=email.policy.default))
            self.wfile.write(answer + b"\r\n")


class MailServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)
        self.got, self.refused = [], b"nobody@"
        port = self.server_address[1]
        self.url = f"mailto://127.0.0.1:{port}?from=fleet@example.org&to={SECRET}@example.org"


@pytest.fixture
def listen():
    """Starts a receiver of the given class, and stops it after the test."""
    servers = []

    def start(kind=Webhook):
        servers.append(server := kind())
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        if isinstance(server, Webhook):
            server.answering.set()
        server.shutdown()
        server.server_close()
