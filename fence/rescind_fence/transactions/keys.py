"""Every Redis key. The partition is the hash tag, so whatever one transaction touches shares a slot."""

import functools
import hashlib
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

# Where the things that belong to no intent are kept.
HOME = 0
# What `_part` leaves as it is.
_is_plain = re.compile(r"[\w.~-]*", re.ASCII).fullmatch


def partition_of(tenant: str, intent: str, partitions: int) -> int:
    digest = hashlib.sha256(f"{tenant}\0{intent}".encode()).digest()
    return int.from_bytes(digest[:8]) % partitions


@functools.lru_cache(maxsize=1024)
def _part(name: str) -> str:
    """Users' text, with no colon or brace left in it."""
    return quote(name, safe="")


def topics_of(outbox: str) -> str:
    """`txn.lua` derives this name too."""
    return f"{outbox}-topics"


class PartitionKeys:
    __slots__ = ("_prefix", "continuity", "jobs", "lanes", "leased", "log", "number", "outbox", "tenants")

    def __init__(self, number: int) -> None:
        self.number = number
        self._prefix = f"rescind:{{{number}}}"
        self.outbox = self.key("outbox")
        # Its position, and the primary on which that was last compared with the journal.
        self.continuity = self.key("continuity")
        # Transactions that the journal does not have yet.
        self.log = self.key("log")
        self.tenants = self.key("tenants")
        self.jobs = self.key("chores")
        # Which queues of checks have jobs, each scored no later than its earliest.
        self.lanes = self.key("lanes")
        # The live runs of each lease.
        self.leased = self.key("leased")

    def key(self, kind: str, *names: str) -> str:
        return ":".join([self._prefix, kind, *map(_part, names)])

    @property
    def topics(self) -> str:
        """The topics of the outbox's latest events, relayed or not."""
        return topics_of(self.outbox)

    def checks(self, tenant: str, target: str, effect: str) -> str:
        return self.key("inquiries", tenant, target, effect)

    def ready(self, tenant: str, task: str) -> str:
        """The subqueues of tasks with this name, each scored no later than its earliest task."""
        return self.key("ready", tenant, task)

    def reserved(self, tenant: str, kind: str) -> str:
        """Admission slots that are promised to tasks not yet started, each scored with when that lapses."""
        return self.key("reserved", tenant, kind)

    def groups(self, tenant: str) -> str:
        """This partition's copies of a tenant's group fences, and of which policy is in force."""
        return self.key("groups", tenant)

    def intents(self, tenant: str) -> str:
        """A tenant's listings: intents, group members, operations, the inbox, queues and slots."""
        return self.key("intents", tenant)

    def states(self, tenant: str, intents: Iterable[str]) -> list[str]:
        """The `state` of each one's `IntentKeys`, for a scan that needs none of their other keys."""
        prefix = self.key("intent", tenant)
        return [f"{prefix}:{id if _is_plain(id) else _part(id)}:state" for id in intents]

    def feed(self, tenant: str) -> str:
        """Pointers to a tenant's latest events, in the order in which they were written."""
        return self.key("feed", tenant)

    def tombstones(self, tenant: str) -> str:
        """What is left of each archived intent, by its id."""
        return self.key("tombstones", tenant)

    def lease(self, tenant: str, actor: str, session: str) -> str:
        return f"{self._prefix}:lease:{_part(tenant)}:{_part(actor)}:{session}"

    def idempotency(self, tenant: str, actor: str, key: str) -> str:
        return self.key("idempotency", tenant, actor, key)

    def answer(self, tenant: str, actor: str, request: str) -> str:
        return f"{self._prefix}:answer:{_part(tenant)}:{_part(actor)}:{request}"


class IntentKeys:
    __slots__ = (
        "_prefix",
        "groups",
        "history",
        "id",
        "index",
        "operations",
        "partition",
        "runs",
        "state",
        "tenant",
        "values",
    )

    def __init__(self, partition: PartitionKeys, tenant: str, intent: str, kind: str = "intent") -> None:
        self.partition = partition
        self.tenant = tenant
        self.id = intent
        self.groups = partition.groups(tenant)
        prefix = self._prefix = partition.key(kind, tenant, intent)
        # The head, past versions, revocations, fences, budgets and tasks.
        self.state = f"{prefix}:state"
        self.runs = f"{prefix}:runs"
        self.operations = f"{prefix}:operations"
        # Arguments and results, apart from the ledger so that they can be erased without it.
        self.values = f"{prefix}:values"
        self.index = f"{prefix}:index"
        self.history = f"{prefix}:history"

    def subqueue(self, name: str) -> str:
        return f"{self._prefix}:line:{hashlib.sha256(name.encode()).hexdigest()[:16]}"

    def mailbox(self, name: str) -> str:
        return f"{self._prefix}:mailbox:{_part(name)}"


@functools.lru_cache(maxsize=16384)
def tombstone_over(key: str) -> tuple[str, str] | None:
    """For a key of an intent's own, the key and field where that intent's tombstone would be."""
    product, partition, kind, *names = key.split(":", 5)
    return (f"{product}:{partition}:tombstones:{names[0]}", unquote(names[1])) if kind == "intent" else None


@functools.lru_cache(maxsize=16384)
def feed_over(key: str) -> tuple[str, str, bool] | None:
    """For the key of a history: its tenant's feed, whose history it is, and whether that is a group."""
    product, partition, kind, *names = key.split(":")
    if (of_group := kind == "group-history") or (kind == "intent" and names[2:] == ["history"]):
        return f"{product}:{partition}:feed:{names[0]}", unquote(names[1]), of_group
    return None


def intent_over(partition: PartitionKeys, key: str) -> IntentKeys | None:
    """For the key of an intent's state or history, all of that intent's keys."""
    _, _, kind, *names = key.split(":")
    if kind == "intent" and names[2:] in (["state"], ["history"]):
        return IntentKeys(partition, unquote(names[0]), unquote(names[1]))
    return None


_home = PartitionKeys(HOME)
LAYOUT = _home.key("layout")
TOKENS = _home.key("tokens")
ADMISSION_LIMITS = _home.key("admission-limits")
TOKEN_INDEX = _home.key("token-index")


def answerers(tenant: str, effect: str, target: str) -> str:
    """The processes that can probe, seal or abort an effect."""
    return _home.key("answerers", tenant, effect, target)


def performers(tenant: str, effect: str, target: str) -> str:
    return _home.key("performers", tenant, effect, target)


def gateways(tenant: str, effect: str, target: str) -> str:
    return _home.key("gateways", tenant, effect, target)


def groups(tenant: str) -> str:
    return _home.key("group-originals", tenant)


def policies(tenant: str) -> str:
    return _home.key("policies", tenant)


def group_index(tenant: str) -> str:
    return _home.key("group-index", tenant)


def group_history(tenant: str, group: str) -> str:
    return _home.key("group-history", tenant, group)


def target_lease(tenant: str, target: str) -> str:
    """Holds the id of the reconciler that may send checks to a target."""
    return _home.key("charge", tenant, target)


def admitting(tenant: str) -> str:
    """Holds the id of the request that may give out a tenant's admission slots."""
    return _home.key("admitting", tenant)
