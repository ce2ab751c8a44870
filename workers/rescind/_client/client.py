"""The client: everything that can be asked of the control plane."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any

from rescind._client.forensics import ForensicCalls
from rescind._client.inbox import InboxCalls
from rescind._client.progress import ProgressCalls
from rescind._client.receipts import settle
from rescind._client.steering import SteeringCalls
from rescind._client.tasks import TaskCalls
from rescind._client.undo import UndoCalls
from rescind._connection.calls import new_id
from rescind._connection.connected import read_history
from rescind._connection.session import Session, open_session
from rescind._effects.effect import Effect
from rescind._run import changes
from rescind._run.operations.gateway import Gateway
from rescind._run.operations.perform import perform_cleanup
from rescind._run.run import Run, RunContext
from rescind._run.submissions import Amounts, amounts
from rescind._shared import discovery
from rescind._values import choice, sequence
from rescind_fence import limits
from rescind_fence.errors import Unavailable
from rescind_fence.model import tokens
from rescind_fence.model.history import Event, Source
from rescind_fence.model.intents import (
    Create,
    Defer,
    GetIntent,
    Intent,
    Level,
    ListIntents,
    Pause,
    Reopen,
    Resume,
    Status,
    Supersede,
)
from rescind_fence.model.operations import GetOperation, ListOperations, OperationDetail, OperationEntry
from rescind_fence.model.receipts import Cancel, GetReceipt, Receipt
from rescind_fence.model.recovery import ListPartitions, PartitionStatus, Recover, Ruling
from rescind_fence.model.tokens import CreateToken, Grant, ListTokens, Principal, RevokeToken, RotateToken
from rescind_fence.requests import Role
from rescind_fence.wire import Page

_POLL_SECONDS = 0.25

# `Client.list` hides the built-in inside the class.
Events = list[Event]
Partitions = list[PartitionStatus]


class Client(TaskCalls, SteeringCalls, InboxCalls, ProgressCalls, UndoCalls, ForensicCalls):
    """Made by `connect`. A change whose call is cancelled may still be made, until its deadline."""

    @property
    def principal(self) -> Principal:
        """The tenant, actor and role that the token stands for."""
        return self._session.principal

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
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Make version 1 of an intent.

        `ceiling` is the most authority that its effects may use. At `deadline` it is cancelled.
        `needs` are the labels that its workers must have, and `done_when` the checks that complete it.
        """
        change = changes.change(new_id() if id is None else id, "", reason, None, source)
        return await self._call(
            Create(
                change,
                changes.wanted(objective, parameters, constraints, ceiling, deadline, needs, done_when),
                sequence("groups", groups),
                amounts(budget),
            )
        )

    async def get(self, id: str, version: int | None = None) -> Intent:
        return await self._call(GetIntent(id, version))

    async def list(
        self,
        *,
        status: Status | str | None = None,
        group: str | None = None,
        text: str | None = None,
        needs_person: bool = False,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Intent]:
        """Intents, newest first. With a filter, a page may be short and still have a cursor.

        Each word of `text` must be in the id, the objective or a group's name, in any case.
        `needs_person` gives those that are blocked, by id.
        """
        wanted = None if status is None else choice(Status, "status", status)
        return await self._call(ListIntents(wanted, group, limit, cursor, text, needs_person))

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
        """Replace the objective and fence earlier work in `scope`. What is not mentioned is kept."""
        change = changes.change(id, scope, reason, expected_version, source)
        return await self._call(
            Supersede(change, changes.wanted(objective, parameters, constraints, ceiling, deadline))
        )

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
        """Fence the work, then wait up to `wait` seconds for the receipt to settle. Safe to repeat.

        With `leave_fence`, an id that does not exist yet is cancelled in advance.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        try:
            receipt = await self._call(
                Cancel(changes.change(id, scope, reason, expected_version, source), leave_fence)
            )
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
        """Go on from a cancel or a completion, as a new version. The work that was stopped stays stopped."""
        return await self._call(
            Reopen(
                changes.change(id, scope, reason, expected_version, source),
                changes.wanted(objective, deadline=deadline),
            )
        )

    async def pause(
        self, id: str, *, scope: str = "", reason: str = "", source: Source | str | None = None
    ) -> Intent:
        """Fence the work and keep new work out, without changing the version."""
        return await self._call(Pause(changes.change(id, scope, reason, None, source)))

    async def defer(
        self,
        id: str,
        until: datetime,
        *,
        scope: str = "",
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """A pause that lifts itself at `until`. Everything is checked again then."""
        limits.moment("until", until)
        return await self._call(Defer(changes.change(id, scope, reason, None, source), until))

    async def resume(
        self,
        id: str,
        *,
        scope: str = "",
        pause: int | None = None,
        reason: str = "",
        source: Source | str | None = None,
    ) -> Intent:
        """Lift the pause whose epoch is `pause`, or else the one in force now. Never a later one."""
        return await self._call(
            Resume(changes.change(id, scope, reason, None, source), self._which_pause(pause))
        )

    async def receipt(self, id: str, *, epoch: int | None = None, wait: float = 0) -> Receipt:
        """The account of the latest revocation, or of the one with this epoch."""
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        return await settle(self._call, await self._call(GetReceipt(id, epoch)), give_up)

    async def history(self, id: str, *, after: int = 0, limit: int | None = None) -> Events:
        """The events whose sequence is above `after`, in order; all of them, unless `limit` is given."""
        limits.between("limit", limit, 1)
        return await read_history(self._call, id, after, limit)

    async def watch(self, id: str, *, after: int = 0) -> AsyncIterator[Event]:
        """Follow the history for ever, through outages, with no gap and no repeat."""
        await self.get(id)
        while True:
            events: Events = []
            with contextlib.suppress(Unavailable):
                events = await self.history(id, after=after, limit=limits.PAGE_ITEMS)
            for event in events:
                after = event.sequence
                yield event
            if not events:
                await asyncio.sleep(_POLL_SECONDS)

    async def operations(
        self, id: str, *, epoch: int | None = None, limit: int = 100, cursor: str | None = None
    ) -> Page[OperationEntry]:
        """The ledger. To continue a receipt's list, pass its `cause.epoch` and its `cursor`."""
        return await self._call(ListOperations(id, epoch, limit, cursor))

    async def operation(self, id: str, key: str) -> OperationDetail:
        """One operation, with its arguments, result and idempotency key."""
        return await self._call(GetOperation(id, key))

    def run(self, id: str, *, version: int, scope: str = "") -> AbstractAsyncContextManager[Run, None]:
        """Work under the version that you planned against.

        If the run is revoked, its body is cancelled and the `async with` raises `Revoked`.
        """
        return RunContext(self._session, id, version, scope)

    async def create_token(
        self,
        actor: str,
        role: Role | str,
        *,
        grants: Sequence[Grant] = (),
        worker_class: str | None = None,
        tenant: str | None = None,
    ) -> tuple[str, Principal]:
        """Make a token. It is returned this once; the control plane keeps only its hash."""
        token = tokens.new_token()
        request = CreateToken(
            tokens.digest(token),
            actor,
            choice(Role, "role", role),
            tenant,
            sequence("grants", grants),
            worker_class,
        )
        return token, await self._call(request)

    async def list_tokens(self, *, tenant: str | None = None, cursor: str | None = None) -> Page[Principal]:
        return await self._call(ListTokens(tenant, cursor))

    async def rotate_token(self, id: str, *, grace: float = tokens.GRACE_SECONDS) -> tuple[str, Principal]:
        """Make a token with the same actor, role and grants. The old one ends after `grace` seconds."""
        token = tokens.new_token()
        return token, await self._call(RotateToken(id, tokens.digest(token), grace))

    async def revoke_token(self, id: str) -> Principal:
        """Every replica stops taking the token within a second."""
        return await self._call(RevokeToken(id))

    async def partitions(self) -> Partitions:
        """How each part of the store stands with the journal. It needs the root token."""
        return await self._call(ListPartitions())

    async def recover(self, ruling: Ruling | str, *, reason: str) -> Sequence[int]:
        """Decide for the partitions that need an admin, and give their numbers. It needs the root token."""
        return await self._call(Recover(choice(Ruling, "ruling", ruling), reason))


@asynccontextmanager
async def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    effects: Iterable[Effect[..., Any]] = (),
    timeout: float = 5,
    lease: float = 30,
    stop_window: float = 10,
    labels: Sequence[str] = (),
) -> AsyncIterator[Client]:
    """Connect to a control plane: this one, else RESCIND_URL and RESCIND_TOKEN, else the local stack.

    While connected, the process answers the reconciler for `effects` and for any that it performs.
    `timeout` bounds each call. Runs survive an outage shorter than `lease`, and count as blocked if
    they go on for `stop_window` after being told to stop. All are in seconds. `labels` say what
    kind of worker this is, for holds and for intents' `needs`.

    Leaving the block waits for effects under way, then for up to `timeout` to deliver their reports.
    """
    limits.seconds("timeout", timeout, 0.01, limits.REQUEST_SECONDS)
    limits.seconds("lease", lease, 0.1, limits.LEASE_SECONDS)
    limits.seconds("stop_window", stop_window, 0, limits.LEASE_SECONDS)
    limits.names("label", labels := sequence("labels", labels), limits.LABELS)
    profile = discovery.find(url, token)
    async with AsyncExitStack() as stack:
        try:
            session = await stack.enter_async_context(
                open_session(profile, effects, timeout, lease, stop_window, labels, _install_handlers)
            )
        except Unavailable as error:
            hint = "" if url or os.environ.get("RESCIND_URL") else ". Is `rescind dev` running?"
            raise Unavailable(
                f"could not connect, so nothing was changed: {error.__cause__ or error}{hint}"
            ) from None
        yield Client(session)


def _install_handlers(session: Session) -> None:
    """With what the control plane may ask this process to perform."""
    session.responder.perform = partial(perform_cleanup, session)
    if session.principal.role is Role.GATEWAY:
        session.responder.serve = Gateway(session)
