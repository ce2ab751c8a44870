"""The gate for clean-up. An errand that is due stands in for a run, so no fence or budget stops it."""

from msgspec.structs import replace

from rescind_fence.cleanups import records
from rescind_fence.cleanups.records import Errand, Progress
from rescind_fence.operations.gate import Gate, Scene
from rescind_fence.refusals import Decision, ReasonCode, refuse
from rescind_fence.store.codec import Stored
from rescind_fence.store.txn import Guard


class CleanupGate(Gate):
    """Holds, policy and the operation's key still apply."""

    # As it was when the scene was read.
    errand: Stored[Errand] | None = None

    def unauthorised(self, scene: Scene) -> Decision | None:
        request, due = self.request, self.errand.record if self.errand else None
        if scene.standing.epoch is None:
            return super().unauthorised(scene)
        asked = replace(request.authority, labels=()), request.scope, self.fingerprint
        if (
            due
            and due.progress is Progress.DUE
            and asked == (due.authority, due.authority.scope, due.fingerprint)
            # A compensation may have gained a seal since the operation that it undoes.
            and (due.authority.mandate.undoes or request.effect == due.effect)
            and request.hold is None
        ):
            return None
        return refuse(ReasonCode.NOT_DELEGATED, "no such clean-up is due")

    def _authorised(self) -> list[Guard]:
        return [records.unchanged(self.keys, self.request.key, self.errand)]

    def _obstacle(self, scene: Scene) -> Decision | None:
        return None

    def _no_obstacle(self, scene: Scene) -> list[Guard]:
        return []
