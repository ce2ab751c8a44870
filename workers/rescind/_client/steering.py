"""The client's calls that change course: amendments, proposals, and the endings other than a cancel."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Unpack

from msgspec import Struct
from msgspec.structs import replace

from rescind._connection.calls import encode
from rescind._connection.connected import Connected, every
from rescind._effects.invoke import in_thread, is_async
from rescind._run.changes import Changes, block, change, completion, ending, patch_of
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model import differences
from rescind_fence.model.artifacts import Artifact, ListArtifacts, Validity
from rescind_fence.model.differences import Difference
from rescind_fence.model.endings import End
from rescind_fence.model.history import Source
from rescind_fence.model.inbox import Approval, InboxRequest, ListInbox, Proposal, Propose, RequestState
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Blocker, Change, Intent, StopKind
from rescind_fence.model.packets import GetProgress, Progress
from rescind_fence.model.patches import Amend, Patch
from rescind_fence.model.receipts import Impact, PreviewIntent

_SHOWN = 100
_STOPS = {"pause": StopKind.PAUSED, "cancel": StopKind.CANCELLED}


class Forecast(Struct, frozen=True):
    """What an amendment would do, if it were made now."""

    # How the new version would differ from the latest.
    difference: Difference
    # The runs and tasks that would stop.
    impact: Impact
    # How many artifacts would have each validity.
    artifacts: dict[Validity, int]
    # The newest 100 artifacts that would be reusable.
    kept: list[Artifact]
    # The newest 100 that would not.
    not_kept: list[Artifact]
    # The approvals, questions and proposals that would lapse.
    lapsing: list[InboxRequest]


class Reading(Struct, frozen=True):
    """What an `Interpreter` takes a person's words to mean."""

    # What the person wants. With `unclear`, the words go to an owner as they are.
    meaning: Literal["amend", "pause", "cancel", "status", "unclear"]
    # The change, for a meaning of `amend`.
    patch: Patch | None = None


# A function for `Client.tell`, async or plain, that reads a person's words about an intent.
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
        """Patch the intent, as a new version, and stop the work of earlier versions in `scope`.

        `objective`, `ceiling`, `needs`, `done_when` and `deadline` are replaced if given, and a `deadline` of
        None is removed. `parameters` is a JSON merge patch, in which None removes a key. `add_constraints`
        and `remove_constraints` are lists of sentences. What is not mentioned is kept.
        """
        return await self._call(Amend(change(id, scope, reason, expected_version, source), patch_of(changes)))

    async def preview_amend(self, id: str, *, scope: str = "", **changes: Unpack[Changes]) -> Forecast:
        """Show what `amend` would stop, what work it would keep and which requests would lapse."""
        return await self._forecast(id, scope, patch_of(changes))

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
        difference = differences.between(now, after)
        return Forecast(difference, impact, dict(counts), shown[True], shown[False], lapsing)

    async def diff(self, id: str, old: int | None = None, new: int | None = None) -> Difference:
        """Compare two versions. By default `new` is the latest, and `old` is the one before `new`."""
        after = await self._call(GetIntent(id, new))
        before = await self._call(GetIntent(id, max(after.version - 1, 1) if old is None else old))
        return differences.between(before, after)

    async def tell(
        self, id: str, words: str, interpreter: Interpreter, *, scope: str = ""
    ) -> Proposal | Progress:
        """Have `interpreter` read a person's words. Nothing is changed or stopped by this call.

        A question about status returns the `Progress`. Anything else becomes a `Proposal`, for an owner to
        `accept` or `decline`.
        """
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
        stop = _STOPS.get(reading.meaning)
        raised = await self._call(Propose(id, scope, words, patch, stop, None, intent.version))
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
        """Declare the intent achieved, and stop whatever still runs.

        This is refused while an operation is unsettled. With `needs` and `owner`, the intent is done except
        for the step that `needs` describes, which is left to that owner.
        """
        made = change(id, "", reason, expected_version, source)
        return await self._call(End(made, *completion(needs, owner)))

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
        """Stop the work as a cancel would, with a `how` of `already_satisfied` or `unachievable`.

        `tried` lists the approaches that failed.
        """
        made = change(id, "", reason, expected_version, source)
        return await self._call(End(made, *ending(how, tried)))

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
        """Pause the work because something is in its way. A resume or a new version lifts the block.

        `blocker` is the kind of obstacle, `needs` says what would remove it, and `tried` lists what has
        failed.
        """
        made = change(id, scope, reason, None, source)
        return await self._call(End(made, *block(blocker, needs, tried)))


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
