"""Which members a group's receipt may count without reading them, and what each then adds to it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from rescind_fence.model.groups import TENANT, Action, GroupEvent, GroupFence, latest_stop
from rescind_fence.model.intents import Revocation
from rescind_fence.records import group_summaries as records
from rescind_fence.records.runs import RunState
from rescind_fence.rules.groups import Account
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.transactions import IntentKeys, Txn


class Standing(StrEnum):
    """How a member that did nothing stands to a stop."""

    STOPPED = "stopped"
    # By an earlier stop of the same group, or of the tenant if this is the tenant's.
    STOPPED_EARLIER = "earlier"
    ALREADY_ENDED = "ended"
    CREATED_SINCE = "since"


class Summary(NamedTuple):
    """All that a member adds to a receipt, if it has no operation, clean-up, live run or doubt."""

    standing: Standing
    stopped_runs: int = 0
    dropped_tasks: int = 0

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Summary":
        standing, runs, tasks = text.split(" ")
        return cls(Standing(standing), int(runs), int(tasks))


class Reading(NamedTuple):
    """A group, and the stop that its receipt is of."""

    group: str
    stop: Revocation
    # For the group and for the tenant: no cancel but `stop` came after this generation.
    uncancelled_since: tuple[int, int]

    def of_unused(self, text: str) -> Summary | None:
        """For a member that was created at these generations. None if an earlier cancel may have ended it."""
        own, tenant = map(int, text.split(" "))
        if (own if self.stop.group else tenant) >= self.stop.generation:
            return Summary(Standing.CREATED_SINCE)
        clear = own >= self.uncancelled_since[0] and tenant >= self.uncancelled_since[1]
        return Summary(Standing.STOPPED) if clear else None


def stop_name(stop: Revocation) -> str:
    return f"{'g' if stop.group else 't'}{stop.generation}"


def uncancelled_since(fence: GroupFence | None, history: Sequence[GroupEvent], stop: Revocation) -> int:
    """A fence has just its latest cancel. Any change that the history does not show may have been another."""
    if fence is None or fence.cancel != stop:
        return fence.cancel.generation if fence and fence.cancel else 0
    harmless = {event.generation for event in history if event.action != Action.CANCEL}
    generation = stop.generation - 1
    while generation in harmless:
        generation -= 1
    return generation


def summary_of(account: Account | str, group: str, stop: Revocation) -> Summary | None:
    """None if it has something to say, or could come to have without a change to the intent."""
    if isinstance(account, str):
        return Summary(Standing.CREATED_SINCE)
    tally = account.tally
    # A run that was lost may yet say that it has stopped.
    if account.eventful or account.reopened or sum(tally.runs.values()) > tally.runs[RunState.ENDED]:
        return None
    return _summary(account.cause, group, stop, tally.runs[RunState.ENDED], tally.dropped_tasks)


def to_summarise(edit: Edit, era: int) -> list[tuple[str, Revocation]]:
    """As its last pending stop is applied: the groups whose receipt is of that, and would read the member."""
    pending = [stop for membership in edit.state.groups for stop in membership.pending]
    fences = {membership.group: membership.fence for membership in edit.state.groups}
    # A stop that finds it unused and not ended is one that `Reading.of_unused` allows for.
    unused = edit.state.summaries if edit.revocation else ()
    return [
        (group, pending[0])
        for group, fence in fences.items()
        if pending == [latest_stop(fence, fences.get(TENANT))]
        and not any(summary.startswith(records.prefix(group, era, records.UNUSED)) for summary in unused)
    ]


def save_with_stop(edit: Edit, era: int, cause: Revocation, dropped: int) -> Txn:
    """For an idle member, in the transaction that applies the stop. It had no run for `cause` to stop."""
    txn = Txn()
    for group, stop in to_summarise(edit, era):
        made = _summary(cause, group, stop, 0, dropped)
        txn.include(save(edit.keys, edit.state.summaries, era, group, stop, made))
    return txn


def _summary(cause: Revocation, group: str, stop: Revocation, runs: int, dropped: int) -> Summary:
    if cause.group not in (group, stop.group):
        return Summary(Standing.ALREADY_ENDED)
    if not cause.is_group_stop(stop):
        return Summary(Standing.STOPPED_EARLIER)
    return Summary(Standing.STOPPED, runs, dropped)


def save(keys: IntentKeys, seen: Sequence[str], era: int, group: str, stop: Revocation, made: Summary) -> Txn:
    """The caller guards the revision at which it read the member, and read `era` no later than that."""
    txn = records.remove(keys, seen, [summary for summary in seen if records.group_of(summary) == group])
    txn.write(*records.add(keys, f"{records.prefix(group, era, stop_name(stop))}{made}"))
    return txn
