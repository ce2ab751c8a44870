"""From a value to its JSON view and its shape. What cannot be stored is left out, and noted as a fault."""

import contextlib
import hashlib
import math
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from itertools import chain
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace

from rescind._values import equality, records, secrets
from rescind._values.shapes import (
    AS_IS,
    FACTORIES,
    JSON,
    MAPPINGS,
    PATHS,
    SCALARS,
    SEQUENCES,
    SETS,
    Shape,
    Unfit,
    column,
)
from rescind_fence import limits
from rescind_fence.encoding import OMITTED

Encoding = tuple[Any, Shape]

# The limit is on contents, so there is room for the names and small arguments around them.
_ROOM = limits.TOOL_BYTES + limits.ARGUMENTS_BYTES
# msgspec reads no integer of more than 4,300 characters.
_BITS = 14_000
_SURROGATE = re.compile("[\ud800-\udfff]")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_EMPTY = (list, dict, set, tuple, frozenset, bytearray)
_SECRET = Shape("secret")
_SCALARS = {kind: Shape(name) for name, kind in SCALARS.items()} | {memoryview: Shape("bytes")}
# Only these count as generated. A value that can be changed in place may have been.
_FIXED = (str, int, float, PurePath, *SCALARS.values())
_MANY = 256
_CONTAINERS = frozenset((list, tuple, dict))
# Those whose view is what msgspec writes, and is their identity too.
_PLAIN = _CONTAINERS | {str, int, float, bool, type(None), date, datetime, UUID}


class Encoder:
    def __init__(
        self, hide: Collection[str] = (), known: dict[int, str] | None = None, kept_up_to: int = 0
    ) -> None:
        """Text that has one of `hide` in it is left out. `known` has digests of unsupported objects, by id.

        `kept_up_to` is for a tool's values: a part of more bytes than that will be stored as a digest.
        """
        self._hide, self._known, self._kept_up_to = hide, {} if known is None else known, kept_up_to
        self._open: set[int] = set()
        self._room = _ROOM
        # What stands for a part that is left out takes a level, and so may the object around a note.
        self._deepest = limits.NESTING - 2 * bool(kept_up_to)
        self.path: list[object] = []
        self.faults: list[Unfit] = []
        # Digests of what is left out on purpose, and the spellings of the secrets among that.
        self.withheld: list[str] = []
        self.withheld_defaults: list[str] = []
        self.secrets: set[str] = set()
        self.classes: dict[str, list[type]] = {}
        # It has met something of which only a trial can show that it comes back equal.
        self.needs_round_trip = False
        # Within a pydantic model, which shows bytes as text.
        self.in_model = False
        # For arguments that pydantic has validated: the fields that it generated, by their object's id.
        self.generated: Mapping[int, Collection[str]] | None = None

    def encode(self, value: Any) -> Encoding:
        kind = type(value)
        self._room -= len(value) + 1 if kind is str else 1
        if self._room < 0:
            raise TooLarge
        if kind is str:
            if self._hide and secrets.found_in(value, self._hide):
                return {OMITTED: "secret"}, _SECRET
            if value.isascii() or not _SURROGATE.search(value):
                # Marked, or it would be taken for a secret that the first release stored.
                return value, AS_IS if value == secrets.STARS else JSON
            return self.fault("has a lone surrogate", value)
        if value is None or kind is bool:
            return value, JSON
        if kind is int:
            return (value, JSON) if value.bit_length() < _BITS else self.fault("is too long", hex(value))
        if kind is float:
            return (value, JSON) if math.isfinite(value) else self.fault(f"is {value}", str(value))
        if id(value) in self._open:
            return self.fault("contains itself", "")
        if len(self.path) >= self._deepest and kind not in _SCALARS:
            return self.fault(
                f"is nested too deeply; the limit is {limits.NESTING} levels", _flattened(value)
            )
        self._open.add(id(value))
        depth = len(self.path)
        try:
            return self._compound(value)
        except Exception as error:
            del self.path[depth:]
            return self.fault(f"could not be read: {type(error).__name__}", kind.__name__)
        finally:
            self._open.discard(id(value))

    def at(self, place: object, value: Any) -> Encoding:
        self.path.append(place)
        encoded = self.encode(value)
        self.path.pop()
        return encoded

    def key(self, key: Any) -> tuple[str, Shape]:
        view, shape = self.at("(a key)", key)
        if isinstance(view, str):
            return view, shape
        return repr(view) if type(view) is float else limits.canonical(view), Shape("key", "", (shape,))

    def fault(self, reason: str, content: str) -> Encoding:
        self.faults.append(Unfit(reason, self.path))
        return {OMITTED: reason, "sha256": _digest(content)}, Shape("unsupported", reason)

    def withhold(self, place: object, content: Any) -> None:
        inner = Encoder(known=self._known)
        view = inner.encode(content)[0]
        self.withheld.append(limits.digest([*map(str, self.path), place], view, inner.all_withheld))
        self.secrets |= inner.secrets

    def not_given(self, since: int, *, default: bool, generated: bool) -> None:
        """A secret that the caller did not choose must not make its call another one."""
        if default and not generated:
            self.withheld_defaults += self.withheld[since:]
        if default or generated:
            del self.withheld[since:]

    @property
    def all_withheld(self) -> list[str]:
        return sorted(self.withheld + self.withheld_defaults)

    @property
    def _by_pydantic(self) -> bool:
        return self.in_model or self.generated is not None

    def name_of(self, value: Any) -> str:
        kinds = self.classes.setdefault(name := type(value).__name__, [])
        if type(value) not in kinds:
            kinds.append(type(value))
        return name

    def _compound(self, value: Any) -> Encoding:
        kind = type(value)
        if kind in _SCALARS or isinstance(value, UUID):
            return self._scalar(value)
        if kind in PATHS.values():
            view, shape = self.encode(str(value))
            return view, Shape(kind.__name__) if isinstance(view, str) else shape
        if isinstance(value, Enum):
            view, shape = self.encode(value.value)
            # One that equals its value can come back as that, where no annotation names its class.
            stands_in = ("value",) if isinstance(value, str | int) else ()
            return view, Shape("enum", self.name_of(value), (shape,), fields=stands_in)
        if secrets.is_secret(value):
            self.withhold("", content := value.get_secret_value())
            self.secrets |= secrets.spellings(content)
            return {OMITTED: "secret"}, _SECRET
        if layout := records.layout(kind):
            return _encode_object(self, value, layout)
        if self._kept_up_to and (table := _large_table(value, self._kept_up_to)):
            self._spend(len(table))
            return msgspec.json.decode(table), JSON
        if isinstance(value, dict):
            return self._mapping(value)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._sequence(value)
        if hasattr(kind, "model_dump"):
            self.needs_round_trip = True
            return self.encode(value.model_dump(mode="json"))[0], Shape("parsed", self.name_of(value))
        if self._by_pydantic and (text := _as_pydantic_writes(value)) is not None:
            self.needs_round_trip = True
            return self.encode(text)[0], Shape("parsed")
        if id(value) not in self._known:
            self._known[id(value)] = _digest(_description(value))
        once = "an iterator" if isinstance(value, Iterator) else "not supported"
        return self.fault(f"is of type {kind.__name__}, which is {once}", self._known[id(value)])

    def _scalar(self, value: Any) -> Encoding:
        shape = _SCALARS.get(type(value)) or _SCALARS[UUID]
        if isinstance(value, bytes | bytearray):
            self._spend(len(value))
            if self._hide and secrets.found_in(value.decode(errors="replace"), self._hide):
                return {OMITTED: "secret"}, _SECRET
            with contextlib.suppress(UnicodeDecodeError):
                if self.in_model and type(value) is bytes:
                    return value.decode(), Shape("utf8")
        if isinstance(value, datetime | time) and value.tzinfo not in (None, UTC):
            self.needs_round_trip = True
            if isinstance(value, datetime) and isinstance(value.tzinfo, ZoneInfo):
                shape = Shape("datetime", value.tzinfo.key or "")
        if isinstance(value, datetime | time) and value.fold:
            shape = replace(shape, fold=1)
        if self._by_pydantic and isinstance(value, timedelta):
            return _as_pydantic_writes(value), shape
        return msgspec.to_builtins(value), shape

    def _sequence(self, value: Collection[Any]) -> Encoding:
        kind = next(name for name, builtin in SEQUENCES.items() if isinstance(value, builtin))
        if kind in SETS:
            found = sorted(
                ((self.at("*", item), item) for item in value), key=lambda x: limits.canonical(x[0][0])
            )
            with contextlib.suppress(Exception):
                found = sorted(found, key=lambda pair: pair[1])
            items = [encoded for encoded, _ in found]
        else:
            items = [self.at(index, item) for index, item in enumerate(value)]
        views, parts = [view for view, _ in items], column([shape for _, shape in items])
        if hasattr(value, "_fields"):
            return views, Shape("namedtuple", self.name_of(value), parts)
        self.needs_round_trip |= type(value) is not SEQUENCES[kind]
        maxlen = value.maxlen if isinstance(value, deque) else None
        return views, JSON if kind == "list" and not parts else Shape(kind, parts=parts, maxlen=maxlen)

    def _mapping(self, value: Mapping[Any, Any]) -> Encoding:
        view, keys, parts = {}, [], []
        for key, part in value.items():
            text, shape = self.key(key)
            if text in view:
                pairs = [self.at("*", pair)[0] for pair in value.items()]
                return self.fault(
                    f"has two keys that are both written as {text[:40]!r}", limits.canonical(pairs)
                )
            keys.append(shape)
            view[text], shape = self.at(text, part)
            parts.append(shape)
        kind = type(value).__name__ if type(value) in MAPPINGS.values() else "dict"
        factory = getattr(value, "default_factory", None) if kind == "defaultdict" else None
        name = next((name for name, each in FACTORIES.items() if each is factory), "")
        self.needs_round_trip |= type(value) is not MAPPINGS[kind] or (factory is not None and not name)
        shape = Shape(kind, name, column(parts), column(keys))
        return view, shape if shape.parts or shape.keys or kind != "dict" else JSON

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLarge


class TooLarge(BaseException):
    """Passes the handlers that leave out a part which cannot be read."""


def _as_pydantic_writes(value: Any) -> str | None:
    """A URL, a path, an address or the like."""
    if isinstance(value, PurePath):
        return str(value)
    with contextlib.suppress(Exception):
        if not isinstance(value, Iterator):
            text = sys.modules["pydantic_core"].to_jsonable_python(value)
            return text if isinstance(text, str) else None
    return None


def _flattened(value: Any) -> str:
    """Tells apart values that are too deep to be walked by recursion."""
    seen, pending, texts = set(), [value], []
    while pending:
        if not isinstance(each := pending.pop(), dict | list | tuple):
            texts.append(_description(each))
        elif id(each) not in seen:
            seen.add(id(each))
            texts.append(f"{len(each)}")
            pending += (*each, *each.values()) if isinstance(each, dict) else each
    return "\0".join(texts)


def _description(value: Any) -> str:
    """The same in every process, as far as an object of an unknown class allows."""
    shown: Iterable[Any] = ()
    with contextlib.suppress(Exception):
        shown = [(name, each) for name, each in vars(value).items() if isinstance(each, str | int | float)]
    with contextlib.suppress(Exception):
        return _ADDRESS.sub("", f"{type(value).__name__} {value!r} {shown}")
    return type(value).__name__


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode(errors="surrogatepass")).hexdigest()


def _encode_object(encoder: Encoder, record: Any, layout: records.Layout) -> Encoding:
    """Field by field. Its view is what its own library would write, less its secrets."""
    kind, values = type(record), records.values_of(record)
    is_model, declared, config = layout.is_model, layout.by_name, layout.config
    given = record.model_fields_set if is_model else values
    made = (encoder.generated or {}).get(id(record), ())
    view = dict(layout.tag)
    shapes: dict[str, Shape] = {}
    unset: list[str] = []
    defaults: list[str] = []
    generated: list[str] = []
    faults, outer = len(encoder.faults), encoder.in_model
    encoder.in_model |= is_model
    encoder.needs_round_trip |= bool(records.other_state(record)) or not declared.keys() <= values.keys()
    for name, value in values.items():
        field = declared.get(name) or records.Field(name, name)
        if (key := field.key) is None or value is msgspec.UNSET:
            encoder.needs_round_trip = True
            if name in given and not equality.same(field.default, value):
                encoder.withhold(name, value)
        elif not (config and config.omit_defaults and _omitted(field, value)):
            withheld = len(encoder.withheld)
            view[key], shapes[key] = encoder.at(name, value)
            if not (chosen := name in given):
                unset.append(key)
            if at_default := _at_default(field, value, view[key], shapes[key], chosen):
                defaults.append(key)
            if fresh := name in made or (
                not chosen and field.factory is not None and isinstance(value, _FIXED)
            ):
                generated.append(key)
            if len(encoder.withheld) > withheld:
                encoder.not_given(withheld, default=at_default, generated=fresh)
    encoder.in_model = outer

    name = encoder.name_of(record)
    if config and config.array_like and not _conceals(shapes.values()):
        encoder.needs_round_trip = True
        return list(view.values()), Shape("parsed", name)
    if is_model and (dumped := _dump(encoder, record, faults)) is not records.MISSING:
        computed = [*kind.model_computed_fields]
        by_field = isinstance(dumped, dict) and view.keys() <= dumped.keys() and "root" not in declared
        if by_field:
            _follow(encoder, dumped, view, shapes, faults)
        # What it writes of its own accord may be made from a secret.
        if not (_conceals(shapes.values()) or _hides_a_secret(record, declared)):
            if not by_field or len(dumped) > len(view) + len(computed):
                encoder.needs_round_trip = True
                del encoder.faults[faults:]
                dumped = _settled(dumped, shapes.get("root", JSON))
                own = Shape("object", defaults=tuple(defaults), generated=tuple(generated))
                return dumped, Shape("parsed", name, column([_beneath(dumped, view, shapes, own)]))
            generated += [key for key in dumped if key not in view]
            view = {key: view.get(key, part) for key, part in dumped.items()}
    shaped = {key: shape for key, shape in shapes.items() if shape is not JSON}
    lists = tuple(shaped), tuple(unset), tuple(defaults), tuple(generated)
    return view, Shape("object", name, column([*shaped.values()]), (), *lists)


def _dump(encoder: Encoder, model: Any, faults: int) -> Any:
    # Dumping would use up an iterator, and would write NaN or a cycle in a way that hides it.
    if all(fault.reason.endswith("not supported") for fault in encoder.faults[faults:]):
        with contextlib.suppress(Exception):
            return msgspec.json.decode(msgspec.json.encode(model.model_dump(mode="json", warnings=False)))
    return records.MISSING


def _follow(
    encoder: Encoder, dumped: dict[str, Any], view: dict[str, Any], shapes: dict[str, Shape], faults: int
) -> None:
    """Where pydantic writes a field in another way, as for a URL or a custom serializer, its way counts."""
    for key, shape in shapes.items():
        if not _conceals([shape]):
            try:
                equality.align(dumped[key], view[key], shape)
            except Unfit:
                view[key], shapes[key] = _settled(dumped[key], shape), Shape("parsed")
                encoder.needs_round_trip = True
    if not any(each.kind == "unsupported" for shape in set(shapes.values()) for each in shape.within()):
        del encoder.faults[faults:]


def _beneath(dumped: Any, view: dict[str, Any], shapes: dict[str, Shape], own: Shape) -> Shape:
    """What is known of a view that a model wrote in its own way, so that its identity has no generated id."""
    if [*view] == ["root"]:
        return shapes["root"] if dumped == view["root"] else JSON
    if not isinstance(dumped, dict):
        return JSON
    alike = {key: shape for key, shape in shapes.items() if key in dumped and dumped[key] == view[key]}
    return msgspec.structs.replace(own, parts=column([*alike.values()]), fields=tuple(alike))


def _settled(dumped: Any, shape: Shape) -> Any:
    """pydantic writes a set in an order that differs between processes."""
    return sorted(dumped, key=limits.canonical) if shape.kind in SETS and isinstance(dumped, list) else dumped


def _conceals(shapes: Collection[Shape]) -> bool:
    return any(each.kind == "secret" for shape in shapes if shape is not JSON for each in shape.within())


def _hides_a_secret(model: Any, declared: Mapping[str, records.Field]) -> bool:
    """In an excluded field or a private attribute."""
    excluded = [vars(model).get(name) for name, field in declared.items() if field.key is None]
    with contextlib.suppress(RecursionError):
        return any(True for _ in secrets.contents([excluded, records.other_state(model)]))
    return False


def _omitted(field: records.Field, value: Any) -> bool:
    """msgspec's rule for `omit_defaults`."""
    return value is field.default or (field.factory is type(value) and type(value) in _EMPTY and not value)


def _at_default(field: records.Field, value: Any, view: Any, shape: Shape, given: bool) -> bool:
    if field.factory is None:
        return field.default is not records.MISSING and is_default(value, field.default)
    # The factory is not called, since it may count or take the time.
    return (field.factory is type(value) or not given) and equality.identity(view, shape) in ({}, [])


def is_default(value: Any, default: Any) -> bool:
    if type(value) is type(default) is str:
        return value == default
    numbers = {type(value), type(default)} <= {int, float}
    return bool(value == default) if numbers else equality.same(default, value)


def _large_table(value: Any, over: int) -> bytes | None:
    """A long table of plain values, if it has more bytes than `over`. That needs no shape, nor a walk."""
    if type(value) in _CONTAINERS and len(value) > _MANY:
        with contextlib.suppress(Exception):
            # First, since this refuses a cycle.
            text = msgspec.json.encode(value)
            return text if len(text) > over and _is_plain(value) else None
    return None


def _is_plain(value: Any) -> bool:
    level = [value]
    while level:
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        if float in kinds and not all(math.isfinite(each) for each in level if type(each) is float):
            return False
        inner = [each for each in level if type(each) in _CONTAINERS] if kinds & _CONTAINERS else []
        keys = chain.from_iterable(each for each in inner if type(each) is dict)
        if dict in kinds and not set(map(type, keys)) <= {str}:
            return False
        level = [*chain.from_iterable(each.values() if type(each) is dict else each for each in inner)]
    return True
