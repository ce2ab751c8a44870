"""Small services on loopback, which keep what reached them. None of them knows of seals."""

import contextlib
import json
import socket
import threading
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

HANG_UP = None


class Received(NamedTuple):
    method: str
    path: str
    query: dict
    headers: HTTPMessage
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Received(self.command, path, dict(parse_qsl(query)), self.headers, body)
        self.server.received.append(request)
        if (reply := self.server.respond(request)) is HANG_UP:
            return
        status, value, headers = (*reply, {})[:3]
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, text in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer

    def log_message(self, *_):
        pass


class Fake(ThreadingHTTPServer):
    """`respond` gives (status, body), (status, body, headers) or HANG_UP."""

    daemon_threads = False

    def __init__(self, respond=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.received = f"http://127.0.0.1:{self.server_port}", []
        self._connections = []
        if respond:
            self.respond = respond

    def process_request(self, request, client_address):
        self._connections.append(request)
        super().process_request(request, client_address)

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        # A seal may have connected from the test's own loop, which cannot send its request while this waits.
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        self.server_close()

    def got(self, method):
        return [request for request in self.received if request.method == method]


class GitHub(Fake):
    """Pull requests of ana/shop, two to a page."""

    def __init__(self):
        super().__init__()
        self.pulls, self.lose_reply = [], False

    def add(self, head, body, state="open"):
        link = f"{self.url}/ana/shop/pull/{len(self.pulls) + 1}"
        self.pulls.append(
            pull := {"head": {"label": f"ana:{head}"}, "body": body, "state": state, "html_url": link}
        )
        return pull

    def respond(self, request):
        if request.headers["Authorization"] != "Bearer sesame" or request.path != "/repos/ana/shop/pulls":
            return 404, {"message": "Not Found"}
        if request.method == "POST":
            wanted = json.loads(request.body)
            if self._listed(f"ana:{wanted['head']}", "open"):
                return 422, {"message": "A pull request already exists"}
            pull = self.add(wanted["head"], wanted["body"])
            return HANG_UP if self.lose_reply else (201, pull)
        pulls = self._listed(request.query["head"], request.query.get("state", "open"))
        page = int(request.query.get("page", 1))
        following = f'<{self.url}{request.path}?{urlencode(request.query | {"page": page + 1})}>; rel="next"'
        return 200, pulls[page * 2 - 2 : page * 2], {"Link": following} if len(pulls) > page * 2 else {}

    def _listed(self, head, state):
        return [
            p for p in reversed(self.pulls) if p["head"]["label"] == head and state in ("all", p["state"])
        ]


class Stripe(Fake):
    """Refunds of one payment of 1000, two to a page."""

    def __init__(self):
        super().__init__()
        self.refunds, self.lose_reply, self.status = [], False, "succeeded"
        self.events = []

    def fail(self, refund):
        refund |= {"status": "failed", "failure_reason": "expired_or_canceled_card"}
        self.events.append({"id": f"evt_{len(self.events) + 1}", "data": {"object": refund}})

    def add(self, amount, metadata):
        refund = {"id": f"re_{len(self.refunds) + 1}", "amount": amount, "metadata": metadata}
        self.refunds.append(refund | {"status": self.status})
        return self.refunds[-1]

    def respond(self, request):
        fields = request.query | dict(parse_qsl(request.body.decode()))
        if request.headers["Authorization"] != "Bearer sesame":
            return 401, {"error": {"message": "Invalid API key"}}
        if (request.path, fields.get("type")) == ("/v1/events", "refund.failed"):
            return self._page(self.events, fields)
        if (request.path, fields["payment_intent"]) != ("/v1/refunds", "pi_1"):
            return 404, {"error": {"code": "resource_missing"}}
        if request.method == "POST":
            if int(fields["amount"]) + sum(refund["amount"] for refund in self.refunds) > 1000:
                return 400, {"error": {"message": "More than was paid"}}
            metadata = {name[9:-1]: value for name, value in fields.items() if name.startswith("metadata[")}
            refund = self.add(int(fields["amount"]), metadata)
            return HANG_UP if self.lose_reply else (200, refund)
        return self._page(self.refunds, fields)

    def _page(self, items, fields):
        rest = items[::-1]
        if after := fields.get("starting_after"):
            rest = rest[[item["id"] for item in rest].index(after) + 1 :]
        return 200, {"data": rest[:2], "has_more": len(rest) > 2}
