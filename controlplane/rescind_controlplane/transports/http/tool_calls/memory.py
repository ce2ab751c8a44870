"""What a `ToolGate` keeps in its process. It is in Redis, since any replica may get a run's next request.

None of it is in the journal: a store that loses data ends every run, and a report needs only the ledger.
"""

import asyncio
import weakref
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from rescind.tools._identity import ReplayTracker
from rescind.tools._shown import Moment, Shown
from rescind_controlplane.transports.http import idempotency
from rescind_controlplane.transports.http.context import HttpContext, resending
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.transactions import Plan, Txn, codec, queries, system, together
from rescind_fence.transactions.steps import Equals, Keep

T = TypeVar("T")

# One replica's changes to one run's memory take turns, and so do not keep failing each other's guards.
_turns = weakref.WeakValueDictionary[str, asyncio.Lock]()


class UnderWay(Struct, array_like=True):
    """A call that its caller is still waiting for, as the run's other calls see it."""

    tick: int
    # Empty for a call with a business key.
    stem: str
    call_id: str
    # Empty until it has been found.
    key: str
    # It has a hold that is not yet in force. Later calls must not overtake it.
    filing: bool
    # When it is taken to have been abandoned, on the store's clock.
    until: int


class Gate(Struct, omit_defaults=True):
    progress: ReplayTracker
    shown: Shown
    # Committed operations that the model has been told of; under "" for the outermost agent.
    acknowledged: dict[str, list[str]] = {}
    # By the id of the request that made each.
    under_way: dict[str, UnderWay] = {}


class Call(Struct, omit_defaults=True):
    """What a resend, and the report, need to know of a call."""

    began: Moment = Moment(0, None, None)
    # Which copy of the request is deciding it. An earlier one gives way.
    copy: str = ""
    mark: str = ""
    may_replay: bool = False
    new: bool = False
    # An error of the tool's own proves nothing.
    strict: bool = False
    key: str = ""
    # Numbers its tickets, since the gate gives a ticket that it has refused the same answer again.
    tries: int = 0
    # A copy of the request has been answered: with leave to run, this refusal, or else a recorded result.
    decided: bool = False
    admitted: bool = False
    refusal: Decision | None = None
    # Its outcome has gone to the model.
    answered: bool = False


def ticket(id: str, call: Call) -> str:
    return f"{id}{call.tries:04x}"


def id_of(ticket: str) -> str:
    return ticket[:-4]


def answered(gate: Gate, call: Call) -> None:
    if call.answered:
        return
    call.answered = True
    gate.shown.returned(call.key, now(gate, call))
    if call.mark:
        gate.progress.answered(call.mark, call.began.tick, new=call.new)
    else:
        gate.progress.looked(call.began.tick)


def now(gate: Gate, call: Call) -> Moment:
    return call.began._replace(tick=gate.progress.now())


class Memory:
    """Of one run, and of the call that the request with this id made."""

    def __init__(self, ctx: HttpContext, held: Authority, id: str = "") -> None:
        self._store, self._tenant = ctx.backend.store, ctx.principal.tenant
        self._partition = self._store.intent(self._tenant, held.intent).partition
        self._names = [self._partition.key("calls", self._tenant, held.run, part) for part in ("run", id)]
        self._query = together(*map(queries.text, self._names))

    async def read(self) -> tuple[Gate, Call]:
        found = await resending(lambda: self._store.read(self._partition, self._query))
        return _parsed(*found, self._store.now())

    async def update(self, change: Callable[[Gate, Call], T]) -> T:
        """`change` alters what it is given, and is called again if another replica got there first."""

        def decide(found: tuple[str | None, ...], now: int) -> Plan[T]:
            records = _parsed(found[0], found[1], now)
            before = [codec.dump(record) for record in records]
            answer, txn = change(*records), Txn(unlogged=True)
            for name, stored, old, record in zip(self._names, found, before, records, strict=True):
                txn.require(Equals(name, None, stored))
                if (new := codec.dump(record)) != old:
                    txn.write(Keep(name, new, idempotency.LIFETIME))
            return Plan(answer, txn if txn.writes else None)

        async with _turns.setdefault(self._names[0], asyncio.Lock()):
            return await resending(
                lambda: self._store.transact(self._partition, self._query, decide, system(self._tenant))
            )


def _parsed(gate: str | None, call: str | None, now: int) -> tuple[Gate, Call]:
    found = codec.parser(Gate)(gate) if gate else Gate(ReplayTracker(), Shown())
    found.under_way = {id: each for id, each in found.under_way.items() if each.until > now}
    return found, codec.parser(Call)(call) if call else Call()
