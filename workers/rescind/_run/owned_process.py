"""Ties a process tree to a run. It is ended by a stop of its scope, and outlives the run only on success."""

import asyncio
from typing import Any

from rescind._cancellation.stop_window import StopWindow
from rescind._processes.process_tree import ProcessTree
from rescind._run.state import GENTLE, RunState
from rescind_fence import scopes
from rescind_fence.model.intents import StopKind


def window_for(state: RunState) -> StopWindow:
    """The run's own stop window if the whole run is stopped, or else a new one of the same length."""
    return state.window if state.window.is_open else StopWindow(state.window.seconds)


class OwnedProcess:
    def __init__(self, tree: ProcessTree, state: RunState, scope: str, *, may_finish: bool = False) -> None:
        """`may_finish` says whether a pause or a drain lets the program finish within the stop window."""
        self._tree, self._state, self._scope, self._may_finish = tree, state, scope, may_finish
        # The program had not exited when it was told to.
        self.cut_short = False
        self._stopping = False
        self._urgent = asyncio.Event()
        state.on_revocation.add(self._hear)
        state.on_no_success.add(self._stop)
        state.on_end.append(self._release_or_kill)
        tree.ended.add_done_callback(self._forget)

    def _hear(self, scope: str, kind: StopKind) -> None:
        if scopes.covers(scope, self._scope):
            self._stop(gently=kind in GENTLE and self._may_be_needed())

    def _may_be_needed(self) -> bool:
        """Whether a step that may finish could need it, as tests need the server started for them."""
        state = self._state
        if state.authority.mandate.speculative:
            return False
        if not self._tree.exited.done():
            return self._may_finish
        return any(scopes.overlap(step.scope, self._scope) is not None for step in state.progress.open_steps)

    def _stop(self, *, gently: bool = False) -> None:
        if not gently:
            self._urgent.set()
        if not self._stopping:
            self._stopping, state = True, self._state
            # As with an effect under way, the run has not ended until this has.
            state.effects.adopt(state.session.effects.spawn(self._end(window_for(state))))

    async def _end(self, window: StopWindow) -> None:
        if not self._urgent.is_set():
            reasons = (self._urgent.wait(), self._state.activities.wait(), window.passed())
            waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(reason) for reason in reasons]
            try:
                await asyncio.wait([*waits, self._tree.ended], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
        self.cut_short = not self._tree.exited.done()
        await self._tree.stop(window)

    def _release_or_kill(self) -> None:
        if self._state.session.inherited:
            return
        if self._stopping or self._state.token.revoked:
            self._tree.kill()
        else:
            self._tree.release()

    def _forget(self, _: object) -> None:
        self._state.on_revocation.discard(self._hear)
        self._state.on_no_success.discard(self._stop)
        self._state.on_end.remove(self._release_or_kill)
