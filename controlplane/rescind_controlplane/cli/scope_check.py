"""Tells whoever named a scope that no work has used it, whichever command they ran."""

import asyncio
import sys
from contextlib import suppress
from functools import partial

import typer

import rescind
from rescind_fence.errors import RescindError, Unavailable

_OFFERED = 10
_SECONDS = 5


def checked_afterwards(ctx: typer.Context, scope: str) -> str:
    """The callback of `--scope`. The check follows the command, so that it never delays a stop."""
    if scope:
        ctx.call_on_close(partial(_warn_if_unused, ctx, scope))
    return scope


async def _used(id: str, near: str) -> list[str]:
    async with rescind.connect(timeout=_SECONDS) as client:
        return await client.scopes(id, near=near)


def _warn_if_unused(ctx: typer.Context, scope: str) -> None:
    error = sys.exception()
    # With --json, standard error holds one document if the command fails.
    failed = isinstance(error, Unavailable | KeyboardInterrupt) or (
        isinstance(error, RescindError) and ctx.params.get("as_json")
    )
    if failed or not (id := ctx.params.get("id")):
        return
    with suppress(RescindError):
        if scope not in (used := asyncio.run(_used(id, scope))):
            names = ", ".join(map(repr, used[:_OFFERED])) + " and more" * (len(used) > _OFFERED)
            offer = f"Its work has used {names}." if used else "Its work has used no scope."
            # Standard output may be for a program.
            out = sys.stdout if ctx.params.get("as_json") is False else sys.stderr
            print(f"Nothing matches the scope {scope!r} in {id!r}. {offer}", file=out)
