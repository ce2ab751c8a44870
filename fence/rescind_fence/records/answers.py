"""The answers that are kept for resends, and which intents each may tell of."""

import contextlib
from typing import Any

import msgspec
from msgspec import Struct

from rescind_fence.errors import NotFound
from rescind_fence.transactions import codec
from rescind_fence.transactions.context import ABOUT

# Fields of an answer that hold users' own values, in which any id could appear by chance.
_VALUES = ("parameters", "arguments", "result", "value", "exact")


class Reply(Struct, frozen=True, array_like=True):
    content: str
    etag: str | None


class Binding(Struct, frozen=True, array_like=True):
    """What an HTTP request's Idempotency-Key stands for."""

    fingerprint: str
    request: str
    reply: Reply | None = None
    # Empty if the request's path names none.
    intent: str = ""


def intents_of_answer(stored: str) -> set[str]:
    with contextlib.suppress(codec.Unreadable, NotFound):
        answer: Any = codec.parser(object)(stored)
        return _named(answer, answer.get(ABOUT, "")) if isinstance(answer, dict) else set()
    return set()


def intents_of_binding(stored: str) -> set[str]:
    with contextlib.suppress(codec.Unreadable, NotFound, msgspec.DecodeError):
        bound = codec.parser(Binding)(stored)
        return _named(msgspec.json.decode(bound.reply.content) if bound.reply else None, bound.intent)
    return set()


def _named(answer: Any, about: str) -> set[str]:
    """Release 0.1 did not say what an answer was about, so the ids near its top count too."""
    found = {about} if about else set()
    if isinstance(answer, dict):
        for part in (answer, *(value for name, value in answer.items() if name not in _VALUES)):
            if isinstance(part, dict):
                id = part.get("id") if "objective" in part else part.get("intent")
                found |= {id} if isinstance(id, str) else set()
    return found
