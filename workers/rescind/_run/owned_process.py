"""A process tree in a run's keeping: it ends with a stop of its scope, and outlives only a success."""

import asyncio
from typing import Any

from rescind._cancellation.stop_window import StopWindow
from rescind._processes.process_tree import ProcessTree
from rescind._run.state import GENTLE, RunState
from rescind_fence import scopes
from rescind_fence.model.intents import StopKind


def window_for(run_state: RunState) -> StopWindow:
    """The run's own opens only when all of the run is stopped."""
    return run_state.window if run_state.window.is_open else StopWindow(run_state.window.seconds)


class OwnedProcess:
    def __init__(
        self, tree: ProcessTree, run_state: RunState, scope: str, *, may_finish: bool = False
    ) -> None:
        """`may_finish` says whether a gentle stop lets the program itself."""
        self._tree, self._state, self._scope, self._may_finish = tree, run_state, scope, may_finish
        # The program had not exited when it was told to.
        self.cut_short = False
        self._stopping = False
        self._urgent = asyncio.Event()
        run_state.on_revocation.add(self._hear)
        run_state.on_no_success.add(self._stop)
        run_state.on_end.append(self._release_or_kill)
        tree.ended.add_done_callback(self._forget)

    def _hear(self, scope: str, kind: StopKind) -> None:
        if scopes.covers(scope, self._scope):
            self._stop(gently=kind in GENTLE and self._may_be_needed())

    def _may_be_needed(self) -> bool:
        """By a step that may finish, as tests need the server that was started for them."""
        run_state = self._state
        if run_state.authority.mandate.speculative:
            return False
        if not self._tree.exited.done():
            return self._may_finish
        return any(
            scopes.overlap(step.scope, self._scope) is not None for step in run_state.progress.open_steps
        )

    def _stop(self, *, gently: bool = False) -> None:
        if not gently:
            self._urgent.set()
        if not self._stopping:
            self._stopping, run_state = True, self._state
            # As with an effect under way, the run has not ended until this has.
            run_state.effects.adopt(run_state.session.effects.spawn(self._end(window_for(run_state))))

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
