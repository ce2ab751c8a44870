"""The arguments of one call: as they are stored, and what makes another call the same one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from rescind._values import equality, first_release, generated, large, stored
from rescind._values.annotations import Options
from rescind._values.encoding import Encoder, is_default
from rescind._values.shapes import JSON, Shape, Unfit, column
from rescind._values.stored import Encoded
from rescind._values.validated import Validated
from rescind_fence import encoding, limits

# Marks an argument that has no shape of its own, by its name.
Pin = Callable[[str, Encoded], Encoded]
_SPELLINGS = 12


class Arguments:
    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any], pin: Pin, *, of_tool: bool = False
    ) -> None:
        """A tool's may be of any type and up to 16 MiB. Others raise `Invalid` unless JSON holds them."""
        self.values, self._of_tool, self._declared = values, of_tool, defaults
        self._validated: Validated | None = None
        self._generated: tuple[str, ...] = ()
        if isinstance(values, Validated):
            self.values, self._validated = dict(values), values
            self._declared, self._generated = values.defaults, tuple(values.generated)
        self._unsupported: dict[int, str] = {}
        encoder, parts, self.defaults = self._encode()
        self._parts = parts
        self._faulty, self._withheld = bool(encoder.faults), encoder.all_withheld
        # Digests of what is left out on purpose: what the caller chose, or failing that, the defaults.
        self.given_secrets = limits.digest(sorted(encoder.withheld)) if encoder.withheld else ""
        self.secrets = self.given_secrets or (limits.digest(self._withheld) if self._withheld else "")
        # The texts to keep out of whatever is recorded.
        self.secret_texts = encoder.secrets
        self.encoded = _joined({name: pin(name, part) for name, part in parts.items()})
        if of_tool:
            self.encoded = large.fitted(self.encoded, limits.ARGUMENTS_BYTES, by_name=True)

    @property
    def identity(self) -> Any:
        return equality.identity(self.encoded.view, self._shape)

    @property
    def spellings(self) -> list[Any]:
        """Other forms than the identity, under which the first release may have keyed this call."""
        forms: dict[str, Any] = {limits.canonical(self.identity): None}
        for form in self._former_spellings():
            forms.setdefault(limits.canonical(form), form)
            if len(forms) > _SPELLINGS:
                break
        return [form for text, form in forms.items() if form and len(text) <= limits.ARGUMENTS_BYTES]

    @property
    def without_generated(self) -> str:
        """A digest that calls share if they differ in generated values alone. Empty if there are none."""
        if not (self._generated or generated.any_in(self.encoded.shape)):
            return ""
        return limits.digest(generated.left_out(self.encoded.view, self._shape))

    def queued(
        self, identify: Callable[[Any], str] = limits.digest, *, cleans_up: bool = False
    ) -> dict[str, Any]:
        """The stored form for a task or a clean-up, whose repeats the control plane has to recognise."""
        view, note, identity = self.encoded.view, self.encoded.note, self.identity
        if cleans_up and generated.any_in(self.encoded.shape):
            # A clean-up with another generated name may be for another resource.
            identity = equality.identity(view, Shape("object", defaults=self.defaults))
        if limits.canonical(identity) != limits.canonical(view):
            note = (note or {}) | {"identity": identify(identity), "defaults": list(self.defaults)}
        joined: dict[str, Any] = encoding.join(view, note)
        return joined

    def recognise(self, recorded: dict[str, Any]) -> Encoded | None:
        """The arguments that the ledger has, if they are this call's in another spelling."""
        try:
            return Encoded(equality.align(recorded, self.encoded.view, self._shape), self.encoded.shape)
        except Unfit:
            same = limits.canonical(recorded) in map(limits.canonical, self._former_spellings())
            return Encoded(recorded) if same else None

    def generated_otherwise(self, recorded: Encoded) -> dict[str, Any]:
        """Those that had another id or the like when they were recorded, with that. Raises `Unfit`."""
        if not generated.any_in(self._shape):
            return {}
        return generated.recorded_fields(self.values, self.encoded.view, self._shape, recorded.view)

    def require_complete(self, what: str) -> None:
        """For arguments that another process will read, by annotations that are not known here."""
        for name, part in self._parts.items():
            try:
                stored.require_complete(part.shape, part.view)
            except Unfit as unfit:
                raise unfit.under(name).invalid(what) from None

    def require_unchanged(self) -> None:
        encoder, now, _ = self._encode()
        for name in self._parts | now:
            if self._parts.get(name) != now.get(name):
                raise Unfit("was changed after it was admitted", [name])
        if encoder.all_withheld != self._withheld:
            raise Unfit("has a secret that was changed after it was admitted")

    @property
    def _shape(self) -> Shape:
        shape = self.encoded.shape
        kind = "object" if shape is JSON else shape.kind
        return replace(shape, kind=kind, defaults=self.defaults, generated=self._generated)

    def _former_spellings(self) -> Iterator[dict[str, Any]]:
        if any(each.kind == "large" for each in self.encoded.shape.within()):
            return
        if self._validated is not None:
            view = self._validated.first_release
        elif self._faulty:
            return
        elif all(part.shape is JSON for part in self._parts.values()):
            view = self.encoded.view
        else:
            view = first_release.spelling(dict(self.values))
        if view is not None:
            yield from first_release.with_fewer_defaults(view, self._shape)

    def _encode(self) -> tuple[Encoder, dict[str, Encoded], tuple[str, ...]]:
        encoder = Encoder((), self._unsupported, limits.ARGUMENTS_BYTES if self._of_tool else 0)
        encoder.generated = None if self._validated is None else self._validated.generated_fields
        parts: dict[str, Encoded] = {}
        defaults: list[str] = []
        for key, value in self.values.items():
            name = encoder.key(key)[0]
            while name in parts:
                name += "'"
            encoder.path, withheld = [name], len(encoder.withheld)
            parts[name] = stored.encode(encoder, value, "the arguments", strict=not self._of_tool)
            defaults += [name] * (at_default := self._is_default(name, value, parts[name]))
            encoder.not_given(withheld, default=at_default, generated=name in self._generated)
        return encoder, parts, tuple(defaults)

    def _is_default(self, name: str, value: Any, part: Encoded) -> bool:
        if name not in self._declared:
            return False
        # A schema has a default as JSON.
        forms = (value, part.view) if self._validated is not None else (value,)
        return any(is_default(form, self._declared[name]) for form in forms)


def parts_of(arguments: Encoded) -> dict[str, Encoded]:
    view, shape = arguments.view, arguments.shape
    if shape.kind not in ("json", "object") or not isinstance(view, dict):
        raise Unfit(shape.name or "is too large to be stored")
    named = shape.by_field()
    return {name: Encoded(part, named.get(name, JSON)) for name, part in view.items()}


def load(name: str, part: Encoded, among: Options, *, as_dicts: bool = False, lossless: bool = False) -> Any:
    try:
        return stored.load(part, among, as_dicts=as_dicts, lossless=lossless)
    except Unfit as unfit:
        raise unfit.under(name) from None


def identities(queued: dict[str, Any]) -> list[Any]:
    """A task call's identity, and then the forms that the first release may have made its id from."""
    view, note = encoding.split(queued)
    shape, defaults = Encoded.read(view, note).shape, encoding.defaults(queued)
    forms = [equality.identity(view, replace(shape, kind="object", defaults=defaults))]
    # Earlier code lacked the last few optional parameters.
    for kept in range(len(defaults), -1, -1):
        forms.append({name: part for name, part in view.items() if name not in defaults[kept:]})
    return [*{limits.canonical(form): form for form in forms}.values()]


def _joined(parts: Mapping[str, Encoded]) -> Encoded:
    view = {name: part.view for name, part in parts.items()}
    shaped = {name: part.shape for name, part in parts.items() if part.shape is not JSON}
    return Encoded(
        view, Shape("object", "", column([*shaped.values()]), (), tuple(shaped)) if shaped else JSON
    )
