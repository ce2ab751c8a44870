"""The part of the client that changes course: amendments, their previews, and proposals."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Unpack

from msgspec import Struct
from msgspec.structs import replace

from rescind._connection.calls import encode
from rescind._connection.connected import Connected, every
from rescind._effects.invoke import in_thread, is_async
from rescind._run import changes as _changes
from rescind._run.changes import Changes
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model import differences
from rescind_fence.model.artifacts import Artifact, ListArtifacts, Validity
from rescind_fence.model.differences import Difference
from rescind_fence.model.endings import End
from rescind_fence.model.history import Source
from rescind_fence.model.inbox import Approval, InboxRequest, ListInbox, Proposal, Propose, RequestState
from rescind_fence.model.intents import Blocker, Change, GetIntent, Intent, StopKind
from rescind_fence.model.packets import GetProgress, Progress
from rescind_fence.model.patches import Amend, Patch
from rescind_fence.model.receipts import Impact, PreviewIntent

_SHOWN = 100
_STOPS = {"pause": StopKind.PAUSED, "cancel": StopKind.CANCELLED}


class Forecast(Struct, frozen=True):
    """What an amendment would do, if it were made now."""

    difference: Difference
    # What would stop.
    impact: Impact
    # How many artifacts would stand in each way; and the newest 100 that would be kept, and would not.
    artifacts: dict[Validity, int]
    kept: list[Artifact]
    not_kept: list[Artifact]
    # Approvals, given or asked for, questions and proposals.
    lapsing: list[InboxRequest]


class Reading(Struct, frozen=True):
    """What an interpreter makes of someone's words. `amend` comes with a patch."""

    meaning: Literal["amend", "pause", "cancel", "status", "unclear"]
    patch: Patch | None = None


Interpreter = Callable[[str, Intent], Reading | Awaitable[Reading]]


class SteeringCalls(Connected):
    async def amend(
        self,
        id: str,
        *,
        expected_version: int,
        scope: str = "",
        reason: str = "",
        source: Source | str | None = None,
        **changes: Unpack[Changes],
    ) -> Intent:
        """Patch the intent, and fence earlier work in `scope`. What is not mentioned is kept."""
        return await self._call(
            Amend(_changes.change(id, scope, reason, expected_version, source), _changes.patch_of(changes))
        )

    async def preview_amend(self, id: str, *, scope: str = "", **changes: Unpack[Changes]) -> Forecast:
        """What would stop, what would be kept and which requests would lapse. Changes nothing."""
        return await self._forecast(id, scope, _changes.patch_of(changes))

    async def _forecast(self, id: str, scope: str, patch: Patch) -> Forecast:
        counts = Counter[Validity]()
        shown: dict[bool, list[Artifact]] = {True: [], False: []}
        async for each in every(self._call, ListArtifacts(id, supposing=patch, limit=limits.PAGE_ITEMS)):
            counts[each.validity] += 1
            if len(some := shown[each.validity is Validity.REUSABLE]) < _SHOWN:
                some.append(each)
        now = await self._call(GetIntent(id))
        after = replace(patch.on(now).applied_to(now), version=now.version + 1, relation=None, scope=scope)
        undecided = every(self._call, ListInbox(id, [RequestState.OPEN, RequestState.APPROVED]))
        lapsing = [request async for request in undecided if _lapses(request, scope)]
        impact = await self._call(PreviewIntent(id, scope))
        return Forecast(
            differences.between(now, after), impact, dict(counts), shown[True], shown[False], lapsing
        )

    async def diff(self, id: str, old: int | None = None, new: int | None = None) -> Difference:
        """How two versions differ: by default the latest, and the one before `new`."""
        after = await self._call(GetIntent(id, new))
        before = await self._call(GetIntent(id, max(after.version - 1, 1) if old is None else old))
        return differences.between(before, after)

    async def tell(
        self, id: str, words: str, interpreter: Interpreter, *, scope: str = ""
    ) -> Proposal | Progress:
        """Have a person's words read as a proposal, for an owner to accept, or as a status question."""
        limits.statement("the message", words)
        intent = await self._call(GetIntent(id))
        said = (
            interpreter(words, intent)
            if is_async(interpreter)
            else await in_thread(lambda: interpreter(words, intent))
        )
        reading = await said if inspect.isawaitable(said) else said
        if not isinstance(reading, Reading):
            raise Invalid(f"an interpreter returns a rescind.Reading, not {type(reading).__name__}")
        if reading.meaning == "status":
            return await self._call(GetProgress(id))
        patch = _if_applicable(reading.patch, intent) if reading.meaning == "amend" else None
        raised = await self._call(
            Propose(id, scope, words, patch, _STOPS.get(reading.meaning), None, intent.version)
        )
        assert isinstance(raised.request, Proposal)
        return raised.request

    async def complete(
        self,
        id: str,
        *,
        reason: str = "",
        needs: str | None = None,
        owner: str | None = None,
        expected_version: int | None = None,
        source: Source | str | None = None,
    ) -> Intent:
        """Declare the intent achieved, and fence what still runs. Refused while anything is unsettled.

        With `needs` and `owner`, it is done but for that step, which is someone else's.
        """
        change = _changes.change(id, "", reason, expected_version, source)
        return await self._call(End(change, *_changes.completion(needs, owner)))

    async def end(
        self,
        id: str,
        how: StopKind | str,
        *,
        reason: str,
        tried: Sequence[str] = (),
        expected_version: int | None = None,
        source: Source | str | None = None,
    ) -> Intent:
        """Stop the work as a cancel would, because it is `already_satisfied` or `unachievable`."""
        change = _changes.change(id, "", reason, expected_version, source)
        return await self._call(End(change, *_changes.ending(how, tried)))

    async def block(
        self,
        id: str,
        blocker: Blocker | str,
        *,
        reason: str,
        needs: str,
        tried: Sequence[str] = (),
        scope: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """A pause that says what is in the way, and what would free it. A resume lifts it."""
        change = _changes.change(id, scope, reason, None, source)
        return await self._call(End(change, *_changes.block(blocker, needs, tried)))


def _lapses(request: InboxRequest, scope: str) -> bool:
    outlives = isinstance(request, Approval) and request.aftermath
    return isinstance(request, Proposal) or (scopes.covers(scope, request.scope) and not outlives)


def _if_applicable(patch: Patch | None, intent: Intent) -> Patch | None:
    """A patch that cannot be applied is a misreading, and the words go to a person instead."""
    try:
        if patch:
            encode(Amend(Change(intent.id, expected_version=intent.version), patch))
            patch.on(intent)
    except Invalid:
        return None
    return patch
