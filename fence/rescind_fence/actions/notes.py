"""Writing and reading notes."""

from typing import Any

from rescind_fence import limits
from rescind_fence.actions import current_state
from rescind_fence.actions.registry import serves
from rescind_fence.model.differences import CONSTRAINT
from rescind_fence.model.intents import Version
from rescind_fence.model.notes import Constrain, Constraint, Ledger, Note, Noted, ReadNotes, WriteNote
from rescind_fence.records import fences, intents
from rescind_fence.records import notes as records
from rescind_fence.requests import Role
from rescind_fence.rules import authors
from rescind_fence.rules import notes as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, index, queries, together
from rescind_fence.wire import Page

_PAGE = 100


@serves(WriteNote)
async def write(store: Store, ctx: RequestContext, request: WriteNote) -> Noted:
    keys, entry = store.intent(ctx.tenant, request.intent), request.entry
    ledger, id = rules.address(ctx, request.scope, entry)

    def decide(found: tuple[authors.Author, Stored[Any] | None, int], now: int) -> Plan[Noted]:
        writer, stored, constraints = found
        if writer.refusal:
            return Plan(Noted(refusal=writer.refusal))
        # Workers must not be able to use up the room that an owner needs.
        if isinstance(entry, Constrain) and stored is None:
            room = limits.CONSTRAINTS * (1 if ctx.principal.role is Role.WORKER else 2)
            limits.count("constraints in force", constraints + 1, room)
        author = rules.Authorship(ctx, writer.where, now)
        note = rules.written(author, id, stored.record if stored else None, entry)
        txn = rules.record(keys, author, stored, note, getattr(entry, "reason", ""), **writer.named)
        if not txn.writes:
            return Plan(Noted(note))
        txn.write(*fences.use(keys, request.scope) if request.authority else ())
        return Plan(Noted(note), writer.guarded(txn), remember=True)

    query = together(
        authors.of(keys, ctx, request.authority, request.scope),
        records.note(keys, ledger, id),
        queries.count(keys.index, records.unexpired(store.now())),
    )
    return await current_state.transact(store, keys, query, decide, ctx, once=Noted)


@serves(ReadNotes)
async def read(store: Store, ctx: RequestContext, request: ReadNotes) -> Page[Note]:
    keys = store.intent(ctx.tenant, request.intent)
    head = await current_state.read(store, keys, intents.existing_head(keys))
    if request.id is not None:
        stored = await store.read(keys.partition, records.note(keys, request.ledger, request.id))
        return Page([stored.record] if stored else [])
    # A version's own constraints come first, and their cursor is a number.
    cursor = request.cursor or "0"
    if request.ledger is Ledger.CONSTRAINTS and cursor.isdecimal() and len(cursor) < 9:
        start = int(cursor)
        if own := await versioned(store, keys, head.current, start, _PAGE):
            return Page(list(own), str(start + len(own)))
        request = ReadNotes(request.intent, request.ledger)
    spans = index.resume([records.listing(request.ledger)], request.cursor)
    rows = await store.read(keys.partition, records.listed(keys, spans, _PAGE + 1))
    taken = limits.fit(note for _, note in rows[:_PAGE])
    return Page(taken, index.cursor_after(rows, len(taken)))


async def versioned(
    store: Store, keys: IntentKeys, version: Version, start: int, most: int
) -> list[Constraint]:
    texts = list(dict.fromkeys(version.constraints))[start : start + most]
    set_by = {text: version.set_by[CONSTRAINT + text] for text in texts}
    made_by = {
        n: (await store.read(keys.partition, intents.numbered(keys, n)))[1] for n in set(set_by.values())
    }
    return [rules.versioned(text, made_by[number]) for text, number in set_by.items()]
