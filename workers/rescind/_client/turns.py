"""The client's calls for conversations: starting, stopping and listing turns."""

import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from rescind._client.receipts import settle
from rescind._connection.connected import Connected
from rescind._run.run import RunContext
from rescind._run.turn import Turn, TurnOpener
from rescind_fence import limits
from rescind_fence.model.receipts import Receipt
from rescind_fence.model.turns import IDLE_SECONDS, ListTurns, StopTurn, TurnEntry, WhenBusy
from rescind_fence.wire import Page


class TurnCalls(Connected):
    def turn(
        self,
        conversation: str,
        text: str | None = None,
        *,
        when_busy: WhenBusy | str = "interrupt",
        id: str | None = None,
        groups: Sequence[str] = (),
        idle: float = IDLE_SECONDS,
        wait: float = 5,
        observe_only: bool = False,
    ) -> AbstractAsyncContextManager[Turn, None]:
        """Open the `Turn` that answers the message `text`, for an `async with` block.

        The first turn creates the conversation, and any adds it to `groups`. If another turn is under way,
        `when_busy` says whether to `interrupt` it, `enqueue` behind it, or `reject` this message by raising
        `Refused`. With an `id`, a second delivery of the message raises `Refused` too. With no `text`, this
        goes on with the latest turn, or with the one that `id` names, once its run has ended. That can use a
        late approval.

        `wait` is the most seconds to wait for interrupted work to settle before the briefing is written. The
        conversation ends after `idle` seconds in which nothing happens, and a later message reopens it.
        With `observe_only`, the turn is recorded, and nothing stops it or refuses its calls.

        If the turn is stopped or interrupted, its body is cancelled and the block raises `Revoked`.
        """
        opener = TurnOpener(
            self._session, conversation, text, id, when_busy, groups, idle, wait, observe_only
        )
        return RunContext(opener.open)

    async def stop_turn(
        self, conversation: str, turn: str | None = None, *, reason: str = "", wait: float = 0
    ) -> Receipt | None:
        """Stop the latest turn, or the one whose id is `turn`, and return the receipt of that turn alone.

        The conversation can go on. A turn that has already ended just gives its receipt. This returns None if
        there is no turn, or if the one named has not begun, and then it never will. `wait` is the most
        seconds to wait for the receipt to be `settled`.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        receipt = await self._call(StopTurn(conversation, turn, reason))
        return receipt and await settle(self._call, receipt, give_up)

    async def turns(
        self, conversation: str, *, limit: int = 50, cursor: str | None = None
    ) -> Page[TurnEntry]:
        """List a conversation's turns, newest first."""
        return await self._call(ListTurns(conversation, limit, cursor))
