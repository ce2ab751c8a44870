"""Requests as data, checked so that text stays text in a URL or a header."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import quote

import httpx

from rescind.targets import _http_protocol as protocol
from rescind_fence.errors import Invalid

Path = str | Sequence[str | int]

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_VALUE = re.compile(r"([!-~]([ \t!-~]*[!-~])?)?")
_STRONG_ETAG = re.compile(r'"[!#-~]*"')
_RESERVED = {protocol.KEY, protocol.ATTEMPT, protocol.SEAL, "if-match", "content-length", "transfer-encoding"}


@dataclass(frozen=True)
class Request:
    """The HTTP request that an effect sends. It has at most one of `json`, `form` and `content`."""

    method: str
    # Beneath the service's URL. Give a list of segments if any is variable, so that each is quoted.
    path: Path
    _: KW_ONLY
    # The query string.
    params: Mapping[str, Any] | None = None
    json: Any = None
    form: Mapping[str, Any] | None = None
    content: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


def base_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, TypeError) as error:
        raise Invalid(f"the service's URL cannot be read: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise Invalid("the service's URL must begin with http:// or https:// and a host")
    if url.userinfo or url.query or url.fragment:
        raise Invalid("the service's URL cannot have credentials, a query or a fragment; use headers=")
    return url


def locate(base: httpx.URL, path: Path, params: Mapping[str, Any] | None) -> httpx.URL:
    if isinstance(path, str):
        if not path.startswith("/"):
            raise Invalid(f"a path begins with '/', or is a list of segments; {path!r} is neither")
        segments = path.split("/")[1:]
        # A trailing slash is the author's choice, where an empty variable is a mistake.
        named = segments[:-1] if path.endswith("/") else segments
    elif isinstance(path, list | tuple) and all(isinstance(each, str | int) for each in path):
        named = segments = [str(each) for each in path]
    else:
        raise Invalid(f"a path is text, or a list of text and integers, not {path!r}")
    if {"", ".", ".."}.intersection(named):
        raise Invalid(f"a path cannot have an empty, '.' or '..' segment, as {path!r} has")
    encoded = "/".join(quote(segment, safe="") for segment in segments)
    return httpx.URL(f"{str(base).rstrip('/')}/{encoded}", params=params or {})


def checked(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise Invalid(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            raise Invalid(f"{name!r} is not a header's name")
        if name.lower() in _RESERVED:
            raise Invalid(f"the header {name!r} is set by Rescind")
        # The value may be a credential, so it is not quoted.
        if not isinstance(value, str) or not _VALUE.fullmatch(value):
            raise Invalid(f"the header {name!r} must be printable ASCII, with no space at either end")
    return {name.lower(): value for name, value in headers.items()}


def strong_etag(value: str) -> str:
    """A weak one never satisfies If-Match, and `*` or a list would match states that nobody saw."""
    if not _STRONG_ETAG.fullmatch(value):
        raise Invalid(f"If-Match needs one strong ETag with its quotes, such as '\"7\"', not {value!r}")
    return value


def build(base: httpx.URL, request: Request, headers: dict[str, str]) -> httpx.Request:
    if not isinstance(request.method, str) or not _TOKEN.fullmatch(request.method):
        raise Invalid(f"{request.method!r} is not an HTTP method")
    if sum(body is not None for body in (request.json, request.form, request.content)) > 1:
        raise Invalid("a request takes one of json, form and content")
    if not isinstance(request.content, bytes | None) or not isinstance(request.form, Mapping | None):
        raise Invalid("a request's content must be bytes, and its form a mapping")
    try:
        return httpx.Request(
            request.method,
            locate(base, request.path, request.params),
            headers=headers | checked(request.headers),
            json=request.json,
            data=request.form,
            content=request.content,
        )
    except (TypeError, ValueError, httpx.InvalidURL) as error:
        raise Invalid(f"the request cannot be encoded: {error}") from None
