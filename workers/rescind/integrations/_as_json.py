"""Validated arguments as JSON, for business keys. The first release keyed every call on this."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python


def as_json(validated: Any, written: Any, schema: Mapping[str, Any], stars: bool) -> Mapping[str, Any]:
    """The same at each replay of what the model has `written`.

    Sets are sorted, and what a default factory made up, such as an id or a time, is left out.
    `schema` tells which those are when `validated` is a plain mapping.
    """
    properties = schema.get("properties", {})
    made_up = [name for name, about in properties.items() if about is True or "default" not in about]
    try:
        dumped = to_jsonable_python(validated, by_alias=False, bytes_mode="base64")
    except (PydanticSerializationError, ValueError):
        dumped = None
    if isinstance(dumped, dict):
        return dict(_steady(validated, dumped, written, stars, made_up))
    return {} if stars else dict(validated)


def _steady(value: Any, dumped: Any, written: Any, stars: bool, made_up: Iterable[str] = ()) -> Any:
    if isinstance(value, Secret | SecretStr | SecretBytes) and not stars:
        return value
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(dumped, list) and isinstance(value, set | frozenset):
        return sorted(dumped, key=json.dumps)
    if isinstance(dumped, list) and isinstance(value, list | tuple) and len(value) == len(dumped):
        given = written if isinstance(written, list) and len(written) == len(value) else [None] * len(value)
        return [_steady(a, b, c, stars) for a, b, c in zip(value, dumped, given, strict=True)]
    if not isinstance(dumped, dict):
        return dumped
    written = written if isinstance(written, Mapping) else dumped
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        unset = {name for name, f in fields if f.default_factory} - value.model_fields_set
        parts = dict(value)
    elif dataclasses.is_dataclass(value):
        parts = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        made = {f.name for f in dataclasses.fields(value) if f.default_factory is not dataclasses.MISSING}
        unset = made - written.keys()
    elif isinstance(value, Mapping) and len(value) == len(dumped):
        parts, unset = dict(zip(dumped, value.values(), strict=True)), set(made_up) - written.keys()
    else:
        return dumped
    return {
        name: _steady(parts.get(name), part, written.get(name), stars)
        for name, part in dumped.items()
        if name not in unset or part in (None, [], {})
    }
