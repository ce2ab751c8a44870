"""What the last event of a streamed turn says. A browser reads it, so it has no keys or arguments."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rescind import Client, OperationEntry, ReasonCode, Refused, Revoked, State, StopKind, Turn, Unavailable
from rescind._shared.backoff import backoff
from rescind_fence.model.operations import OPEN_STATES

_LISTED = 50
_LONGEST_POLL_SECONDS = 0.25
_STOPS = {StopKind.SUPERSEDED: "interrupted", StopKind.LEASE_LOST: "lease_lost"}
_REFUSALS: dict[str, str] = {ReasonCode.CONVERSATION_BUSY: "busy", ReasonCode.DUPLICATE_MESSAGE: "duplicate"}
_UNKNOWN = "May have taken effect"
_WORDS: dict[str, str] = {
    State.COMMITTED: "Took effect",
    State.PARTIAL: "Partly took effect",
    State.COMPENSATED: "Took effect, and was undone",
    State.NOT_COMMITTED: "Had no effect",
    "failed": "Failed, and may have changed something first",
}


class Done(NamedTuple):
    """What is known of a turn's work."""

    operations: Sequence[OperationEntry] = ()
    # The list is whole, and nothing acted outside the gate, as far as is known.
    whole: bool = True
    # A receipt vouches for it, or the turn never began.
    certain: bool = False


NOTHING = Done(certain=True)


def reason_for(error: BaseException | None, turn: Turn | None) -> str:
    """`turn` is None if it never opened. Once it has, a refusal or another run's stop is its own failure."""
    if error is None:
        return "finished"
    if isinstance(error, Revoked) and (turn is None or turn.token.revoked):
        return _STOPS.get(error.kind, "stopped")
    if isinstance(error, Refused) and turn is None:
        return _REFUSALS.get(error.decision.reason_code, "refused")
    return "unavailable" if isinstance(error, Unavailable) else "failed"


async def from_receipt(client: Client, intent: str, epoch: int, wait: float) -> Done:
    receipt = await client.receipt(intent, epoch=epoch, wait=wait)
    whole = not (receipt.cursor or receipt.incomplete or receipt.unfenced)
    return Done(receipt.operations, whole, receipt.certain and whole)


async def from_ledger(client: Client, turn: Turn, wait: float) -> Done:
    """For a turn with no receipt of its own. Stopping it to get one would void its approvals."""
    give_up, pauses = time.monotonic() + wait, backoff(0.01, _LONGEST_POLL_SECONDS)
    while True:
        page = await client.operations(turn._state.intent, since=turn.epoch, limit=_LISTED)
        own = [operation for operation in page if operation.version <= turn.version]
        left = give_up - time.monotonic()
        if left <= 0 or not any(map(_about_to_settle, own)):
            return Done(own, not (page.cursor or turn._state.progress.unfenced))
        await asyncio.sleep(min(next(pauses), left))


def _about_to_settle(operation: OperationEntry) -> bool:
    return operation.state in OPEN_STATES and not (operation.failed or operation.needs_person)


def describe(done: Done | None) -> dict[str, object]:
    """The event's fields on what had been done. `done` is None if that could not be found out."""
    if done is None:
        return {"actions": None, "certain": False, "summary": "It is not known what had been done."}
    actions = [(it.effect, "failed" if it.failed else str(it.state)) for it in done.operations]
    names: dict[str, Counter[str]] = {}
    for name, state in actions:
        names.setdefault(_WORDS.get(state, _UNKNOWN), Counter())[name] += 1
    sentences = [f"{words}: {_listed(counts)}." for words, counts in names.items()]
    if not done.whole:
        sentences.append("Actions that are not listed here may have taken effect.")
    otherwise = "Nothing took effect." if done.certain else "No action is on record."
    return {
        "actions": [{"name": name, "state": state} for name, state in actions],
        "certain": done.certain,
        "summary": " ".join(sentences) or otherwise,
    }


def _listed(counts: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())
