"""Tells whoever named a scope that no work has used it, whichever command they ran."""

import sys
from contextlib import suppress
from functools import partial

import typer

from rescind.blocking import connect
from rescind_fence.errors import RescindError, Unavailable

_OFFERED = 10
_SECONDS = 5


def checked_afterwards(ctx: typer.Context, scope: str) -> str:
    """The callback of `--scope`. The check follows the command, so that it never delays a stop."""
    if scope:
        ctx.call_on_close(partial(_warn_if_unused, ctx, scope))
    return scope


def _warn_if_unused(ctx: typer.Context, scope: str) -> None:
    error = sys.exception()
    # With --json, standard error holds one document if the command fails.
    failed = isinstance(error, Unavailable | KeyboardInterrupt) or (
        isinstance(error, RescindError) and ctx.params.get("as_json")
    )
    if failed or not (id := ctx.params.get("id")):
        return
    with suppress(RescindError), connect(timeout=_SECONDS) as client:
        if scope not in (used := client.scopes(id, near=scope)):
            names = ", ".join(map(repr, used[:_OFFERED])) + " and more" * (len(used) > _OFFERED)
            offer = f"Its work has used {names}." if used else "Its work has used no scope."
            print(f"rescind: nothing matches the scope {scope!r} in {id!r}. {offer}", file=sys.stderr)
