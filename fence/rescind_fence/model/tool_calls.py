"""The request that finds the operation key for a model's tool call."""

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import call_keys
from rescind_fence.model.runs import Authority
from rescind_fence.requests import WORKERS, Request

# How many like calls a process may have under way at once.
AT_ONCE = 1000
SPELLINGS = 16


class Identified(Struct, frozen=True):
    key: str
    # No call has had this key before, as far as the ledger shows.
    new: bool
    # Its call id had not been used for this call.
    first_use: bool


class IdentifyCall(Request[Identified], frozen=True):
    """A call is a replay, a retry of one whose outcome the model never had, or else a new operation."""

    method = "call.identify"
    changes = True
    roles = WORKERS

    authority: Authority
    scope: str
    # What the keys of all like calls start with.
    stem: str
    # Digests of the model's id for the call, of where that is in its conversation, and of what it wrote.
    call_id: str = ""
    position: str = ""
    written: str = ""
    # False if the caller's loop has moved on since it could have made this call before.
    may_replay: bool = True
    # The keys of like calls that the caller still waits for. Calls that are made together each run.
    awaited: tuple[str, ...] = ()
    # As in `Admit`.
    secrets: str = ""
    # Stems with the defaults spelled out, as keys that were made from call ids have them.
    spellings: tuple[str, ...] = ()

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.names("spelling", self.spellings, SPELLINGS)
        limits.names("like call", self.awaited, AT_ONCE)
        limits.name("key", call_keys.key(self.stem))
        if not all(map(call_keys.is_stem, (self.stem, *self.spellings))):
            raise Invalid("a stem is a tool's name, a colon and 20 hexadecimal digits")
        for digest in (self.call_id, self.position, self.written, self.secrets):
            limits.identifier("a call's digest", digest or "0" * 16)


class FirstCall(Struct, frozen=True, omit_defaults=True):
    """Goes with an admission in the place of an `IdentifyCall`, whose fields these are."""

    call_id: str = ""
    position: str = ""
    written: str = ""
    may_replay: bool = True
    spellings: tuple[str, ...] = ()

    def asked(self, held: Authority, scope: str, key: str) -> IdentifyCall:
        stem = call_keys.stem_of(key)
        if stem is None or key != numbered(stem, held, scope, 0):
            raise Invalid(f"{key!r} is not the key of a first call")
        what = self.call_id, self.position, self.written, self.may_replay
        return IdentifyCall(held, scope, stem, *what, spellings=self.spellings)


def numbered(stem: str, held: Authority, scope: str, number: int) -> str:
    """A refusal uses up no number, so the next like call meets the approval that it asked for."""
    return call_keys.key(stem, held.mandate.task, scope, number)
