"""Encoding one value for the ledger, and loading one that is stored there."""

import contextlib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from rescind._values import annotations, equality, records, secrets
from rescind._values.annotations import Options
from rescind._values.decoding import Decoder
from rescind._values.encoding import Encoder, TooLarge
from rescind._values.parsing import Misfit, parse_any
from rescind._values.shapes import AS_IS, GIVEN, JSON, OMISSIONS, Shape, Unfit, from_note, to_note
from rescind_fence import encoding, limits
from rescind_fence.errors import Invalid

_CLASSES = ("object", "parsed", "enum", "namedtuple")


class Encoded(Struct, frozen=True):
    view: Any
    shape: Shape = JSON

    @classmethod
    def read(cls, view: Any, note: Any) -> "Encoded":
        try:
            return cls(view, from_note(note))
        except Unfit as unfit:
            return cls(view, Shape("unsupported", unfit.reason))

    @classmethod
    def of_stored(cls, stored: Any) -> "Encoded":
        return cls.read(*encoding.split(stored))

    @property
    def note(self) -> dict[str, Any] | None:
        return to_note(self.shape)

    @property
    def stored(self) -> Any:
        return encoding.join(self.view, self.note)

    @property
    def digest(self) -> str:
        """Differs for mappings in another order. Where all are sorted, it is what the first release made."""
        order = equality.orders(self.view, self.shape)
        return limits.digest(self.view, order) if order else limits.digest(self.view)


def encode(encoder: Encoder, value: Any, what: str, *, strict: bool = True) -> Encoded:
    """With `strict`, raises `Invalid` for what JSON cannot hold. The shape says if it cannot come back."""
    encoder.needs_round_trip = False
    try:
        view, shape = encoder.encode(value)
    except TooLarge:
        raise Invalid(f"{what}: too large; the limit is {limits.TOOL_BYTES // limits.KIB**2} MiB") from None
    if strict and encoder.faults:
        raise encoder.faults[0].invalid(what, "cannot be stored as JSON")
    if encoder.needs_round_trip and not any(each.kind in OMISSIONS for each in shape.within()):
        try:
            equality.require_same(value, Decoder(classes=encoder.classes).decode(_copy(view), shape, ()))
        except Unfit as unfit:
            shape = Shape("inexact", f"has a part that is not stored exactly: {unfit.text}", (shape,))
    return Encoded(view, shape)


def pinned(encoded: Encoded, among: Options) -> Encoded:
    """Plain JSON that its annotation would turn into something else is marked to stay as it is."""
    if encoded.shape is not JSON or type(encoded.view) in among or Any in among:
        return encoded
    try:
        unchanged = equality.same(encoded.view, parse_any(encoded.view, among))
    except Unfit:
        unchanged = False
    return encoded if unchanged else Encoded(encoded.view, AS_IS)


def open_to_annotation(encoded: Encoded) -> Encoded:
    """Made of builtin types by someone who does not know the annotation, which will have the last word."""
    if encoded.shape is JSON or any(each.kind in _CLASSES for each in encoded.shape.within()):
        return encoded
    return Encoded(encoded.view, Shape(GIVEN.kind, parts=(encoded.shape,)))


def load(encoded: Encoded, among: Options, *, as_dicts: bool = False, lossless: bool = False) -> Any:
    """Load a stored value, and raise `Unfit` rather than give one that differs from what was stored.

    JSON with no note is read as annotated, or else left as it is. With `lossless`, that must lose nothing.
    """
    view, shape = _copy(encoded.view), encoded.shape
    if shape.kind == GIVEN.kind:
        return _as_given(view, shape, among)
    if shape != JSON:
        value = Decoder(as_dicts=as_dicts).decode(view, shape, among)
        if not as_dicts and any(each.kind in _CLASSES for each in shape.within()):
            _require_whole(value, encoded.view)
        return value
    if lossless and f'"{secrets.STARS}"' in limits.canonical(view):
        raise Unfit("has a secret, of which only stars were stored")
    try:
        value = parse_any(view, among)
    except Misfit:
        if lossless and isinstance(view, dict | list) and _names_a_class(among):
            raise
        return view
    if lossless and value is not view:
        _require_whole(value, encoded.view)
    return value


def accept(encoded: Encoded, among: Options) -> Any:
    """From a process that is not trusted: of the declared type, and passed by its validators."""
    decoder = Decoder(checked=True)
    if encoded.shape in (JSON, AS_IS, GIVEN):
        return decoder.decode(encoded.view, JSON, among)
    _require_whole(value := decoder.decode(_copy(encoded.view), encoded.shape, among), encoded.view)
    return value


def require_return(value: Any, encoded: Encoded, among: Options) -> None:
    if encoded.shape not in (JSON, AS_IS):
        equality.require_same(value, load(encoded, among))


def require_complete(shape: Shape, view: Any) -> None:
    """For a value whose reader names the classes: nothing of it is left out."""
    if shape.kind == "inexact":
        raise Unfit(shape.name)
    if any(each.kind in OMISSIONS for each in shape.within()):
        Decoder(as_dicts=True).decode(view, shape, (Any,))


def plain(what: str, value: object) -> Any:
    """A copy made of JSON's types, for what is JSON by contract, such as an intent's parameters."""
    encoded = encode(encoder := Encoder(), value, what)
    if encoder.secrets or any(each.kind == "secret" for each in encoded.shape.within()):
        place = next(encoding.omissions(encoded.view), ())
        raise Unfit("is a secret, which is never stored", place).invalid(what, "cannot be stored as JSON")
    return encoded.view


def secrets_in(value: object) -> set[str]:
    encode(encoder := Encoder(), value, "the arguments", strict=False)
    return encoder.secrets


def digest_of(what: str, value: object) -> str:
    digest = encode(encoder := Encoder(), value, what).digest
    return limits.digest(digest, encoder.all_withheld) if encoder.all_withheld else digest


def dump(what: str, value: object, annotation: Any = None, hide: Collection[str] = ()) -> Encoded:
    """For a value that has to come back: by this annotation, or without one, by its reader's."""
    encoded = encode(Encoder(hide), value, what)
    try:
        if annotation is None:
            require_complete(encoded.shape, encoded.view)
            return encoded
        require_return(value, encoded, among := annotations.options(annotation))
    except Unfit as unfit:
        raise unfit.invalid(what) from None
    return pinned(encoded, among)


def restore(what: str, encoded: Encoded, annotation: Any = None) -> Any:
    """Without an annotation, an object comes back as a dict of its fields."""
    try:
        return load(encoded, annotations.options(annotation or Any), as_dicts=annotation is None)
    except Unfit as unfit:
        raise unfit.invalid(what) from None


def _as_given(view: Any, shape: Shape, among: Options) -> Any:
    with contextlib.suppress(Unfit):
        return accept(Encoded(view, shape.part(0)), among)
    for lax in (False, True):
        with contextlib.suppress(Misfit):
            return parse_any(view, among, lax=lax)
    return Decoder().decode(view, shape.part(0), among)


def _require_whole(value: Any, view: Any) -> None:
    """Its class may have changed since, or may read its own JSON as something else."""
    equality.align(view, *Encoder().encode(value), grown=True)


def _names_a_class(among: Options) -> bool:
    inner = [annotations.options(*getattr(option, "__args__", ())) for option in among]
    own = any(records.fields_of(kind) is not None for kind in map(annotations.class_of, among) if kind)
    return own or any(map(_names_a_class, filter(None, inner)))


def _copy(view: Any) -> Any:
    """What is handed out may be changed, and the view must stay as it was stored."""
    return msgspec.json.decode(msgspec.json.encode(view)) if isinstance(view, dict | list) else view
