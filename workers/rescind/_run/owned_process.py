"""A process tree in a run's keeping: it ends with a stop of its scope, and outlives only a success."""

import asyncio
from typing import Any

from rescind._cancellation.stop_window import Window
from rescind._processes.process_tree import ProcessTree
from rescind._run.state import GENTLE, Holder
from rescind_fence import scopes
from rescind_fence.model.intents import StopKind


def window_for(holder: Holder) -> Window:
    """The run's own opens only when all of the run is stopped."""
    return holder.window if holder.window.is_open else Window(holder.window.seconds)


class Custody:
    def __init__(self, tree: ProcessTree, holder: Holder, scope: str, *, may_finish: bool = False) -> None:
        """`may_finish` says whether a gentle stop lets the program itself."""
        self._tree, self._holder, self._scope, self._may_finish = tree, holder, scope, may_finish
        # The program had not exited when it was told to.
        self.cut_short = False
        self._stopping = False
        self._urgent = asyncio.Event()
        holder.on_revocation.add(self._hear)
        holder.on_no_success.add(self._stop)
        holder.on_end.append(self._let_go)
        tree.ended.add_done_callback(self._forget)

    def _hear(self, scope: str, kind: StopKind) -> None:
        if scopes.covers(scope, self._scope):
            self._stop(gently=kind in GENTLE and self._may_be_needed())

    def _may_be_needed(self) -> bool:
        """By a step that may finish, as tests need the server that was started for them."""
        holder = self._holder
        if holder.authority.mandate.speculative:
            return False
        if not self._tree.exited.done():
            return self._may_finish
        return any(scopes.overlap(step.scope, self._scope) is not None for step in holder.memory.open_steps)

    def _stop(self, *, gently: bool = False) -> None:
        if not gently:
            self._urgent.set()
        if not self._stopping:
            self._stopping, holder = True, self._holder
            # As with an effect under way, the run has not ended until this has.
            holder.effects.adopt(holder.session.effects.spawn(self._end(window_for(holder))))

    async def _end(self, window: Window) -> None:
        if not self._urgent.is_set():
            reasons = (self._urgent.wait(), self._holder.underway.wait(), window.passed())
            waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(reason) for reason in reasons]
            try:
                await asyncio.wait([*waits, self._tree.ended], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
        self.cut_short = not self._tree.exited.done()
        await self._tree.stop(window)

    def _let_go(self) -> None:
        if self._holder.session.inherited:
            return
        if self._stopping or self._holder.token.revoked:
            self._tree.kill()
        else:
            self._tree.release()

    def _forget(self, _: object) -> None:
        self._holder.on_revocation.discard(self._hear)
        self._holder.on_no_success.discard(self._stop)
        self._holder.on_end.remove(self._let_go)
