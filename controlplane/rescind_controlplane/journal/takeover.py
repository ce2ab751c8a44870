"""A new primary claims a partition in the register, and waits until no lease on an old one is left."""

from functools import partial

from rescind_controlplane.journal.lease import Lease
from rescind_controlplane.journal.register import UNKNOWN, Register
from rescind_fence.errors import Unavailable
from rescind_fence.records.recovery import Continuity
from rescind_fence.rules.recovery import ReplicaReports
from rescind_fence.store.connection import REPLACED

# A replaced primary may claim a partition back once its successor has not been reached for so many seconds.
_ABANDONED = 10.0
_REMEMBERED = 3


class Takeover:
    def __init__(self, lease: Lease, partition: int) -> None:
        self._lease, self._partition = lease, partition

    def replaced(self, state: Continuity) -> bool:
        """Whether this primary was replaced.

        It was not if its data was last verified on its successor, as when a Cluster's slot moves back.
        """
        entry = self._lease.register.of(self._partition)
        return state.identity in entry.replaced and state.verified_on != entry.primary

    def abandoned(self) -> bool:
        return self._lease.unreached_for(self._partition) > _ABANDONED

    async def run(self, state: Continuity, *, unused: bool) -> ReplicaReports:
        """A partition that is `unused` cannot have had a lease under a register that was lost."""
        lease = self._lease
        await lease.renew(partial(self._claim, state))
        claimed_at = lease.register.revision
        self._require_claim(state)
        await lease.request_renewals()
        while not all(lease.expired(id) or (unused and id == UNKNOWN) for id in self._silent(claimed_at)):
            await lease.refresh()
        await lease.renew(partial(self._confirm, state))
        self._require_claim(state)
        entry, members = lease.register.of(self._partition), lease.register.members.values()
        silent = any(id != UNKNOWN for id in self._silent(claimed_at))
        reports = ReplicaReports(
            entry.position, entry.stamped, entry.stop, silent, any(m.left for m in members)
        )
        await lease.request_renewals()
        return reports

    def _silent(self, claimed_at: int) -> list[str]:
        members = self._lease.register.members.items()
        return [id for id, member in members if member.renewed < claimed_at and not member.left]

    def _require_claim(self, state: Continuity) -> None:
        if self._lease.primary(self._partition) != state.identity:
            raise Unavailable(REPLACED)

    def _claim(self, state: Continuity, found: Register) -> None:
        entry = found.of(self._partition)
        if entry.primary != state.identity and (self.abandoned() or not self.replaced(state)):
            earlier = (id for id in (entry.primary, *entry.replaced) if id not in ("", state.identity))
            entry.primary, entry.replaced, entry.alone = state.identity, tuple(earlier)[:_REMEMBERED], False
            entry.reached = found.revision

    def _confirm(self, state: Continuity, found: Register) -> None:
        entry = found.of(self._partition)
        entry.alone |= entry.primary == state.identity
