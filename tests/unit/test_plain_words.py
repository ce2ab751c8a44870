"""Whatever the counts, a plain receipt claims no more than its full receipt."""

import random
from datetime import UTC, datetime

from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.intents import REVOKING_EVENTS, Revocation, TurnRef
from rescind_fence.model.operations import EffectSpec, Reversibility
from rescind_fence.model.plain_lines import Verdict
from rescind_fence.model.plain_words import Action, Listing, plain
from rescind_fence.model.unfenced import ARCHIVED_TURNS, OBSERVE_ONLY
from rescind_fence.records.ledger import Attempt, Bucket, Record, bucket
from rescind_fence.records.receipts import Tally
from rescind_fence.records.runs import RunState
from rescind_fence.rules import plain_receipts, receipts
from rescind_fence.wire import Page


def listed(where):
    """An operation that a receipt counts in this bucket."""
    effect = EffectSpec(
        "pay", reversibility=Reversibility("reversible" if "reversible" in where else "unknown")
    )
    flags = {
        "failed": where is Bucket.FAILED,
        "needs_person": where in (Bucket.NEEDS_PERSON, Bucket.COMMITTED_TWICE),
    }
    attempt = Attempt(1, "", "", "", 1, 1, "", effect, "", 0, state=where.state, **flags)
    assert bucket(attempt) is where
    return plain_receipts.action(Record("k", (attempt,)), attempt, "Paid", None, has_arguments=True)


def test_over_random_counts_with_any_part_of_them_listed():
    rng = random.Random(18)

    def few():
        return rng.randint(1, 3) if rng.random() < 0.12 else 0

    for _ in range(3000):
        counts = {where: few() for where in Bucket}
        unfenced = tuple(name for name in (OBSERVE_ONLY, ARCHIVED_TURNS, "shell") if few())
        runs, cleanups = {state: few() for state in RunState}, CleanupCounts(few(), few(), few())
        tally = Tally(counts, runs, None, bool(few()), unfenced, few(), cleanups)
        kind, turn = rng.choice([*REVOKING_EVENTS]), TurnRef("m", 1, 1, 1) if few() else None
        cause = Revocation(kind, 2, 2, "a" * few(), "ana", "user", "", datetime.now(UTC), "", turn=turn)
        full = receipts.receipt("order", cause, tally, Page([]))
        actions = [listed(where) for where, count in counts.items() for _ in range(rng.randint(0, count))]
        said = plain(full, Listing([*actions, Action(Verdict.STOPPED, "ship")]))

        landed = any(full.counts[state] for state in ("committed", "partial", "compensated"))
        assert bool(said.done) == landed == ("Something had been done" in said.headline)
        assert bool(said.unknown) != full.certain
        assert "than is listed here" not in said.text
        assert ("Nothing had been done" in said.text) == (full.certain and not landed)
        assert ("NOT stopped" in said.headline) != full.fenced
        assert ("needs to check" in "".join(said.unknown)) == bool(full.needs_person)
        assert ('"ship"' in said.text) != full.incomplete
        assert ("Tidying up" in said.text) == (cleanups != CleanupCounts())
        assert not ("cannot start" in said.text and unfenced)
        assert not any("Paid" in line and '"Paid"' not in line for line in said.unknown + said.not_done)
        assert full.counts["not_committed"] or "Paid" not in "".join(said.not_done)
        if full.counts["compensated"]:
            assert "later undone" in "".join(said.done)
