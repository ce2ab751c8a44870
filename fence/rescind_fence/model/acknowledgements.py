"""What an agent has read and acknowledged, for the processes that act for it. It permits nothing."""

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import WORKERS, Reads, Request


class Seen(Struct, frozen=True):
    """A version, and the keys of operations that earlier versions committed."""

    version: int = 0
    keys: tuple[str, ...] = ()

    def plus(self, later: "Seen") -> "Seen":
        keys = (*(key for key in self.keys if key not in later.keys), *dict.fromkeys(later.keys))
        return Seen(max(self.version, later.version), keys[-limits.NAMED_KEYS :])


class Acknowledgements(Struct, frozen=True):
    read: Seen = Seen()
    acknowledged: Seen = Seen()
    # Counts the intent's changes to these, for all its agents.
    sequence: int = 0


class GetAcknowledgements(Request[Acknowledgements], frozen=True):
    """Empty if the agent's last change was no later than `after`. `sequence` is the intent's latest."""

    method = "acknowledgements.get"
    roles = WORKERS
    reads = Reads.VALUE

    intent: str
    agent: str
    after: int = 0

    def check(self) -> None:
        super().check()
        limits.name("the agent's name", self.agent)


class AddAcknowledgements(Request[None], frozen=True):
    """What the agent had up to `after` is dropped, since that was an earlier agent of the same name."""

    method = "acknowledgements.add"
    changes = True
    roles = WORKERS

    intent: str
    agent: str
    read: Seen = Seen()
    acknowledged: Seen = Seen()
    after: int = 0

    def check(self) -> None:
        super().check()
        limits.name("the agent's name", self.agent)
        for seen in (self.read, self.acknowledged):
            limits.between("the version", seen.version, 0, 2**40)
            limits.names("key", seen.keys, limits.NAMED_KEYS)
