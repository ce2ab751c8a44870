"""Endpoints that follow from a request's own `http` declaration, with no function to write."""

import inspect
from datetime import datetime
from typing import Any

import msgspec

from rescind_controlplane.transports.http import endpoints
from rescind_controlplane.transports.http.context import HttpContext
from rescind_fence import wire
from rescind_fence.requests import Http, Request

# Fields that have limits or a description in the OpenAPI document.
_BY_NAME = {"limit": endpoints.Limit, "cursor": endpoints.Cursor}
_BY_TYPE: dict[Any, Any] = {datetime: endpoints.Moment, datetime | None: endpoints.Moment | None}


def endpoint(request: type[Request[Any]], http: Http) -> endpoints.Endpoint:
    method, path = http.route.split()
    fields = [
        (f.name, _BY_NAME.get(f.name) or _BY_TYPE.get(f.type, f.type), _default(f))
        for f in sorted(msgspec.structs.fields(request), key=lambda f: f.name in _BY_NAME)
        if f.name not in http.omits and f"{{{f.name}}}" not in path
    ]
    in_body = method == "POST"
    body: Any = msgspec.defstruct(f"{request.__name__}Body", fields, bases=(endpoints.Body,), kw_only=True)

    async def handler(ctx: HttpContext, body: endpoints.Body | None = None, **named: Any) -> Any:
        return await ctx(request(**named, **(msgspec.structs.asdict(body) if body else {})))

    handler.__doc__ = inspect.getdoc(request)
    return endpoints.Endpoint(
        http.name,
        http.section,
        method,
        endpoints.PREFIX + path,
        handler,
        request,
        query=endpoints.query_type([] if in_body else fields),
        body=body if in_body else None,
        answer=wire.answer_type(request),
    )


def _default(field: msgspec.structs.FieldInfo) -> Any:
    return msgspec.field(default=field.default, default_factory=field.default_factory)  # type: ignore[call-overload]
