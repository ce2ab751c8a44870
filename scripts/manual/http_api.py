"""The reference for the HTTP API, from the OpenAPI document that the control plane serves."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rescind_controlplane.transports.http import openapi

Json = dict[str, Any]
# The keywords of a schema that its type or its description already shows. The others are listed as they are.
SHOWN = {"$ref", "type", "anyOf", "enum", "items", "additionalProperties", "propertyNames", "description"}


def pages() -> dict[str, str]:
    document = json.loads(json.dumps(openapi.document()))
    schemas = document["components"]["schemas"]
    by_tag, errors = defaultdict(list), defaultdict(set)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            by_tag[operation["tags"][0]] += _operation(f"{method.upper()} {path}", operation)
            for status, response in operation["responses"].items():
                if status >= "400":
                    errors[status].add(response["description"])
    blocks = [block for tag, blocks in by_tag.items() for block in (f"## {tag.capitalize()}", *blocks)]
    meanings = (f"| {status} | {' '.join(sorted(errors[status]))} |" for status in sorted(errors))
    blocks += ["## Errors", f"The body of an error is a {_type({'$ref': 'ProblemDetails'})}."]
    blocks += ["\n".join(["| Status | Meaning |", "|---|---|", *meanings]), "## Schemas"]
    for name, schema in sorted(schemas.items()):
        blocks += [f"### `{name}` {{#schema-{name}}}", schema.get("description", ""), _fields(schema)]
    return {"http-api.md": "\n\n".join(filter(None, blocks))}


def _operation(title: str, operation: Json) -> Iterator[str]:
    yield f"### `{title}` {{#operation-{operation['operationId']}}}"
    yield from (operation.get("summary", ""), operation.get("description", ""))
    yield f"Roles: {', '.join(operation['x-roles'])}."
    yield _table(
        "Parameter",
        [
            (f"`{it['name']}` ({it['in']})", it["schema"] | _pick(it, "description"), it.get("required"))
            for it in operation.get("parameters", [])
        ],
    )
    for content in operation.get("requestBody", {}).get("content", {}).values():
        schema = content["schema"]
        yield _fields(schema, "Body field") if "properties" in schema else f"Body: {_type(schema)}."
    for status, response in operation["responses"].items():
        if status < "400":
            contents = response.get("content", {}).items()
            bodies = [_type(it["schema"]) if "schema" in it else f"`{media}`" for media, it in contents]
            yield f"Response {status}: {' or '.join(bodies) or 'no body'}."
    yield f"[Errors](#errors): {', '.join(status for status in operation['responses'] if status >= '400')}."


def _pick(source: Json, key: str) -> Json:
    return {key: source[key]} if key in source else {}


def _fields(schema: Json, heading: str = "Field") -> str:
    if "properties" not in schema:
        return f"One of {_type(schema)}."
    required = schema.get("required", [])
    return _table(heading, [(f"`{name}`", it, name in required) for name, it in schema["properties"].items()])


def _table(heading: str, fields: list[tuple[str, Json, bool]]) -> str:
    rows = [f"| {heading} | Type | Notes |", "|---|---|---|"]
    for name, schema, required in fields:
        limits = [
            f"{key}: `{json.dumps(value)}`"
            for part in (schema, *schema.get("anyOf", []))
            for key, value in part.items()
            if key not in SHOWN
        ]
        notes = f"{'Required. ' if required else ''}{schema.get('description', '')} {', '.join(limits)}"
        rows.append(f"| {name} | {_type(schema)} | {' '.join(notes.split())} |")
    return "\n".join(rows) if fields else ""


def _type(schema: Json) -> str:
    match schema:
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return f"[`{name}`](#schema-{name})"
        case {"anyOf": choices} | {"oneOf": choices}:
            return " or ".join(map(_type, choices))
        case {"enum": values}:
            return ", ".join(f"`{json.dumps(value)}`" for value in values)
        case {"prefixItems": items}:
            return f"array of ({', '.join(map(_type, items))})"
        case {"items": dict(item)}:
            return f"array of {_type(item)}"
        case {"additionalProperties": dict(value)}:
            keys = schema.get("propertyNames", {})
            return f"map of {_type(keys) if '$ref' in keys else 'string'} to {_type(value)}"
    return str(schema.get("type", "any"))
