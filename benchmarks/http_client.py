"""A blocking client of the HTTP API on one kept connection, so that little of a timing is the client's."""

import http.client
import json
import secrets
from typing import Any
from urllib.parse import urlsplit

from benchmarks.scale.site import PATIENCE, require


class HttpClient(http.client.HTTPConnection):
    def __init__(self, url: str, token: str) -> None:
        super().__init__(urlsplit(url).netloc, timeout=PATIENCE)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def get(self, path: str) -> Any:
        self.request("GET", path, headers=self._headers)
        return self._answer(path)

    def post(self, path: str, **body: object) -> Any:
        headers = self._headers | {"Idempotency-Key": secrets.token_hex(16)}
        self.request("POST", path, json.dumps(body).encode(), headers)
        return self._answer(path)

    def _answer(self, path: str) -> Any:
        response = self.getresponse()
        body = response.read()
        require(response.status < 300, f"{path} gave {response.status}: {body[:300]!r}")
        return json.loads(body)
