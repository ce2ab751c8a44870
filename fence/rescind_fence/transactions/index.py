"""Sorted-set members that can be counted, paged and guarded by scope and epoch in logarithmic time.

A member is `family, scope, epoch, name`, joined by NUL, which no name may contain. Members are a
pure function of the record they index, so a write adds and removes the difference and cannot drift.
"""

import base64
import functools
from collections.abc import Sequence
from typing import Any

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.transactions.steps import Add, Count, Remove, Span, Write
from rescind_fence.transactions.txn import Query

# Later than any epoch.
EVER = limits.LARGEST_NUMBER


def join(*parts: str) -> str:
    return "\0".join(parts)


def member(family: str, scope: str, epoch: int, name: str = "") -> str:
    return f"{_stem(family, scope)}\0{epoch:016}\0{name}"


def split(entry: str) -> tuple[str, str, int, str]:
    family, scope, epoch, *_, name = entry.split("\0")
    return family, scope[:-1], int(epoch), name


def name_in(entry: str) -> str:
    """The last part of any entry: the id or key of what it lists."""
    return entry.rpartition("\0")[2]


def starting(prefix: str) -> Span:
    return Span(f"[{prefix}", f"({prefix[:-1]}{chr(ord(prefix[-1]) + 1)}")


def past(prefix: str, rest: str) -> Span:
    """The members with a prefix that come after the one that goes on with `rest`."""
    return Span(f"({prefix}{rest}", starting(prefix).high)


@functools.lru_cache(maxsize=1024)
def at(family: str, scope: str, *, since: int = 0, before: int = EVER) -> Span:
    """Members filed under exactly this scope."""
    stem = _stem(family, scope)
    return Span(f"[{stem}\0{since:016}", f"({stem}\0{before:016}")


def beneath(family: str, scope: str) -> Span:
    return starting(_stem(family, scope))


def overlapping(family: str, scope: str) -> list[Span]:
    return [*(at(family, above) for above in scopes.path(scope)[:-1]), beneath(family, scope)]


def along(family: str, scope: str, epoch: int, name: str) -> set[str]:
    """File a record under its scope and each one above, so that `at` finds a whole subtree."""
    return {member(family, above, epoch, name) for above in scopes.path(scope)}


def ended(family: str) -> str:
    """The family that cancels a member of `family` from a later epoch on."""
    return f"{family}.ended"


def count_as_of(key: str, family: str, scope: str, epoch: int) -> Query[int]:
    """How many members had begun before this epoch and had not yet ended."""
    spans = at(family, scope, before=epoch), at(ended(family), scope, before=epoch)
    return Query([Count(key, span) for span in spans], lambda found: int(found[0] - found[1]))


def changes(key: str, before: set[str], after: set[str]) -> list[Write]:
    removed: list[Write] = [Remove(key, entry) for entry in sorted(before - after)] if before else []
    return removed + [Add(key, entry) for entry in sorted(after - before)]


def cursor(entry: str) -> str:
    return base64.urlsafe_b64encode(entry.encode()).decode()


def cursor_after(rows: Sequence[Sequence[Any]], taken: int) -> str | None:
    """Where to go on from, if a page took fewer than all of these rows. Each starts with its entry."""
    return cursor(rows[taken - 1][0]) if taken < len(rows) else None


def from_cursor(cursor: str) -> str:
    try:
        return base64.b64decode(cursor, altchars="-_", validate=True).decode()
    except ValueError:
        return ""


def within(span: Span, entry: str) -> bool:
    return span.low[1:] <= entry < span.high[1:]


def resume(spans: Sequence[Span], after: str | None) -> list[Span]:
    """What is left of these spans past a cursor."""
    if after is None:
        return list(spans)
    entry = from_cursor(after)
    for position, span in enumerate(spans):
        if within(span, entry):
            return [Span(f"({entry}", span.high), *spans[position + 1 :]]
    raise Invalid("the cursor does not belong to this listing")


def age(time: int) -> str:
    """Sorts newest first."""
    return f"{EVER - time:016}"


def _stem(family: str, scope: str) -> str:
    # The closing slash keeps `a` from matching `ab`.
    return f"{family}\0{scope}/" if scope else f"{family}\0"
