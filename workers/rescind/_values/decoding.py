"""From a view back to its value. The shape says what each part was, and annotations say of which class."""

import contextlib
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from rescind._values import annotations, equality, records, shapes
from rescind._values.annotations import Options, class_of
from rescind._values.parsing import Misfit, parse, parse_any

_LEFT_OUT = {"secret": "is a secret, which is never stored", "large": "is too large to be stored"}
# pydantic writes 365 days as a year, which msgspec does not read.
_YEARS = re.compile(r"(\d+)Y(?:(\d+)D)?")
_ANY: Options = (Any,)
_BUILTINS = {**shapes.SCALARS, **shapes.PATHS, **shapes.SEQUENCES, **shapes.MAPPINGS, "utf8": bytes}


class Decoder:
    def __init__(
        self,
        *,
        as_dicts: bool = False,
        checked: bool = False,
        classes: Mapping[str, Sequence[type]] | None = None,
    ) -> None:
        """`as_dicts` gives an object whose class is not named as a dict. `checked` is for an untrusted shape:
        each part must be of its declared type, and pass its validators. `classes` stand in for annotations.
        """
        self._as_dicts, self._checked, self._classes = as_dicts, checked, classes or {}

    def decode(self, view: Any, shape: shapes.Shape, among: Options) -> Any:
        try:
            return self._decode(view, shape, among)
        except shapes.Unfit:
            raise
        except Exception as error:
            raise shapes.Unfit(f"could not be rebuilt: {type(error).__name__}") from None

    def _decode(self, view: Any, shape: shapes.Shape, among: Options) -> Any:
        kind = shape.kind
        if shape in (shapes.JSON, shapes.AS_IS, shapes.GIVEN):
            return parse_any(view, among) if self._checked else view
        if kind == "key":
            return self._decode(msgspec.json.decode(view), shape.part(0), among)
        if kind == "parsed" and not shape.name:
            return view if self._as_dicts and annotations.allows_anything(among) else parse_any(view, among)
        if kind in ("object", "enum", "namedtuple", "parsed"):
            return self._instance(view, shape, among)
        if kind == "inexact" and self._as_dicts and annotations.allows_anything(among):
            return self._decode(view, shape.part(0), among)
        if (builtin := _BUILTINS.get(kind)) is None:
            raise shapes.Unfit(_LEFT_OUT.get(kind) or shape.name or f"has the unknown shape {kind!r}")
        if self._checked and not any(_admits(option, builtin, view) for option in among):
            raise shapes.Unfit(f"is not of its declared type: it is of type {builtin.__name__}")
        if kind in shapes.SEQUENCES:
            items = self._items(view, shape, among)
            return builtin(items, shape.maxlen) if kind == "deque" else builtin(items)
        if kind in shapes.MAPPINGS:
            pairs = dict(self._pairs(view, shape, among))
            return (
                builtin(shapes.FACTORIES.get(shape.name), pairs) if kind == "defaultdict" else builtin(pairs)
            )
        if kind in shapes.PATHS:
            return builtin(view)
        if kind == "timedelta":
            view = _YEARS.sub(lambda found: f"{365 * int(found[1]) + int(found[2] or 0)}D", view)
        value = view.encode() if kind == "utf8" else msgspec.convert(view, builtin)
        value = value.astimezone(ZoneInfo(shape.name)) if shape.name else value
        return value.replace(fold=1) if shape.fold else value

    def _at(self, place: object, view: Any, shape: shapes.Shape, among: Options) -> Any:
        try:
            return self.decode(view, shape, among)
        except shapes.Unfit as unfit:
            raise unfit.under(place) from None

    def _items(self, view: list[Any], shape: shapes.Shape, among: Options) -> list[Any]:
        if not shape.parts and not self._checked:
            return list(view)
        by_place = any(issubclass(class_of(option) or object, tuple) for option in among)
        each = annotations.of_item(among, 0)
        return [
            self._at(index, item, shape.part(index), annotations.of_item(among, index) if by_place else each)
            for index, item in enumerate(view)
        ]

    def _pairs(self, view: dict[str, Any], shape: shapes.Shape, among: Options) -> Iterator[tuple[Any, Any]]:
        keys = annotations.of_key(among)
        for index, (key, part) in enumerate(view.items()):
            value = self._at(key, part, shape.part(index), annotations.of_value(among, key))
            yield self._at(key, key, shape.key(index), keys), value

    def _instance(self, view: Any, shape: shapes.Shape, among: Options) -> Any:
        failures = []
        for option in self._candidates(shape, among):
            try:
                return self._made(view, shape, option)
            except shapes.Unfit as unfit:
                failures.append(unfit)
        if failures:
            raise failures[0]
        if shape.kind == "enum" and (shape.fields or self._as_dicts):
            return self._decode(view, shape.part(0), among)
        if shape.kind == "namedtuple":
            return self._decode(view, shapes.Shape("tuple", parts=shape.parts), among)
        if not self._as_dicts:
            raise shapes.Unfit(f"is of the class {shape.name}, which no annotation names")
        if shape.kind == "parsed":
            return view
        parts = shape.by_field()
        return {key: self._at(key, part, parts.get(key, shapes.JSON), _ANY) for key, part in view.items()}

    def _candidates(self, shape: shapes.Shape, among: Options) -> Sequence[Any]:
        if self._classes:
            return self._classes.get(shape.name, ())
        found = [(option, kind) for option in among if (kind := class_of(option)) and _is_a(shape.kind, kind)]
        named = [option for option, kind in found if kind.__name__ == shape.name]
        # A class may have been renamed since. An instance of a subclass is another matter.
        return named or [option for option, kind in found if not _has_subclass(kind, shape.name)]

    def _made(self, view: Any, shape: shapes.Shape, option: Any) -> Any:
        kind: Any = class_of(option)
        if shape.kind == "parsed":
            return parse(view, option)
        if shape.kind == "namedtuple":
            return kind(*self._items(view, shape, (option,)))
        if shape.kind == "object":
            return self._record(view, shape, option)
        try:
            return kind(Decoder().decode(view, shape.part(0), _ANY))
        except ValueError:
            raise shapes.Unfit(f"is not a member of {kind.__name__}") from None

    def _record(self, view: dict[str, Any], shape: shapes.Shape, option: Any) -> Any:
        kind: Any = class_of(option)
        fields = records.fields_of(kind) or ()
        names = {field.key: field.name for field in fields}
        values = self._fields(view, shape, option, names)
        if missing := [field.name for field in fields if field.required and field.name not in values]:
            raise shapes.Unfit("is required, and was not stored", missing[:1])
        made = None
        with contextlib.suppress(Exception):
            made = records.construct(kind, values)
        found = {} if made is None else records.values_of(made)
        if made is None or not all(
            name in found and equality.same(values[name], found[name]) for name in values
        ):
            if self._checked:
                raise shapes.Unfit(f"is changed or refused by the validation of {kind.__name__}")
            made = records.assemble(kind, values)
        if records.is_model(kind):
            given = values.keys() - {names.get(key, key) for key in shape.unset}
            object.__setattr__(made, "__pydantic_fields_set__", given)
        return made

    def _fields(
        self, view: dict[str, Any], shape: shapes.Shape, option: Any, names: Mapping[Any, str]
    ) -> dict[str, Any]:
        kind: Any = class_of(option)
        declared, parts, tag = annotations.of_fields(option), shape.by_field(), records.tag_of(kind)
        is_model = records.is_model(kind)
        values, parsed = {}, None
        for key, part in view.items():
            name, inner = names.get(key, key), parts.get(key, shapes.JSON)
            if key not in names and (key in tag or key in shape.generated):
                continue
            if key not in names and not (is_model and kind.model_config.get("extra") == "allow"):
                raise shapes.Unfit(f"is not a field of {kind.__name__}", [key])
            among = annotations.options(declared.get(name, Any))
            if self._checked and not is_model and annotations.is_constrained(declared.get(name)):
                parse(part, declared[name])
            if inner.kind == "parsed" and not inner.name:
                with contextlib.suppress(Misfit):
                    parsed = parsed or records.values_of(parse(view, kind))
                values[name] = parsed[name] if parsed else parse_any(part, among)
            else:
                # pydantic checks its own fields, some of whose types only it knows.
                values[name] = (
                    part if is_model and inner is shapes.JSON else self._at(name, part, inner, among)
                )
        return values


def _is_a(shape: str, kind: type) -> bool:
    if shape == "enum":
        return issubclass(kind, Enum)
    if shape == "namedtuple":
        return issubclass(kind, tuple) and hasattr(kind, "_fields")
    return records.fields_of(kind) is not None or (shape == "parsed" and hasattr(kind, "model_validate"))


def _has_subclass(kind: type, name: str) -> bool:
    subclasses: list[type] = type.__subclasses__(kind)
    return any(each.__name__ == name or _has_subclass(each, name) for each in subclasses)


def _admits(option: Any, builtin: type, view: Any) -> bool:
    kind: Any = object if option is Any else class_of(option)
    if hasattr(kind, "__required_keys__"):
        return (
            builtin is dict and kind.__required_keys__ <= view.keys() <= annotations.of_fields(option).keys()
        )
    if kind is tuple and (items := typing.get_args(option)) and items[-1] is not ...:
        return builtin is tuple and len(view) == len(items)
    if hasattr(kind, "__get_pydantic_core_schema__") and not records.is_model(kind):
        # Such as AwareDatetime, whose values are not its instances.
        with contextlib.suppress(Misfit):
            return type(parse(view, option)) is builtin
    return kind is not None and issubclass(builtin, kind)
