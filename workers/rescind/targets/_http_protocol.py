"""The header protocol of sealable services: its names, its one record per key, and its rules. No I/O."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from rescind import _values
from rescind_fence.errors import Invalid

KEY = "idempotency-key"
ATTEMPT = "rescind-attempt"
SEAL = "rescind-seal"
OUTCOME = "rescind-outcome"
# Sent to the operation's own URL, so that it is routed to the same records. A service that has never
# heard of seals does nothing on this method, whereas it would carry out a POST.
SEAL_METHOD = "OPTIONS"


class Outcome(StrEnum):
    COMMITTED = "committed"
    SEALED = "sealed"
    UNKNOWN = "unknown"
    REJECTED = "rejected"


class Response(Struct, frozen=True):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class Record(Struct, frozen=True, omit_defaults=True):
    # Keys are not kept apart by caller: a seal under another name would find nothing, and say "absent".
    caller: str
    # Never falls. No attempt up to this one was applied, or ever will be.
    sealed_through: int = 0
    # The attempt whose handler was started and not seen to end well. Time never clears it.
    running: int | None = None
    digest: str = ""
    # Set once, on commit.
    response: Response | None = None


class Answer(Struct, frozen=True):
    outcome: Outcome
    response: Response


def say(outcome: Outcome, status: int, text: str) -> Answer:
    return Answer(outcome, Response(status, [(b"content-type", b"text/plain; charset=utf-8")], text.encode()))


_NOT_YOURS = say(Outcome.REJECTED, 403, "this idempotency key belongs to another caller")
_RUNNING = say(Outcome.UNKNOWN, 409, "a request with this key was started, and has not been seen to end")
_SEALED = say(Outcome.SEALED, 200, "it was not applied, and now cannot be")


def begin(record: Record, caller: str, attempt: int, digest: str) -> tuple[Record, Answer | None]:
    """With no answer, the handler is to run once the new record is durable."""
    if record.caller != caller:
        return record, _NOT_YOURS
    # Ahead of the replay, or a late attempt would claim its successor's commit as a second one.
    if attempt <= record.sealed_through:
        return record, say(Outcome.SEALED, 410, "this attempt has been sealed")
    if record.running is not None:
        return record, _RUNNING
    if record.response is None:
        return replace(record, running=attempt, digest=digest), None
    if record.digest != digest:
        return record, say(Outcome.REJECTED, 422, "this idempotency key was used for another request")
    return record, Answer(Outcome.COMMITTED, record.response)


def finish(record: Record, response: Response, refusals: frozenset[int]) -> tuple[Record, Answer]:
    if record.running is not None and says_done(response.status):
        kept = replace(response, headers=[h for h in response.headers if h[0] != b"set-cookie"])
        # The commit is this attempt's, so no earlier one may be handed it.
        done = replace(record, sealed_through=record.running - 1, running=None, response=kept)
        return done, Answer(Outcome.COMMITTED, response)
    if record.running is not None and response.status in refusals:
        # Sealed as well as refused, so that a copy still in the network cannot be applied later.
        return Record(record.caller, sealed_through=record.running), Answer(Outcome.SEALED, response)
    return record, Answer(Outcome.UNKNOWN, response)


def seal(record: Record, caller: str, attempt: int) -> tuple[Record, Answer]:
    if record.caller != caller:
        return record, _NOT_YOURS
    # Whatever a retry has done since. Claiming that would overturn a receipt that was true.
    if attempt <= record.sealed_through:
        return record, _SEALED
    if record.running is not None:
        return record, _RUNNING
    if record.response is not None:
        return record, Answer(Outcome.COMMITTED, record.response)
    return replace(record, sealed_through=attempt), _SEALED


def says_done(status: int) -> bool:
    """202 promises only that the work may be done later."""
    return 200 <= status < 300 and status != 202


def refusals_of(statuses: Iterable[int]) -> frozenset[int]:
    given = _values.sequence("refusals", statuses)
    for status in given:
        if not isinstance(status, int) or not 400 <= status < 500:
            raise Invalid(f"refusals takes 4xx statuses; {status!r} cannot prove that nothing was applied")
    return frozenset(given)
