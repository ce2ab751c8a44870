"""The client's calls that create, read and stop one intent, and open a run of it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from rescind._client.receipts import settle
from rescind._connection.calls import new_id
from rescind._connection.connected import Connected
from rescind._run import changes
from rescind._run.run import Run, RunContext, open_run
from rescind._run.submissions import Amounts, amounts
from rescind._values import choice, sequence
from rescind_fence import limits
from rescind_fence.errors import Unavailable
from rescind_fence.model import intents as model
from rescind_fence.model.history import Source
from rescind_fence.model.intent_reads import GetIntent, ListedIntent, ListIntents, NeedKind
from rescind_fence.model.intents import Intent, Level, Status
from rescind_fence.model.receipts import Cancel, Receipt
from rescind_fence.wire import Page


class IntentCalls(Connected):
    async def create(
        self,
        objective: str,
        *,
        id: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        constraints: Sequence[str] | None = None,
        groups: Sequence[str] = (),
        ceiling: Level | str | None = None,
        deadline: datetime | None = None,
        needs: Sequence[str] = (),
        done_when: Sequence[str] = (),
        budget: Amounts | None = None,
        observe_only: bool = False,
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Create an intent, which is a record of what is wanted, at version 1.

        `id` is generated unless it is given. `parameters` is a JSON object, and `constraints` are sentences.
        `groups` name the sets of intents that it can be stopped with. `ceiling` is the most authority that
        its effects may use, by default the highest. At `deadline` it is cancelled. `needs` are the labels
        that its workers must have, and `done_when` names the checks that must pass before a run may complete
        it. `budget` gives an amount for each `Pot` to limit, as in `{"execution": 100}`. With
        `observe_only`, its runs are recorded, and nothing stops them or refuses their calls.
        """
        change = changes.change(new_id() if id is None else id, "", reason, None, source)
        wanted = changes.wanted(objective, parameters, constraints, ceiling, deadline, needs, done_when)
        wanted = replace(wanted, observe_only=observe_only or None)
        return await self._call(model.Create(change, wanted, sequence("groups", groups), amounts(budget)))

    async def get(self, id: str, version: int | None = None) -> Intent:
        """Read an intent, at its latest version unless one is named."""
        return await self._call(GetIntent(id, version))

    async def list(
        self,
        *,
        status: Status | str | None = None,
        group: str | None = None,
        text: str | None = None,
        needs_person: bool = False,
        need: NeedKind | str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[ListedIntent]:
        """List intents, newest first.

        Each word of `text` must be in the id, the objective or a group's name, whatever its case.
        A page may be short and still have a cursor.

        `needs_person` gives, by id, those that are blocked or have an open approval, question or proposal, an
        operation in doubt or a failed undo. Each says what it needs in its own `needs_person`. `need` gives
        those with one kind of need. With either, a page is empty only if there are no more.
        """
        wanted = None if status is None else choice(Status, "status", status)
        kind = None if need is None else choice(NeedKind, "need", need)
        needs_person = needs_person or kind is not None
        while True:
            page = await self._call(ListIntents(wanted, group, limit, cursor, text, needs_person, kind))
            if page.items or page.damaged or not (needs_person and (cursor := page.cursor)):
                return page

    async def supersede(
        self,
        id: str,
        objective: str,
        *,
        expected_version: int,
        scope: str = "",
        parameters: Mapping[str, Any] | None = None,
        constraints: Sequence[str] | None = None,
        ceiling: Level | str | None = None,
        deadline: datetime | None = None,
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Replace the objective, as a new version, and stop the work of earlier versions in `scope`.

        A field that is given is replaced whole, and the rest are kept. To patch a field, use `amend`.
        """
        change = changes.change(id, scope, reason, expected_version, source)
        wanted = changes.wanted(objective, parameters, constraints, ceiling, deadline)
        return await self._call(model.Supersede(change, wanted))

    async def cancel(
        self,
        id: str,
        *,
        reason: str = "",
        scope: str = "",
        wait: float = 0,
        expected_version: int | None = None,
        leave_fence: bool = False,
        source: Source | str | None = None,
    ) -> Receipt:
        """Stop the work in `scope`, and return a receipt of what it had done. It is safe to repeat.

        Once this returns, the gate admits no more of that work's operations. Those already admitted may still
        be under way, so `wait` gives the most seconds to wait for the receipt to be `settled`. The latest
        receipt is returned either way. With `leave_fence`, an id that does not exist yet is cancelled in
        advance. An intent that had ended in another way stays so, and gives that ending's receipt.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        change = changes.change(id, scope, reason, expected_version, source)
        try:
            receipt = await self._call(Cancel(change, leave_fence))
        except Unavailable as error:
            raise Unavailable(f"{error}. It is safe to repeat the cancel.", error.result_unknown) from None
        return await settle(self._call, receipt, give_up)

    async def reopen(
        self,
        id: str,
        objective: str | None = None,
        *,
        expected_version: int,
        scope: str = "",
        deadline: datetime | None = None,
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Go on from a cancel or any other ending, as a new version.

        The runs that were stopped stay stopped. A deadline that has passed is dropped.
        """
        change = changes.change(id, scope, reason, expected_version, source)
        return await self._call(model.Reopen(change, changes.wanted(objective, deadline=deadline)))

    async def pause(
        self, id: str, *, scope: str = "", reason: str = "", source: Source | str | None = None
    ) -> Intent:
        """Stop the work in `scope` and keep new work out until `resume`, without changing the version.

        A step under way may finish within the stop window. The `epoch` of the result names this pause.
        """
        return await self._call(model.Pause(changes.change(id, scope, reason, None, source)))

    async def defer(
        self,
        id: str,
        until: datetime,
        *,
        scope: str = "",
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Pause the work until the time `until`. This cannot replace a pause or a block."""
        limits.moment("until", until)
        return await self._call(model.Defer(changes.change(id, scope, reason, None, source), until))

    async def resume(
        self,
        id: str,
        *,
        scope: str = "",
        pause: int | None = None,
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Lift the pause whose epoch is `pause`, or else the one in force now, but never a later one.

        Tasks are started again. A run that the pause stopped stays stopped, so open a new one.
        """
        change = changes.change(id, scope, reason, None, source)
        return await self._call(model.Resume(change, self._which_pause(pause)))

    def run(self, id: str, *, version: int, scope: str = "") -> AbstractAsyncContextManager[Run, None]:
        """Open a `Run` for an `async with` block, under the `version` that you planned against.

        Entering raises `Revoked` if that version has been stopped. If the run is stopped later, its body is
        cancelled and the block raises `Revoked`, even if the body swallowed the cancellation.
        """
        return RunContext(partial(open_run, self._session, id, version, scope))
