"""A proxy on loopback that gives a real server the faults of a bad day."""

import contextlib
import http.client
import http.server
import ssl
import threading
from typing import NamedTuple

HANG_UP = "hang up"
LOSE_REPLY = "lose the reply"
"""The server does what was asked, and the client never learns of it."""

_CODES = {412: "PreconditionFailed", 500: "InternalError", 503: "ServiceUnavailable"}


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes


@contextlib.contextmanager
def serving(handler, certificate=None):
    """Yields the HTTP server, whose `url` is its address. `certificate` is a file that also holds its key."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class FaultyProxy:
    def __init__(self):
        self.url = ""
        self.rule = None
        self.etag = lambda request, etag: etag
        self.passed = []
        """The method, path and body's size of each request that reached the server."""

    @contextlib.contextmanager
    def faulty(self, rule):
        """`rule` takes a `Request` and returns a status, HANG_UP, LOSE_REPLY or None. Yields the requests it hit."""
        hit, outer = [], self.rule

        def counted(request):
            if fault := rule(request):
                hit.append(request.path)
            return fault or (outer and outer(request))

        self.rule = counted
        try:
            yield hit
        finally:
            self.rule = outer

    def outage(self, fault=503):
        return self.faulty(lambda _: fault)

    def like_ceph(self):
        """On a write, Ceph's gateway compares If-Match with the bare ETag, so a quoted one never matches."""
        return self.faulty(
            lambda request: 412 if request.method == "PUT" and '"' in request.headers.get("If-Match", "") else None
        )


@contextlib.contextmanager
def faulty_proxy(port, certificate=None):
    proxy = FaultyProxy()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, self.headers, body)
            fault = (rule := proxy.rule) and rule(request)
            if isinstance(fault, int):
                text = f"<Error><Code>{_CODES.get(fault, fault)}</Code><Message>a bad day</Message></Error>"
                self.answer(fault, [("Content-Length", len(text))], text.encode())
                return
            self.close_connection = bool(fault)
            if fault == HANG_UP:
                return
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                data = reply.read()
            proxy.passed.append((self.command, self.path, len(body)))
            headers = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"]
            headers = [(name, proxy.etag(request, text) if name.lower() == "etag" else text) for name, text in headers]
            if not fault:
                self.answer(reply.status, headers + [("Content-Length", len(data))] * reply.chunked, data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        def answer(self, status, headers, data):
            with contextlib.suppress(ConnectionError):
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

    with serving(Handler, certificate) as server:
        proxy.url = server.url
        yield proxy
