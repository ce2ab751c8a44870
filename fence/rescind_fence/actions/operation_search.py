"""Finding operations across a tenant's intents, newest first.

Arguments are scanned and not indexed, so an admission pays nothing for this, and an erasure leaves nothing.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rescind_fence import limits
from rescind_fence.actions import operation_listing
from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged, page_of
from rescind_fence.actions.operation_listing import STEP
from rescind_fence.actions.registry import serves
from rescind_fence.model.operation_search import SearchOperations, SearchPage, SearchResult, Unsearched
from rescind_fence.model.operations import precedence
from rescind_fence.model.tokens import Principal
from rescind_fence.records import groups, ledger, retention
from rescind_fence.records import operations as records
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.rules import argument_search
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Query, RequestContext, index, queries

# How many entries and bytes one call looks through before it hands back a cursor.
_SCAN = 2000
_BYTES = 2048 * limits.KIB
# A step shares its round trip with stops, so it is kept to about this.
_STEP_BYTES = 128 * limits.KIB
_FIRST_STEP = 8


class _Outcome(NamedTuple):
    """What came of looking at one entry."""

    found: SearchResult | Damaged | None = None
    # The field of `Unsearched` that counts it.
    unsearched: str = ""


@serves(SearchOperations)
async def search(store: Store, ctx: RequestContext, request: SearchOperations) -> SearchPage:
    tenant, members = ctx.tenant, None
    if request.group is None:
        reach = _SCAN if request.effect or request.value else request.limit
        stretch = await operation_listing.of_tenant(store, tenant, request, reach)
    else:
        span = groups.members(request.group)
        members = sum(await store.read_all(lambda partition: groups.count(partition, tenant, span)))
        stretch = await operation_listing.of_group(store, tenant, request, members, _SCAN)
    entries = [entry for entry in stretch.entries if request.effect in (None, entry.split("\0")[1])]
    outcomes = await _Scan(store, ctx.principal, request).leading(entries[:_SCAN])

    hits = [(position, outcome.found) for position, outcome in enumerate(outcomes) if outcome.found]
    taken = limits.fit(found for _, found in hits[: request.limit])
    searched = hits[len(taken)][0] if len(taken) < len(hits) else len(outcomes)
    last = entries[searched - 1] if searched < len(entries) else stretch.last
    page = page_of([*taken, *stretch.damaged], last and index.cursor(last))
    counts = Counter(outcome.unsearched for outcome in outcomes[:searched] if outcome.unsearched)
    # Read last, so that it covers an intent that was archived during the search.
    archived = await store.read_all(lambda p: retention.any_archived(p, tenant))
    unsearched = Unsearched(any(archived), **counts)
    return SearchPage(page.items, page.cursor, page.damaged, searched, unsearched, members)


class _Scan:
    """Reads the records and arguments of entries, within one call's allowance of bytes."""

    def __init__(self, store: Store, principal: Principal, request: SearchOperations) -> None:
        self._store, self._principal, self._request = store, principal, request
        self._wanted = argument_search.Wanted(request.value, request.argument) if request.value else None
        self._left, self._largest = _BYTES, 1

    async def leading(self, entries: Sequence[str]) -> list[_Outcome]:
        """The outcomes of the first entries, until they fill a page or the allowance is spent."""
        outcomes: list[_Outcome] = []
        step, found = _FIRST_STEP, 0
        while len(outcomes) < len(entries) and self._left > 0 and found < self._request.limit:
            self._largest = 1
            more = await self._step(entries[len(outcomes) : len(outcomes) + step])
            outcomes += more
            found += sum(outcome.found is not None for outcome in more)
            step = min(max(_STEP_BYTES // self._largest, 1), STEP)
        return outcomes

    async def _step(self, entries: Sequence[str]) -> list[_Outcome]:
        parts = (entry.split("\0") for entry in entries)
        places = [(self._store.intent(self._principal.tenant, id), key) for _, _, key, id in parts]
        found = await read_each(self._store, [(keys, records.operation(keys, key)) for keys, key in places])
        outcomes = [_Outcome(stored if isinstance(stored, Damaged) else None) for stored in found]
        to_match: list[tuple[int, IntentKeys, Record]] = []
        for position, ((keys, key), stored) in enumerate(zip(places, found, strict=True)):
            if stored is None or isinstance(stored, Damaged):
                continue
            self._spend(stored.text)
            if not self._fits(attempt := stored.record.deciding):
                continue
            if self._wanted is None:
                outcomes[position] = _Outcome(
                    SearchResult(**ledger.entry_fields(key, attempt), intent=keys.id)
                )
            elif self._may_read(attempt):
                to_match.append((position, keys, stored.record))
            else:
                outcomes[position] = _Outcome(unsearched="forbidden")

        reads = [(keys, _arguments(keys, record, record.deciding)) for _, keys, record in to_match]
        for (position, keys, record), text in zip(to_match, await read_each(self._store, reads), strict=True):
            outcome = self._match(keys, record, record.deciding, text)
            for attempt in self._other_calls(record):
                if outcome.found:
                    break
                [other] = await read_each(self._store, [(keys, _arguments(keys, record, attempt))])
                outcome = again if (again := self._match(keys, record, attempt, other)).found else outcome
            outcomes[position] = outcome
            if self._left < -_BYTES:
                return outcomes[: position + 1]
        return outcomes

    def _match(
        self, keys: IntentKeys, record: Record, attempt: Attempt, text: str | Damaged | None
    ) -> _Outcome:
        assert self._wanted is not None
        if not isinstance(text, str):
            return _Outcome(text, "" if text else "erased")
        self._spend(text)
        try:
            if matches := self._wanted.matches(text):
                fields = ledger.entry_fields(record.key, attempt)
                return _Outcome(SearchResult(**fields, intent=keys.id, matches=matches))
            return _Outcome(unsearched="abridged" if argument_search.abridged(text) else "")
        except msgspec.DecodeError as error:
            return _Outcome(Damaged(keys.id, str(error)))

    def _other_calls(self, record: Record) -> list[Attempt]:
        """A key may have been tried with other arguments. Each such call has its own outcome."""
        if len(record.attempts) == 1:
            return []
        others = {attempt.fingerprint for attempt in record.attempts} - {record.deciding.fingerprint}
        calls = (ledger.deciding([a for a in record.attempts if a.fingerprint == other]) for other in others)
        usable = (attempt for attempt in calls if self._fits(attempt) and self._may_read(attempt))
        return sorted(
            usable, key=lambda attempt: (precedence(attempt.state, attempt.failed), -attempt.number)
        )

    def _fits(self, attempt: Attempt) -> bool:
        request = self._request
        return (
            request.state in (None, attempt.state)
            and (attempt.failed or not request.failed)
            and (attempt.for_a_person or not request.needs_person)
        )

    def _may_read(self, attempt: Attempt) -> bool:
        """As for `GetOperation`. Otherwise a token could find out arguments by guessing them."""
        return self._principal.may_read(attempt.effect.name, attempt.effect.target)

    def _spend(self, text: str) -> None:
        size = len(text) if text.isascii() else len(text.encode())
        self._left -= size
        self._largest = max(self._largest, size)


def _arguments(keys: IntentKeys, record: Record, attempt: Attempt) -> Query[str | None]:
    return queries.text(keys.values, records.arguments_field(record.key, attempt))
