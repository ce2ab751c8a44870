"""Fencing an agent of the Claude Agent SDK, with hooks that run in your own process."""

import asyncio
import contextlib
import copy
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import anyio

from rescind import _values
from rescind._cancellation.activities import wait_uninterrupted
from rescind._client.client import Client
from rescind._hooks import server
from rescind._hooks.claude_code import settings
from rescind._hooks.claude_code.protocol import Protocol
from rescind._hooks.runs import Runs
from rescind._hooks.session import Session
from rescind._run.run import Run
from rescind.tools import Tool
from rescind_fence.errors import Invalid

__all__ = ["Fence", "fence"]

Options = TypeVar("Options")

_MARGIN_SECONDS = 30
# Managed settings outrank ours, and can switch hooks off at any time. After a stop it is too late to say so.
_UNHOOKED = "whatever Claude Code does without a hook"


class Fence:
    """What `fence` gives. It serves any number of queries, until its block ends."""

    def __init__(self, runs: Runs, session: Session, answer: Protocol, folder: Path) -> None:
        self._runs, self._session, self._answer, self._folder = runs, session, answer, folder

    @property
    def run(self) -> Run:
        """The latest run. Another takes its place after a pause or a new objective."""
        return self._runs.run

    def options(self, options: Options) -> Options:
        """Return a copy of a `ClaudeAgentOptions`, with Rescind's hooks added to its own."""
        from claude_agent_sdk import ClaudeAgentOptions, HookMatcher

        given: Any = options
        if not isinstance(given, ClaudeAgentOptions):
            raise Invalid(f"this takes a ClaudeAgentOptions, not {type(options).__name__}")
        settings.require_hooks([f"--{name}" for name in given.extra_args], given.env)
        fenced: Any = copy.copy(given)
        # Commands print their environment. The folder is for the hooks of a project that has been set up.
        hidden = {name: "" for name in ("RESCIND_TOKEN", *os.environ) if name.startswith("RESCIND_")}
        fenced.env = hidden | given.env | {server.VARIABLE: str(self._folder)}
        self._pin_settings(fenced)
        fenced.hooks = dict(given.hooks or {})
        for event in (*settings.GUARDS, *settings.REPORTS):
            # The pinned settings outrank any file that the agent or its user may change.
            if event != "ConfigChange":
                ours = HookMatcher(
                    hooks=[self._hook],
                    timeout=self._session.patience + _MARGIN_SECONDS,
                    on_failure="block" if event in settings.GUARDS else None,
                )
                fenced.hooks[event] = [*fenced.hooks.get(event, ()), ours]
        return fenced  # type: ignore[no-any-return]

    def _pin_settings(self, options: Any) -> None:
        def pinned(own: object) -> str:
            return settings.pinned(
                str(own) if own else None, Path(options.cwd or ""), self._folder, hooks=False
            )

        if any(name.startswith("settings=") for name in options.extra_args):
            raise Invalid("give settings in `settings`, and not in a name in `extra_args`")
        # Which of the two Claude Code gets depends on other options.
        if "settings" in options.extra_args:
            options.extra_args = options.extra_args | {"settings": pinned(options.extra_args["settings"])}
        if options.settings is not None or "settings" not in options.extra_args:
            options.settings = pinned(options.settings)

    async def _hook(self, event: Any, call_id: object, context: object) -> Any:
        return await self._answer(event)


@contextlib.asynccontextmanager
async def fence(
    client: Client,
    intent: str,
    *,
    version: int,
    scope: str = "",
    tools: Mapping[str, Tool] | None = None,
    unfenced: Sequence[str] = (),
) -> AsyncIterator[Fence]:
    """Hold runs of `intent` for an agent, starting at `version`. Run the agent inside the block.

    A cancel or a lost lease cancels the block, which then raises `Revoked`. After a pause or a new objective
    the block goes on, and the model is told. `tools` is as for a `ToolGate`, and `unfenced` names what the
    agent can do without a tool call.
    """
    if not isinstance(client, Client):
        raise Invalid(f"this takes a client, from `rescind.connect()`, not {type(client).__name__}")
    runs = Runs(client, intent, scope, [*_values.sequence("unfenced", unfenced), _UNHOOKED])
    await runs.open(version)
    stop = asyncio.ensure_future(runs.until_ended())
    session = failure = None
    try:
        session = Session(runs, tools)
        async with server.serve(answer := Protocol(session)) as folder:
            with anyio.CancelScope() as body:
                stop.add_done_callback(lambda _: body.cancel())
                yield Fence(runs, session, answer, folder)
        if stop.done():
            stop.result()
    except Exception as error:
        failure = error
        raise
    finally:
        stop.cancel()
        await wait_uninterrupted(asyncio.ensure_future(_close(runs, session, stop, failure)))
    if ended := runs.ended:
        raise ended


async def _close(
    runs: Runs, session: Session | None, stop: asyncio.Future[Any], failure: Exception | None
) -> None:
    await asyncio.gather(stop, return_exceptions=True)
    if session:
        await session.close()
    await runs.close(failure)
