"""The request for the scopes that an intent's work has used."""

from rescind_fence import scopes
from rescind_fence.requests import EVERYONE, Http, Reads, Request


class ListScopes(Request[list[str]], frozen=True):
    """Up to 100 scopes that work has used, those most like `near` first.

    `near` itself is in the list exactly if work has used it.
    """

    method = "intent.scopes"
    roles = EVERYONE
    reads = Reads.SCAN
    http = Http("GET /intents/{intent}/scopes", "scopes", "intents")

    intent: str
    near: str = scopes.ROOT

    def check(self) -> None:
        super().check()
        scopes.check(self.near)
