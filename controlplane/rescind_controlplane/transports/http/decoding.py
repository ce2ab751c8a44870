"""From an HTTP request to a handler's arguments. Anything that could be misread is refused."""

import json
import re
from collections import Counter
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.requests import Request

from rescind_controlplane.transports.http.endpoints import Endpoint, IfMatch
from rescind_controlplane.transports.http.problems import Rejected, malformed
from rescind_fence import limits

VERSION_TAG = '^"([1-9][0-9]{0,14})"$'
IDEMPOTENCY_KEY = "^[!-~]{1,200}$"
# A sequence in an intent's stream, and a cursor in the tenant's.
EVENT_ID = "^[0-9A-Za-z_-]+$"

# URL parsers remove these segments however they are encoded. No name has a tab, so one can shield them.
_DOTS = {".\t": ".", "..\t": ".."}


def bearer(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Rejected(HTTPStatus.UNAUTHORIZED, "unauthenticated", "send `Authorization: Bearer TOKEN`")
    return token.strip()


def header(request: Request, name: str, pattern: str, example: str) -> str | None:
    values = request.headers.getlist(name)
    if len(values) > 1 or (values and not re.fullmatch(pattern, values[0])):
        raise malformed(f"{name} must be given once, and look like {example}")
    return values[0] if values else None


def expected_version(request: Request, endpoint: Endpoint) -> int | None:
    tag = ", ".join(request.headers.getlist("if-match")) if "if-match" in request.headers else None
    if tag is None and endpoint.if_match is IfMatch.REQUIRED:
        detail = "send If-Match with the intent's ETag, so that nobody's change is overwritten unseen"
        raise Rejected(HTTPStatus.PRECONDITION_REQUIRED, "version_required", detail)
    if tag is None:
        return None
    if endpoint.if_match is IfMatch.UNUSED:
        raise malformed(f"{endpoint.name} does not depend on a version, so it cannot honour If-Match")
    if not (found := re.fullmatch(VERSION_TAG, tag)):
        detail = 'If-Match must be one ETag of the intent, such as "3", with its quotes'
        raise Rejected(HTTPStatus.PRECONDITION_FAILED, "conflict", detail)
    return int(found[1])


def parameters(request: Request, endpoint: Endpoint) -> dict[str, Any]:
    try:
        path = {name: unquote(value, errors="strict") for name, value in request.path_params.items()}
        pairs = parse_qsl(request.scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except ValueError:
        raise malformed("the URL is not percent-encoded UTF-8") from None
    if len(dict(pairs)) < len(pairs):
        raise malformed("a query parameter is given twice")
    try:
        query = msgspec.convert(dict(pairs), endpoint.query, strict=False)
    except msgspec.ValidationError as error:
        raise malformed(f"malformed query: {limits.clip(str(error))}") from None
    return {name: _DOTS.get(value, value) for name, value in path.items()} | msgspec.structs.asdict(query)


def body(request: Request, endpoint: Endpoint, content: bytes) -> dict[str, Any]:
    if endpoint.body is None:
        return {}
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content and media_type != "application/json":
        detail = "send the body as JSON, with `Content-Type: application/json`"
        raise Rejected(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "malformed", detail)
    try:
        decoded = msgspec.json.decode(content or b"{}", type=endpoint.body)
        # msgspec takes the last of two fields with one name, where the sender or a proxy may take the first.
        json.loads(content or b"{}", object_pairs_hook=_distinct, parse_int=str, parse_float=str)
        return {"body": decoded}
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise malformed(f"malformed body: {limits.clip(str(error))}") from None


def _distinct(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} is given twice")
