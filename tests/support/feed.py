"""Reading a tenant's feed."""

from collections import defaultdict


async def drain(client, cursor="oldest", **options):
    """Every entry so far, and the cursor past them."""
    found, more = [], True
    while more:
        page = await client.events(cursor=cursor, **options)
        found, cursor, more = found + page.items, page.cursor, page.more
    return found, cursor


def by_intent(entries):
    found = defaultdict(list)
    for entry in entries:
        found[entry.intent].append(entry.event)
    return found
