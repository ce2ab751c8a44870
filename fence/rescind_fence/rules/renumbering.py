"""Keeps each sequence number to one event when the journal is replayed onto a history that it did not follow.

An event's sequence comes from its position in the history, and the journal records neither. So after a gap,
the events that follow would take the numbers of those that are missing. They get unused numbers instead.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rescind_fence.model.history import EventKind
from rescind_fence.records import history
from rescind_fence.records.history import Skips
from rescind_fence.transactions import IntentKeys, PartitionKeys, Query, positions, system, together
from rescind_fence.transactions.keys import intent_over
from rescind_fence.transactions.pointers import Origin
from rescind_fence.transactions.steps import Append, Move, Write

Replayed = tuple[Origin, Write]

# Added writes count as the last of the transaction before their page. None has this many writes of its own.
_ADDED = 10**6


@dataclass
class Numbering:
    """One history, as it stands at some write of a page."""

    keys: IntentKeys
    length: int
    skips: Skips
    # What the `recovered` event that comes next really follows, if the journal has that wrong.
    follows: int | None = None

    @property
    def last(self) -> int:
        return self.skips.sequence(self.length)


class Renumbering:
    """For one replay. `generation` is the latest that is known to have begun."""

    def __init__(self, partition: PartitionKeys, generation: int, *, after_gap: bool) -> None:
        self._partition, self._after_gap = partition, after_gap
        # Past what that generation has issued, and short of where the next will begin.
        self._unused = generation * positions.STRIDE + positions.STRIDE // 2
        # The histories that the replay has given all of their events.
        self._whole = set[str]()

    def cross_gap(self) -> None:
        self._whole.clear()

    def affected(self, page: Sequence[Replayed]) -> list[Query[Numbering | None]]:
        """What `rewrite` needs to know. For most pages that is nothing."""
        writes = (w for _, w in page if self._after_gap or type(w) is Move or history.saves_skips(w))
        found = (intent_over(self._partition, _destination(write)) for write in writes)
        return list(map(_numbering, {keys.state: keys for keys in found if keys}.values()))

    def rewrite(
        self, page: Sequence[Replayed], found: Iterable[Numbering | None], now: int
    ) -> list[Replayed]:
        histories = {key: one for one in found if one for key in (one.keys.state, one.keys.history)}
        marks = self._mark(page, histories, now) if self._after_gap else ()
        result = [((page[0][0][0] - 1, number), write) for number, write in enumerate(marks, _ADDED)]
        for origin, write in page:
            if (one := histories.get(_destination(write))) is None:
                writes = [write]
            elif type(write) is Move:
                # An erasure puts the journal's own copy of the history in place, and then that copy's skips.
                del histories[one.keys.state], histories[one.keys.history]
                self._whole.add(one.keys.history)
                writes = [write, *history.save_skips(one.keys, Skips())]
            else:
                writes = self._follow(one, write)
            result += ((origin, each) for each in writes)
        return result

    def _mark(self, page: Sequence[Replayed], histories: dict[str, Numbering], now: int) -> Iterator[Write]:
        """A jump and its `recovered` event, for each history that may lack events and is about to grow."""
        for _, write in page:
            one = histories.get(write.key)
            if type(write) is not Append or not one or one.last >= self._unused:
                continue
            kind, where = history.outline(write.record)
            if not one.length and kind == EventKind.CREATED:
                self._whole.add(write.key)
            if write.key in self._whole:
                continue
            keys, follows = one.keys, one.last
            one.skips, one.length = one.skips.jump(one.length, self._unused), one.length + 1
            yield from history.save_skips(keys, one.skips)
            yield history.recovered(keys, system(keys.tenant), now, where, follows, doubted=True)

    def _follow(self, one: Numbering, write: Write) -> list[Write]:
        if type(write) is Append:
            follows, one.follows, one.length = one.follows, None, one.length + 1
            return [write if follows is None else history.following(write, follows)]
        if skips := history.skips_in(write):
            if skips == one.skips.jump(one.length, skips.sequence(one.length + 1)):
                one.skips = skips
            else:
                one.follows = one.last
                if one.last < self._unused:
                    one.skips = one.skips.jump(one.length, self._unused)
            return history.save_skips(one.keys, one.skips)
        return [] if history.saves_skips(write) else [write]


def _destination(write: Write) -> str:
    return write.table if type(write) is Move else write.key


def _numbering(keys: IntentKeys) -> Query[Numbering | None]:
    """None if its skips are damaged, which must not keep the partition closed. The journal may mend them."""
    found = together(history.length(keys), history.readable_skips(keys))
    return found.map(lambda parts: Numbering(keys, parts[0], parts[1]) if parts[1] else None)
