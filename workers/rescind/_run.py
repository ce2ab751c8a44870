"""The run as its body sees it."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeVar

import anyio

from rescind import _values
from rescind._effects import Call, Operation
from rescind._holder import Holder
from rescind._invoke import invoke
from rescind._perform import perform
from rescind._session import Session
from rescind._token import Token
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.intents.model import Change, Complete, Intent, Level, Revocation
from rescind_fence.operations.model import Admit
from rescind_fence.runs.model import CheckRun

R = TypeVar("R")


class RunFacts:
    """What an async run and a blocking one both know without asking."""

    def __init__(self, holder: Holder, scope: str) -> None:
        self._holder, self._scope = holder, scope

    @property
    def id(self) -> str:
        return self._holder.name.run

    @property
    def intent(self) -> Intent:
        """The version that this run works under, as it stood when the run opened."""
        return self._holder.opened

    @property
    def version(self) -> int:
        return self._holder.authority.version

    @property
    def epoch(self) -> int:
        return self._holder.authority.epoch

    @property
    def scope(self) -> str:
        return self._scope

    @property
    def token(self) -> Token:
        return self._holder.token

    @property
    def revoked_scopes(self) -> dict[str, Revocation]:
        """Scopes beneath the run's that have been revoked since it opened. It can no longer act in them."""
        return dict(self._holder.beneath)


class Run(RunFacts):
    """Authority to work on one version of an intent, within one scope."""

    def within(self, scope: str) -> "Run":
        """The same run, with its work placed in a scope beneath this one."""
        if not isinstance(scope, str):
            raise Invalid(f"a scope must be text, not {type(scope).__name__}")
        scopes.check(inner := scopes.join(self._scope, scope))
        return Run(self._holder, inner)

    async def check(self) -> None:
        """Ask the control plane whether this work is still wanted; raise `Revoked` or `Refused` if not."""
        holder = self._holder
        holder.require()
        if refusal := await holder.session.caller.call(CheckRun(holder.authority, self._scope)):
            holder.refuse(refusal)

    async def perform(
        self,
        call: Call[R],
        key: str | None = None,
        *,
        after: Sequence[str] = (),
        replaces: Sequence[str] = (),
        idempotency_key: str | None = None,
        wait: float = 30,
    ) -> R:
        """Perform an effect at most once for this key, and return its result.

        Waits up to `wait` seconds for an earlier attempt or a predecessor to be settled. `after`
        acknowledges predecessors that committed, and `replaces` names further ones.

        Cancellation before the effect is called withdraws the admission. After that, the effect runs
        on until it ends or times out, and is recorded, whatever becomes of the caller.
        """
        if not isinstance(call, Call):
            raise Invalid(
                f"perform takes a call of an effect, as in perform(charge(...)), not {type(call).__name__}"
            )
        limits.seconds("wait", wait)
        holder, effect = self._holder, call.effect
        if not effect._spec.authority.exceeds(Level.PROPOSE):
            return await self._ungated(call, key)  # type: ignore[no-any-return]
        if key is None and effect._key:
            key = effect._key(*call.bound.args, **call.bound.kwargs)
        if key is None:
            raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
        holder.session.principal.require_grant(effect.name, effect.target)
        holder.session.answerer.add(effect)

        after = _values.sequence("after", after)
        known = [earlier for earlier in holder.acknowledged if earlier not in after]
        request = Admit(
            authority=holder.authority,
            scope=self._scope,
            key=key,
            effect=effect._spec,
            arguments=_values.plain("the arguments", call.bound.arguments),
            after=(*after, *known[::-1][: max(limits.NAMED_KEYS - len(after), 0)]),
            replaces=_values.sequence("replaces", replaces),
            idempotency_key=idempotency_key,
        )
        result: R = await perform(holder, call, request, wait)
        holder.acknowledged.update(dict.fromkeys(after))
        return result

    async def complete(self, evidence: str) -> Intent:
        """Report, from a current root run, that the intent has been achieved. Every other run is stopped."""
        holder = self._holder
        await self.check()
        completed = await holder.session.caller.call(
            Complete(Change(holder.intent, reason=evidence), self.id)
        )
        holder.completed = True
        return completed

    async def _ungated(self, call: Call[Any], key: str | None) -> Any:
        """Looking and drafting change nothing, so they are not recorded and may be cancelled."""
        holder = self._holder
        holder.require()
        if call.effect._spec.authority is Level.PROPOSE or holder.fenced_beneath(self._scope):
            await self.check()
        operation = Operation(holder.intent, key or "", 1, self.version, self.epoch, self._scope, "")
        return await invoke(call.effect._function, operation, call.bound)


class RunContext:
    """Opens a run, cancels its body when the token fires, and then raises `Revoked`."""

    def __init__(self, session: Session, intent: str, version: int, scope: str) -> None:
        self._session, self._intent, self._version, self._scope = session, intent, version, scope

    async def __aenter__(self) -> Run:
        holder = self._holder = Holder(self._session, self._intent)
        await holder.open(self._version, self._scope)
        self._body = anyio.CancelScope()
        self._body.__enter__()
        holder.on_stop = self._body.cancel
        return Run(holder, self._scope)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._body.__exit__(kind, error, traceback):
                error = None
        except BaseException as rest:
            # An exception group, less the cancellations that were this run's.
            error = rest
        await self._holder.close(error)
