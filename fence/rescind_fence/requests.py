"""The base class of requests. Routing, access, load shedding and the HTTP API follow from its attributes."""

import functools
from collections.abc import Callable
from enum import IntEnum, StrEnum
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Struct

from rescind_fence import limits, scopes

T = TypeVar("T")

# A field with one of these names has the same limit in any request. They are checked in this order.
_STANDARD_LIMITS: dict[str, Callable[[Any], None]] = {
    "intent": lambda value: limits.name("intent id", value),
    "version": lambda value: limits.between("version", value, 1),
    "epoch": lambda value: limits.between("epoch", value, 1),
    "scope": scopes.check,
    "key": lambda value: limits.name("key", value),
    "ticket": lambda value: limits.identifier("ticket", value),
    "reason": lambda value: limits.text("the reason", value, limits.REASON_BYTES),
    "limit": lambda value: limits.between("limit", value, 1, limits.PAGE_ITEMS),
}


@functools.cache
def _standard_limits(fields: tuple[str, ...]) -> list[tuple[str, Callable[[Any], None]]]:
    return [(field, check) for field, check in _STANDARD_LIMITS.items() if field in fields]


class Role(StrEnum):
    """What a token may do. Every role may read."""

    ADMIN = "admin"
    # Changes and stops intents, submits tasks, and resolves and undoes operations.
    OWNER = "owner"
    # Changes and stops intents on behalf of a policy or an external event.
    SYSTEM = "system"
    # Decides approvals and answers questions.
    REVIEWER = "reviewer"
    VIEWER = "viewer"
    WORKER = "worker"
    # Performs effects for workers that hold no credentials.
    GATEWAY = "gateway"


ADMINS = frozenset({Role.ADMIN})
OWNERS = ADMINS | {Role.OWNER}
STEERERS = OWNERS | {Role.SYSTEM}
REVIEWERS = ADMINS | {Role.REVIEWER}
WORKERS = ADMINS | {Role.WORKER}
PERFORMERS = WORKERS | {Role.GATEWAY}
EVERYONE = frozenset(Role)


class Priority(IntEnum):
    """Under load, a lower number is served sooner and turned away later."""

    STOP = 0
    # Reports on work under way, and the heartbeats that keep it alive.
    REPORT = 1
    WORK = 2
    # Bulk that nobody is waiting on step by step: sweeps, batches, large listings.
    BACKGROUND = 3


class Reads(IntEnum):
    """The bytes that serving a request reads from Redis, if the records are as large as the limits allow."""

    LITTLE = 2**19
    VALUE = 2**20
    PAGE = 8 * 2**20
    SCAN = 16 * 2**20


class Http(NamedTuple):
    """A request's endpoint. Its fields are the path's segments, and then a GET's query or a POST's body."""

    # Such as "GET /intents/{intent}/budget".
    route: str
    # The OpenAPI operation id, which is also the name of the client's method; and the tag.
    name: str
    section: str
    # Fields that are left at their defaults.
    omits: tuple[str, ...] = ()


class Request(Struct, Generic[T], frozen=True):
    """Something to ask of the control plane, which answers with a `T`."""

    method: ClassVar[str]
    roles: ClassVar[frozenset[Role]]
    # A change needs a deadline, and its result is unknown when its answer is lost.
    changes: ClassVar[bool] = False
    priority: ClassVar[Priority] = Priority.WORK
    reads: ClassVar[Reads] = Reads.LITTLE
    # It is not a stop, but it can take access away.
    restricts: ClassVar[bool] = False
    # Its answer would be false if a second Redis primary were at work.
    needs_sole_primary: ClassVar[bool] = False
    # With this, the request's docstring is the endpoint's summary.
    http: ClassVar[Http | None] = None

    def check(self) -> None:
        """Raise `Invalid` for anything past a limit. To check other fields, override it and call `super`."""
        for field, check in _standard_limits(self.__struct_fields__):
            check(getattr(self, field))

    def takes_authority(self) -> bool:
        """Whether it withdraws authority. Such a change is answered only once the journal has it."""
        return self.restricts or (self.changes and self.priority is Priority.STOP)
