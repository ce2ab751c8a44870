"""The state of each partition after a failover, and the requests for recovering from lost data."""

from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.operations import Admit
from rescind_fence.requests import ADMINS, PERFORMERS, Priority, Request


class PartitionStatus(Struct, frozen=True):
    """Whether one partition of the store admits work, and how far it is ahead of the journal."""

    partition: int
    # It has been compared with the journal since its primary last changed. Until then it only takes cancels.
    verified: bool
    # Why it was closed, if it was. One that is not verified admits nothing either.
    closed: str
    needs_admin: bool
    # Rises each time that the partition is verified on a new primary.
    generation: int
    # The latest generation that began with a loss; 0 if none has.
    incarnation: int
    # Transactions that the journal does not have yet.
    unjournalled: int


def why_closed(status: PartitionStatus) -> str:
    """Empty if the partition admits work."""
    return status.closed or ("" if status.verified else "it has yet to be compared with the journal")


class ListPartitions(Request[list[PartitionStatus]], frozen=True):
    method = "store.partitions"
    roles = ADMINS
    priority = Priority.STOP


class Ruling(StrEnum):
    # Go on with what there is, and cast doubt on every intent.
    ACCEPT_LOSS = "accept_loss"
    # It was the journal that lost data, and Redis has everything.
    NOTHING_LOST = "nothing_lost"


class Recover(Request[list[int]], frozen=True):
    """Decides for every partition that needs an admin, and answers with their numbers."""

    method = "store.recover"
    changes = True
    roles = ADMINS
    priority = Priority.REPORT

    ruling: Ruling
    reason: str

    def check(self) -> None:
        limits.statement("the reason", self.reason)


class Redeclare(Request[bool], frozen=True):
    """Puts an admission back in the ledger if a loss took it, and says whether it did. It grants nothing."""

    method = "operation.redeclare"
    changes = True
    roles = PERFORMERS
    priority = Priority.REPORT

    admit: Admit
    ticket: str
    attempt: int

    def check(self) -> None:
        self.admit.check()
        super().check()
        limits.between("attempt", self.attempt, 1, limits.ATTEMPTS)
