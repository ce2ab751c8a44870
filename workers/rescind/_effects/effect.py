"""Declaring effects. Calling one builds a typed call; only `run.perform` makes it happen."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

import msgspec
from msgspec import Struct

from rescind import _values
from rescind._effects import sentence as sentences
from rescind._effects.declaration import Declared
from rescind._errors import ResultLost
from rescind_fence import encoding, wire
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Finding, WireFinding
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import (
    DEFAULT_TARGET,
    Admission,
    Admit,
    EffectSpec,
    Original,
    Reversibility,
)
from rescind_fence.model.tokens import UNDO

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Looks = TypeVar("Looks", bound=Callable[..., Finding | Awaitable[Finding]])
Acts = TypeVar("Acts", bound=Callable[..., object])


class Operation(Struct, frozen=True):
    """What identifies one attempt at an effect.

    It is the first argument of an effect, and of its probe, seal, abort, state reader and compensation.
    """

    # The intent's id.
    intent: str
    # The key that was given to `perform`.
    key: str
    # Counts from 1. A seal must shut out this attempt and every earlier one.
    attempt: int
    # The version of the intent that the run works under.
    version: int
    # The run's fencing epoch. A target may compare epochs only within one intent and scope.
    epoch: int
    # The scope that the operation is in.
    scope: str
    # The same for every attempt with this key and these arguments. Send it to the target.
    idempotency_key: str
    # What `Pending` was given, once the effect has returned that.
    handle: Any = None
    # The `state` that was given to `perform`. Make the target's write conditional on it.
    state: str | None = None
    # For a compensation: the operation to undo.
    undoes: Original | None = None


class Call(Generic[R_co]):
    """An effect with a copy of its arguments. Nothing happens until it is passed to `Run.perform`."""

    # Why it must not start, though it may be given a recorded result.
    _unfit: _values.Unfit | None = None
    # Whether it can be given other generated values than its own.
    _takes_recorded = True

    def __init__(self, effect: "Effect[..., R_co]", bound: inspect.BoundArguments) -> None:
        self.effect = effect
        self._gated = effect._spec.authority.exceeds(Level.PROPOSE)
        self._given, self._shares = (
            _values.snapshot(bound.arguments) if self._gated else (bound.arguments, False)
        )

    @property
    def bound(self) -> inspect.BoundArguments:
        """The arguments, bound to the effect's parameters. It is a new copy each time."""
        given = _values.snapshot(self._given)[0] if self._gated else self._given
        return inspect.BoundArguments(self.effect._signature, given)

    @functools.cached_property
    def arguments(self) -> _values.Arguments:
        """The arguments in the form in which they are stored. Raises `Invalid` if one cannot be stored."""
        return self.effect._checked(self.effect._parameters.encode(self._given, self.effect._pin))

    @property
    def _secret_texts(self) -> Collection[str]:
        return self.arguments.secret_texts

    def _redact(self, text: str) -> str:
        return _values.redact(text, self._secret_texts)

    def _for_the_ledger(self, finding: Finding) -> WireFinding:
        types = self.effect._parameters.result_types
        return _values.for_the_ledger(finding, types, self._secret_texts, of_tool=self.effect._of_tool)

    def _for_cleanup(self) -> dict[str, Any]:
        """Its arguments, stored for a clean-up that another process may perform."""
        self.effect._parameters.require_return(self.arguments)
        identify = functools.partial(encoding.fingerprint, self.effect.name, self.effect.target)
        return self.arguments.queued(identify, cleans_up=True)

    def _with_sentence(self, request: Admit) -> Admit:
        if (sentence := self.effect._sentence) is None:
            return request
        said = sentences.say(self.effect.name, sentence, self._copied, self._secret_texts)
        return msgspec.structs.replace(request, sentence=said)

    def _copied(self) -> inspect.BoundArguments:
        return self.bound

    def _with_approval_digest(self, request: Admit) -> Admit:
        """Add a digest by which the gate finds the approval of this call with other generated values."""
        digest = self.arguments.without_generated if self._takes_recorded else ""
        return msgspec.structs.replace(request, without_generated=digest) if digest else request

    def _sending(self, request: Admit) -> Admit:
        """The request as it is to go this time."""
        return request

    def _answered(self, admission: Admission) -> None:
        """The gate has answered what `_sending` gave."""

    def _as_recorded(self, recorded: _values.Encoded) -> "Call[R_co]":
        """The same call, with the ids and times that were generated for it the first time."""
        again = copy.copy(self)
        try:
            again._take_recorded(self.arguments.generated_otherwise(recorded))
        except _values.Unfit as unfit:
            again._unfit = unfit
        return again

    def _require_as_admitted(self) -> None:
        try:
            if self._unfit:
                raise self._unfit
            if self._shares:
                self.arguments.require_unchanged()
        except _values.Unfit as unfit:
            raise unfit.invalid(repr(self.effect.name), "was not called") from None

    def _take_recorded(self, values: dict[str, Any]) -> None:
        self._given = {**self._given, **values}

    if not TYPE_CHECKING:  # A type checker should go on saying that a call cannot be awaited.

        def __await__(self):
            raise Invalid(
                f"an effect is not awaited directly: await run.perform({self.effect.name}(...), key=...)"
            )

    def __repr__(self) -> str:
        return f"<call of the effect {self.effect.name!r}; pass it to run.perform>"


class StoredCall(Call[Any]):
    """A clean-up or a compensation, whose arguments come from the ledger."""

    def __init__(self, effect: "Effect[..., Any]", stored: dict[str, Any], hide: Collection[str]) -> None:
        self.effect, self._shares, self._hide = effect, False, hide
        self._bound = effect._bind_stored(None, _values.Encoded.of_stored(stored))

    @property
    def bound(self) -> inspect.BoundArguments:
        return self._bound

    @property
    def _secret_texts(self) -> Collection[str]:
        return self._hide


class Effect(Declared, Generic[P, R_co]):
    """A function that changes the world, with the ways to find out whether it did. `effect` makes one.

    Calling it builds a `Call` for `Run.perform`. Its methods are decorators for functions that take the
    effect's own arguments. A probe, seal or abort may run more than once, in any connected process that has
    the effect.
    """

    _of_tool = False
    _sentence: sentences.Sentence | None = None

    def __init__(
        self, function: Callable[..., Any], spec: EffectSpec, key: Callable[..., str] | None
    ) -> None:
        super().__init__(function, f"the effect {spec.name!r}", "Operation")
        self._spec, self._key = spec, key
        # The probe, the seal and the abort, by those names.
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._reader: Callable[..., Any] | None = None
        # For a tool whose hooks were renamed with it: its `made_for` under each former name.
        self._formerly_made_for: dict[str, str] = {}
        self._compensation: Effect[..., Any] | None = None
        # For a compensation: the effect that it undoes.
        self._original: Effect[..., Any] | None = None
        # Every function that is given its arguments from the ledger, by its effect's name and its kind.
        self._consumers: dict[tuple[str, str | None], _values.Hook] = {}
        # Whether cancelling it at its timeout stops it. If not, it is left to say how it ended.
        self._stoppable = True
        # Whether its timeout counts from when its work is stopped or its caller leaves, and not before.
        self._open_ended = False
        # Whether its result is passed on even if the run has been stopped meanwhile.
        self._outlasts_run = False

    @property
    def name(self) -> str:
        """The name that its operations are stored under, and that grants and policies refer to."""
        return self._spec.name

    @property
    def target(self) -> str:
        """The name of the system or environment that it acts on."""
        return self._spec.target

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[R_co]:
        return Call(self, self._bind(*args, **kwargs))

    def probe(self, function: Looks) -> Looks:
        """Register a function that asks the target whether an operation landed, and returns a `Finding`.

        The reconciler calls it when an outcome is unknown, as after a timeout or a crash. `Absent()` from a
        probe is not proof, since the request may still be on its way. An exception counts as `Unknown`.
        """
        return self._hook("probe", function)

    def seal(self, function: Looks) -> Looks:
        """Register a probe that, in the same atomic step, shuts out an attempt that has not landed.

        `Absent()` from a seal is proof, so the receipt of a stop can say that the operation did not happen.
        """
        return self._hook("seal", function)

    def abort(self, function: Acts) -> Acts:
        """Register a function that stops a `Pending` operation, whose handle is in `op.handle`.

        It is called when the operation's version is cancelled or replaced, but not for a pause.
        """
        return self._hook("abort", function)

    def read_state(self, function: Acts) -> Acts:
        """Register a function that reads the state which a call would change, such as a version or an ETag.

        Each `perform` must then pass the `state` that it saw, and is refused if the target has moved on.
        """
        self._require_same_arguments("reader", function)
        self._reader = function
        if self._original:
            self._add_consumer("reader", function)
        return function

    def compensate(self, function: Callable[..., object]) -> "Effect[P, Any]":
        """Register the function that undoes an operation, which it finds in `op.undoes`.

        It runs on `Client.undo`, and never because of a stop alone. The result is an effect of its own, which
        may have a probe or a seal.
        """
        self._require_same_arguments("compensation", function)
        spec = self._spec
        if spec.reversibility is Reversibility.IRREVERSIBLE:
            raise Invalid(f"{self.name!r} is declared irreversible, so it cannot have a compensation")
        # The owner who asks for it is its approval, unless a rule names it.
        level = spec.authority.lesser(Level.CONSEQUENTIAL)
        own = EffectSpec(
            self.name + UNDO,
            self.target,
            Reversibility.IRREVERSIBLE,
            level,
            spec.timeout,
            spec.settles_within,
            former_names=tuple(name + UNDO for name in spec.former_names),
        )
        own.check()
        made = self._compensation = type(self)(function, own, None)
        made._original = self
        self._consumers = {name: hook for name, hook in self._consumers.items() if name[0] == self.name}
        made._add_consumer(None, function)
        declared = (
            Reversibility.COMPENSATABLE if spec.reversibility is Reversibility.UNKNOWN else spec.reversibility
        )
        self._spec = msgspec.structs.replace(spec, reversibility=declared, compensable=True)
        return made

    def _hook(self, kind: str, function: Acts) -> Acts:
        self._require_same_arguments(kind, function)
        self._hooks[kind] = function
        self._add_consumer(kind, function)
        self._spec = msgspec.structs.replace(
            self._spec,
            checkable=bool(self._hooks.keys() & {"probe", "seal"}),
            abortable="abort" in self._hooks,
        )
        return function

    def _add_consumer(self, kind: str | None, function: Callable[..., object]) -> None:
        owner = self._original or self
        what = f"the {kind} of {self.name!r}" if kind else f"the compensation of {owner.name!r}"
        owner._consumers[self.name, kind] = _values.Hook(
            function, what, None if self._of_tool else owner._parameters
        )

    def _pin(self, name: str, part: _values.Encoded) -> _values.Encoded:
        return functools.reduce(lambda found, hook: hook.pin(name, found), self._consumers.values(), part)

    def _checked(self, arguments: _values.Arguments) -> _values.Arguments:
        for hook in self._consumers.values():
            hook.require_return(arguments)
        return arguments

    def _bind_stored(self, kind: str | None, stored: _values.Encoded) -> inspect.BoundArguments:
        """For a hook, or without `kind`, for the effect itself. Raises `Invalid` if one cannot come back."""
        if self._original is None:
            return self._consumers[self.name, kind].bind(stored) if kind else self._parameters.load(stored)
        bound = self._original._consumers[self.name, kind].bind(stored)
        # A compensation may have optional parameters of its own, which its hooks then take too.
        return bound if self._of_tool else self._bind(*bound.args, **bound.kwargs)

    def _restore_result(self, key: str, stored: _values.Encoded) -> Any:
        types = (Any,) if self._of_tool else self._parameters.result_types
        try:
            return _values.load(stored, types, as_dicts=self._of_tool)
        except _values.Unfit as unfit:
            raise ResultLost(f"{key!r} has committed, but {unfit.invalid('its result')}") from None

    def _restore_original(self, undoes: Original | None) -> Original | None:
        if undoes is None or self._original is None:
            return undoes
        types = (Any,) if self._of_tool else self._original._parameters.result_types
        result = _values.for_a_hook(
            "the result to undo", _values.Encoded.read(undoes.result, undoes.exact), types
        )
        return msgspec.structs.replace(undoes, result=result, exact=None)

    def _require_same_arguments(self, kind: str, function: Callable[..., object]) -> None:
        # Found now, rather than on the day that a reply is lost.
        expected = self._signature.parameters.values()
        positional = [p for p in expected if p.kind <= p.POSITIONAL_OR_KEYWORD]
        named = {p.name: p for p in expected if p.kind is p.KEYWORD_ONLY}
        try:
            inspect.signature(function).bind(Operation, *positional, **named)
        except TypeError as error:
            wanted = ", ".join(["op", *self._signature.parameters])
            raise Invalid(
                f"the {kind} of {self.name!r} must take the same arguments, ({wanted}): {error}"
            ) from None


def names_of(what: str, effects: Iterable[Effect[..., Any] | str]) -> tuple[str, ...]:
    given = _values.sequence(what, effects)
    if wrong := [each for each in given if not isinstance(each, Effect | str)]:
        raise Invalid(f"{what} takes effects or their names, not {type(wrong[0]).__name__}")
    return tuple(each if isinstance(each, str) else each.name for each in given)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[Concatenate[Operation, P], Awaitable[R]], /) -> Effect[P, R]: ...
    @overload
    def __call__(self, function: Callable[Concatenate[Operation, P], R], /) -> Effect[P, R]: ...


@overload
def effect(function: Callable[Concatenate[Operation, P], Awaitable[R]], /) -> Effect[P, R]: ...
@overload
def effect(function: Callable[Concatenate[Operation, P], R], /) -> Effect[P, R]: ...
@overload
def effect(
    *,
    name: str | None = None,
    former_names: Sequence[str] = (),
    target: str = ...,
    reversibility: Reversibility | str = ...,
    authority: Level | str = ...,
    timeout: float = ...,
    settles_within: float = ...,
    key: Callable[..., str] | None = None,
    idempotent: bool = False,
    trust_probe: bool = False,
    sentence: sentences.Sentence | None = None,
) -> _Decorator: ...
def effect(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    former_names: Sequence[str] = (),
    target: str = DEFAULT_TARGET,
    reversibility: Reversibility | str = Reversibility.UNKNOWN,
    authority: Level | str = Level.CONSEQUENTIAL,
    timeout: float = 30,
    settles_within: float = 0,
    key: Callable[..., str] | None = None,
    idempotent: bool = False,
    trust_probe: bool = False,
    sentence: sentences.Sentence | None = None,
) -> Any:
    """Declare an `Effect` from an async function, or from a plain one that will run in a thread.

    The function takes an `Operation` first. Returning means that it committed, raising `NotCommitted` means
    that it did not, and any other exception leaves the outcome unknown. It may also return `Pending(handle)`
    or `Partial(detail)`. A stop does not interrupt it once it has been called.

    `name` and `target` are stored with each operation. If you rename it, list its `former_names`, so that
    operations, policies and holds under those still apply to it. `authority` is compared with the intent's
    ceiling: `observe` and `propose` effects are not recorded, need no key and can be cancelled, and
    `privileged` ones need an approval. `reversibility` says whether it can be undone.

    After `timeout` seconds the attempt is ambiguous. An async effect is then cancelled, while a thread runs
    on and its result is still recorded. `settles_within` is how many more seconds the target may take to show
    it. `key` derives the operation's key from the arguments. `idempotent` says that the target applies an
    idempotency key once, and `trust_probe` that a probe which finds nothing may be believed. Either lets the
    same call be retried after a probe has found nothing.

    `sentence` says in a plain receipt what a call did. It is a format string over the arguments, such as
    `"Refunded order {order}"`, or a function that takes them.
    """

    def declare(function: Callable[..., Any]) -> Effect[..., Any]:
        fields = {
            "name": getattr(function, "__name__", "") if name is None else name,
            "former_names": _values.sequence("former_names", former_names),
            "target": target,
            "reversibility": _values.choice(Reversibility, "reversibility", reversibility),
            "authority": _values.choice(Level, "authority", authority),
            "timeout": timeout,
            "settles_within": settles_within,
            "idempotent": idempotent,
            "trust_probe": trust_probe,
        }
        spec = wire.decode("effect", wire.encode("the effect", fields), EffectSpec)
        spec.check()
        if any(each.endswith(UNDO) for each in spec.names):
            raise Invalid(
                f"a name that ends in {UNDO!r} is for a compensation; register that with `.compensate`"
            )
        made: Effect[..., Any] = Effect(function, spec, key)
        parameters = made._signature.parameters
        takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
        sentences.check(sentence, None if takes_any else parameters)
        made._sentence = sentence
        return made

    if function is not None and not callable(function):
        raise Invalid(f"effect takes its options by name, as in effect(name={function!r})")
    return declare if function is None else declare(function)
