"""Reading bare JSON as an annotation says: what a person submitted, or the first release stored."""

import contextlib
import sys
from typing import Any

import msgspec

from rescind._values import annotations, records, secrets
from rescind._values.encoding import Encoder
from rescind._values.shapes import Unfit

_EXACT = (str, int, float, bool, type(None))


class Misfit(Unfit):
    """The JSON is not of the type."""


def parse(view: Any, annotation: Any, *, lax: bool = False) -> Any:
    """With `lax`, "5" is an int."""
    if annotation is Any or (annotation is type(view) and annotation in _EXACT):
        return view
    try:
        value = _convert(view, annotation, lax)
    except msgspec.ValidationError as error:
        raise Misfit(f"is not of its declared type: {str(error)[:200]}") from None
    except Exception as error:
        raise Misfit(f"cannot be checked against its declared type: {str(error)[:200]}") from None
    if any(content in (secrets.STARS, secrets.STARS.encode()) for content in secrets.contents(value)):
        raise Unfit("has a secret, of which only stars were stored")
    return value


def parse_any(view: Any, among: annotations.Options, *, lax: bool = False) -> Any:
    """As the option that keeps the most of it."""
    if annotations.allows_anything(among) or (type(view) in _EXACT and type(view) in among):
        return view
    fitting, misfit = [], Misfit("is not of its declared type")
    for option in among:
        try:
            fitting.append(parse(view, option, lax=lax))
        except Misfit as error:
            misfit = error if len(among) == 1 else misfit
    if not fitting:
        raise misfit
    exact = (each for each in fitting if len(fitting) == 1 or Encoder().encode(each)[0] == view)
    return next(exact, fitting[0])


def _convert(view: Any, annotation: Any, lax: bool) -> Any:
    try:
        return msgspec.convert(view, annotation, dec_hook=_load, str_keys=True, strict=not lax)
    except TypeError:
        # msgspec takes no union whose members look alike in JSON.
        among = annotations.options(annotation)
        if len(among) == 1 and annotations.class_of(among[0]) is list and isinstance(view, list):
            return [parse_any(item, annotations.of_item(among, 0), lax=lax) for item in view]
        if len(among) == 1:
            return _by_pydantic(annotation, view)
    try:
        return parse_any(view, among, lax=lax)
    except Misfit:
        raise msgspec.ValidationError(f"Expected `{annotation}`") from None


def _load(kind: Any, view: Any) -> Any:
    if not records.is_model(kind):
        return kind.model_validate(view) if hasattr(kind, "model_validate") else _by_pydantic(kind, view)
    if isinstance(view, dict):
        names = {field.key: field.name for field in records.fields_of(kind) or ()}
        named = {
            names.get(key, key): part for key, part in view.items() if key not in kind.model_computed_fields
        }
    text = msgspec.json.encode(named if isinstance(view, dict) else view)
    # By name alone if that accounts for all of it, since one field's alias may be another's name.
    with contextlib.suppress(Exception):
        model = kind.model_validate_json(text, by_name=True, by_alias=False)
        if model.model_dump(mode="json", warnings=False) == view:
            return model
    try:
        return kind.model_validate_json(text, by_name=True, by_alias=True)
    except ValueError as error:
        raise ValueError(_without_input(error)) from None


def _by_pydantic(annotation: Any, view: Any) -> Any:
    """For its own types, such as URLs, if the program uses it at all."""
    with contextlib.suppress(KeyError, TypeError, NameError, RuntimeError):
        try:
            adapter = sys.modules["pydantic"].TypeAdapter(annotation)
            return adapter.validate_json(msgspec.json.encode(view), by_name=True, by_alias=True)
        except ValueError as error:
            raise msgspec.ValidationError(_without_input(error)) from None
    raise LookupError(f"{annotation!r} is not defined at run time, or cannot be made from JSON")


def _without_input(error: Any) -> str:
    """pydantic's own text quotes the input, which may be a secret."""
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'it'}: {each['msg']}" for each in error.errors())
