"""Declaring what a run can do outside the gate."""

from rescind_fence import limits
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import WORKERS, Request

# Among a receipt's `unfenced`: the work could do anything at all, whatever was stopped.
OBSERVE_ONLY = "(observe-only mode)"
# The same: a conversation's earlier turns are in another intent's archive.
ARCHIVED_TURNS = "(archived turns)"


class DeclareUnfenced(Request[Decision | None], frozen=True):
    """Made before the ability is used, and refused like an admission, so no receipt can lack it."""

    method = "run.unfenced"
    changes = True
    roles = WORKERS
    needs_sole_primary = True

    authority: Authority
    scope: str
    names: tuple[str, ...]

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.names("unfenced name", self.names, limits.NAMED_KEYS)
