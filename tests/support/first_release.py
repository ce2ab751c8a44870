"""How the first release reads a ledger, which can never change: its buckets, and its rule for `certain`."""

import json

from rescind_fence.transactions import tombstones

STATES = {"in_flight", "ambiguous", "partial", "committed", "compensated", "not_found", "not_committed"}
UNSETTLED = {"committed.twice", "partial", "ambiguous.person", "ambiguous", "in_flight"}
BUCKETS = STATES | UNSETTLED | {"committed.reversible", "compensated.reversible"}


def listed(db, keys, epoch, scope=""):
    """Each member that it counts for a revocation, as its bucket and the attempt that it then shows."""
    found = []
    for member in db.zrange(keys.index, 0, -1):
        family, *rest = member.split("\0")
        if family in BUCKETS and rest[0] == (scope and f"{scope}/") and int(rest[1]) < epoch:
            format, record = json.loads(db.hget(keys.operations, rest[-1]))
            [attempt] = record["attempts"]
            assert (format, attempt["state"] in STATES, attempt["epoch"]) == (1, True, int(rest[1]))
            assert f"{attempt['scope']}/".startswith(rest[0])
            found.append((family, attempt))
    return found


def buried(db, keys):
    """The counts in a tombstone. It would refuse a bucket that it does not know."""
    counts = json.loads(db.hget(*tombstones.place(keys)))[1]["tally"]["operations"]
    assert counts.keys() <= BUCKETS
    return counts


def certain(buckets):
    return not set(buckets) & (UNSETTLED | {"not_found"})


def certain_of_group(part):
    """Its client works this out from the parts of a group's receipt."""
    return not (part["unsettled"] or part["counts"]["not_found"] or part["incomplete"] or part["archived"])
