"""How a conversation and its turns are stored, beside the intent that they belong to."""

from msgspec import Struct

from rescind_fence.model.intents import Revocation, TurnRef
from rescind_fence.transactions import IntentKeys, Query, Stored, codec, index, queries
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.steps import Add, Equals, Guard, Join, Keep, Put, Remove, Write

_CONVERSATION = "conversation"
_TURN = "turn\0"
# How long a Stop waits for a message that it has overtaken.
_EARLY_STOP = 86_400_000


class Turn(Struct, frozen=True, omit_defaults=True):
    id: str
    number: int
    # The start of its message.
    text: str
    at: int
    # Its latest run, which may have yet to open.
    run: str
    # When its caller last asked for it to start, or was told that it had.
    seen: int
    # 0 until it has begun.
    version: int = 0
    epoch: int = 0
    # The epoch of the revocation whose receipt is this turn's.
    closed_by: int = 0
    # A run of it has been handed to the program, with its briefing.
    handed: bool = False
    # It never began, since it was stopped; or since its caller was no longer asking.
    dropped_by: Revocation | None = None
    lapsed: bool = False

    @property
    def ref(self) -> TurnRef:
        return TurnRef(self.id, self.number, self.version, self.epoch)


class Conversation(Struct, frozen=True, omit_defaults=True):
    # How many messages it has had, and after how many quiet milliseconds it ends.
    count: int = 0
    idle: int = 0
    # The latest turn to have begun, and those that wait, in order.
    current: Turn | None = None
    waiting: tuple[Turn, ...] = ()
    # The run before the current one; and the version of the last that finished, or else of the first.
    previous: tuple[str, int] = ("", 0)
    # The first epoch of the turns whose work a model has yet to be told of; 0 if there are none.
    cut_short_from: int = 0


def conversation(keys: IntentKeys) -> Query[Stored[Conversation] | None]:
    return queries.stored(keys.values, _CONVERSATION, Conversation)


def unchanged(keys: IntentKeys, seen: Stored[Conversation] | None) -> Guard:
    """Every write of a turn also writes its conversation, so this stands for them all."""
    return Equals(keys.values, _CONVERSATION, seen.text if seen else None)


def save(keys: IntentKeys, after: Conversation) -> Write:
    return Put(keys.values, _CONVERSATION, codec.dump(after))


def turn(keys: IntentKeys, id: str) -> Query[Turn | None]:
    return queries.record(keys.values, _TURN + id, Turn)


def save_turn(keys: IntentKeys, after: Turn) -> list[Write]:
    return [Put(keys.values, _TURN + after.id, codec.dump(after)), Add(keys.index, _listed(after))]


def unlist(keys: IntentKeys, before: Turn) -> Write:
    return Remove(keys.index, _listed(before))


def newest(keys: IntentKeys, cursor: str | None, limit: int) -> Query[list[tuple[str, Turn]]]:
    spans = index.resume([index.starting(_TURN)], cursor)
    return queries.rows(Join(keys.index, spans, limit, keys.values, _TURN), codec.parser(Turn))


def early_stop(keys: IntentKeys, id: str) -> Query[Revocation | None]:
    """A Stop that came before the message that it names."""
    return queries.text(_early_stop_key(keys, id)).map(
        lambda found: codec.parser(Revocation)(found) if found else None
    )


def no_early_stop(keys: IntentKeys, id: str) -> Guard:
    return Equals(_early_stop_key(keys, id), None, None)


def save_early_stop(keys: IntentKeys, id: str, stop: Revocation) -> Write:
    return Keep(_early_stop_key(keys, id), codec.dump(stop), _EARLY_STOP)


def end_when_idle(keys: IntentKeys, due: int) -> Write:
    return Job.of("idle", keys, "").schedule(keys.partition.jobs, due, Rank.COLLECT)


def _early_stop_key(keys: IntentKeys, id: str) -> str:
    """Not among the intent's own keys, since there may be no intent yet."""
    return keys.partition.key("early-stop", keys.tenant, keys.id, id)


def _listed(seen: Turn) -> str:
    return _TURN + index.join(index.age(seen.number), seen.id)
