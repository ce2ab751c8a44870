"""How a worker talks to the bank."""

import contextlib
import http.client
import json
from typing import Any


class Voided(Exception):
    """The bank refused the attempt, and always will."""


def post(port: int, path: str, **request: Any) -> str | None:
    """Returns the payment's id, if there is one."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("POST", path, json.dumps(request))
        with connection.getresponse() as response:
            if response.status == http.HTTPStatus.CONFLICT:
                raise Voided
            payment: str | None = json.load(response)
            return payment
