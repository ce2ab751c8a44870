"""Erasing an intent's content, and what is shown in its place."""

from datetime import datetime

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import ADMINS, Http, Request

# In place of a text or a value; and in place of parameters or a task's arguments. What was empty stays empty.
ERASED = "[erased]"
ERASED_FIELDS = {ERASED: ERASED}


class Erasure(Struct, frozen=True):
    """How far the erasure of an intent's content has got."""

    intent: str
    # Of the request that began it, or the latest of a conversation's. Its reason is kept.
    at: datetime
    actor: str
    reason: str
    # The content is out of Redis and the archive, and no restore can bring it back into view.
    done: bool
    # The journal drops its last copy by then. None until the content is out of Redis.
    journal_until: datetime | None = None
    # Archive files that may still hold it, since no replica has found them in its folder yet.
    files_left: tuple[str, ...] = ()
    # The later intents of its conversation, which are erased with it.
    continued_in: tuple[str, ...] = ()


class Erase(Request[Erasure], frozen=True):
    """Erase an ended intent's content for good, and keep its account. It goes on until it is `done`."""

    method = "intent.erase"
    changes = True
    roles = ADMINS
    needs_sole_primary = True
    http = Http("POST /intents/{intent}/erase", "erase", "intents")

    intent: str
    reason: str
    # Erase it even if an undo or a clean-up has failed, and is left for a person to do.
    despite_failures: bool = False

    def check(self) -> None:
        super().check()
        limits.statement("the reason", self.reason)


class GetErasure(Request[Erasure], frozen=True):
    """How far an intent's erasure has got. This erases nothing."""

    method = "intent.erasure"
    roles = ADMINS
    needs_sole_primary = True
    http = Http("GET /intents/{intent}/erasure", "erasure", "intents")

    intent: str
