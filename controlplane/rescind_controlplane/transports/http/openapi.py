"""The OpenAPI document, made from the types that requests are decoded with and answers are encoded from."""

import functools
import inspect
import re
import typing
from http import HTTPStatus
from importlib import metadata
from typing import Any

import msgspec

from rescind_controlplane.transports.http import decoding, problems
from rescind_controlplane.transports.http.api import ENDPOINTS
from rescind_controlplane.transports.http.endpoints import Endpoint, IfMatch
from rescind_fence import limits
from rescind_fence.model.intents import Intent

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_ANYWHERE = {
    400: "The request does not fit this document.",
    401: "The token is missing, unknown or revoked.",
    403: "The token's role or grants do not allow this.",
    404: "There is no such thing in this tenant.",
    409: "The gate refused, or the request does not fit the present state.",
    422: "A value is past a limit or makes no sense, or the Idempotency-Key was used for another request.",
    503: "Redis did not answer, or the replica is overloaded. See `result_unknown`.",
}
_WITH_A_BODY = {413: "The body is too large.", 415: "The body is not JSON."}
_STALE = {412: "The intent has moved on from the version in If-Match."}
_BY_PRECONDITION = {
    IfMatch.UNUSED: {},
    IfMatch.OPTIONAL: _STALE,
    IfMatch.REQUIRED: _STALE | {428: "If-Match is missing."},
}


@functools.cache
def document() -> Json:
    types: list[Any] = [problems.ProblemDetails]
    for endpoint in ENDPOINTS:
        types += [endpoint.body, None if endpoint.media_type else endpoint.answer]
        types += [field.type for field in msgspec.structs.fields(endpoint.query)]
    found, components = msgspec.json.schema_components(types, ref_template=_SCHEMAS + "{name}")
    schemas = dict(zip(types, found, strict=True))
    paths: Json = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    whole = {
        "openapi": "3.1.0",
        "info": {
            "title": "Rescind",
            "version": metadata.version("rescind"),
            "description": metadata.metadata("rescind")["Summary"],
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    return _with_plain_names(whole, list(components))


def _operation(endpoint: Endpoint, schemas: dict[Any, Json]) -> Json:
    summary, _, description = (inspect.getdoc(endpoint.handler) or "").partition("\n")
    errors = _ANYWHERE | _BY_PRECONDITION[endpoint.if_match] | (_WITH_A_BODY if endpoint.body else {})
    problem = {problems.MEDIA_TYPE: {"schema": schemas[problems.ProblemDetails]}}
    operation: Json = {
        "operationId": endpoint.name,
        "tags": [endpoint.section],
        "summary": summary,
        "description": description.strip(),
        "x-roles": sorted(endpoint.request.roles),
        "parameters": _parameters(endpoint, schemas),
        "responses": {
            str(endpoint.status.value): _success(endpoint, schemas),
            **{str(code): {"description": errors[code], "content": problem} for code in sorted(errors)},
        },
    }
    if endpoint.body:
        operation["requestBody"] = {
            "required": any(field.required for field in msgspec.structs.fields(endpoint.body)),
            "content": {"application/json": {"schema": schemas[endpoint.body]}},
        }
    return operation


def _success(endpoint: Endpoint, schemas: dict[Any, Json]) -> Json:
    content: Json = {endpoint.media_type or "application/json": {}}
    if not endpoint.media_type:
        content["application/json"]["schema"] = schemas[endpoint.answer]
    response = {"description": HTTPStatus(endpoint.status).phrase, "content": content}
    if endpoint.answer is Intent:
        response["headers"] = {"ETag": {"required": True, "schema": _text(decoding.VERSION_TAG)}}
    return response


def _parameters(endpoint: Endpoint, schemas: dict[Any, Json]) -> list[Json]:
    name = {"type": "string", "minLength": 1, "maxLength": limits.NAME_LENGTH}
    found = [
        {"name": segment, "in": "path", "required": True, "schema": name} for segment in endpoint.segments
    ]
    for field in msgspec.structs.fields(endpoint.query):
        default = {} if field.default in (None, msgspec.NODEFAULT) else {"default": field.default}
        parameter: Json = {"name": field.name, "in": "query", "schema": schemas[field.type] | default}
        found.append(parameter | ({"required": True} if field.required else {}))
    headers = {
        "If-Match": (endpoint.if_match is not IfMatch.UNUSED, decoding.VERSION_TAG),
        "Idempotency-Key": (endpoint.method == "POST", decoding.IDEMPOTENCY_KEY),
        "Last-Event-ID": (endpoint.media_type == "text/event-stream", decoding.EVENT_ID),
    }
    for header, (taken, pattern) in headers.items():
        required = header == "If-Match" and endpoint.if_match is IfMatch.REQUIRED
        if taken:
            found.append({"name": header, "in": "header", "required": required, "schema": _text(pattern)})
    return found


def _text(pattern: str) -> Json:
    return {"type": "string", "pattern": pattern}


def _with_plain_names(whole: Json, names: list[str]) -> Json:
    """msgspec spells out generic types, modules and all, and client generators name classes after them."""
    text = msgspec.json.encode(whole).decode()
    for name in (name for name in names if name.startswith("Page_")):
        item = "InboxRequest" if "Approval" in name else re.findall("[A-Z][A-Za-z]+", name)[-1]
        text = text.replace(f'{name}"', f'{item}Page"')
    return typing.cast(Json, msgspec.json.decode(text))
