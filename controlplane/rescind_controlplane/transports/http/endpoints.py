"""Describes endpoints. `Section` declares one from a handler function, whose signature gives its inputs."""

import inspect
import re
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from http import HTTPStatus
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from rescind_fence import limits
from rescind_fence.requests import Request

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

PREFIX = "/v1"

Limit = Annotated[int, Meta(ge=1, le=limits.PAGE_ITEMS, description="The most items to give.")]
Cursor = Annotated[str, Meta(description="From the page before. The last page has none.")] | None
Moment = Annotated[datetime, Meta(tz=True)]
Wait = Annotated[float, Meta(ge=0, le=60, description="Seconds to wait for things to settle.")]


class Body(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Strict, because a cancel whose `scope` was misspelt would otherwise stop everything."""


class IfMatch(Enum):
    UNUSED = auto()
    OPTIONAL = auto()
    REQUIRED = auto()


@dataclass(frozen=True)
class Endpoint:
    name: str
    section: str
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    # Whoever may make this request may use the endpoint.
    request: type[Request[Any]]
    query: type[Struct]
    body: type[Body] | None
    answer: Any
    status: HTTPStatus = HTTPStatus.OK
    if_match: IfMatch = IfMatch.UNUSED
    # Of a stream. Anything else is JSON.
    media_type: str | None = None
    # A resend is judged as things stand, and not given the first answer.
    recheck: bool = False

    @property
    def segments(self) -> list[str]:
        return re.findall(r"{(\w+)}", self.path)


class Section:
    """Endpoints that belong together."""

    def __init__(self, name: str, *, recheck: bool = False) -> None:
        self.name, self._recheck = name, recheck
        self.endpoints: list[Endpoint] = []

    def __call__(
        self,
        route: str,
        request: type[Request[Any]],
        *,
        name: str = "",
        status: HTTPStatus = HTTPStatus.OK,
        if_match: IfMatch = IfMatch.UNUSED,
        media_type: str | None = None,
    ) -> Callable[[Handler], Handler]:
        """The handler takes the context, the path's segments, any `body`, and then the query by keyword."""
        method, path = route.split()

        def add(handler: Handler) -> Handler:
            types = typing.get_type_hints(handler, include_extras=True)
            parameters = inspect.signature(handler).parameters.values()
            named = (p for p in parameters if p.kind is p.KEYWORD_ONLY)
            fields = [(p.name, types[p.name], p.default) for p in named]
            where = name or handler.__name__, self.name, method, PREFIX + path
            shapes = query_type(fields), types.get("body"), types["return"]
            endpoint = Endpoint(
                *where, handler, request, *shapes, status, if_match, media_type, self._recheck
            )
            self.endpoints.append(endpoint)
            return handler

        return add


def query_type(fields: list[tuple[str, Any, Any]]) -> type[Struct]:
    """From each parameter's name, type and default."""
    present = [(name, _not_none(kind), default) for name, kind, default in fields]
    return msgspec.defstruct("Query", present, bases=(Body,), kw_only=True)


def _not_none(kind: Any) -> Any:
    """A query says None by leaving a parameter out. The word "null" is text like any other."""
    return typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
