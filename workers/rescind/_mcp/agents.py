"""What each agent has read and acknowledged. Proxies that know an agent by one name share it."""

import contextlib

import anyio

from rescind._client.client import Client
from rescind._mcp.settings import Settings
from rescind_fence.errors import RescindError
from rescind_fence.model.acknowledgements import AddAcknowledgements, GetAcknowledgements, Seen

# Without the news, a call is at worst refused as outdated.
_LOOKUP_SECONDS = 2


class SharedAcknowledgements:
    """Only what was added after this proxy started, so that a restarted agent does not inherit any."""

    def __init__(self, client: Client, intent: str) -> None:
        self._client, self._intent = client, intent
        self._after: int | None = None

    async def begin(self) -> int:
        if self._after is None:
            self._after = (await self._client._call(GetAcknowledgements(self._intent, "nobody"))).sequence
        return self._after

    async def get(self, agent: str) -> tuple[Seen, Seen]:
        found = await self._client._call(GetAcknowledgements(self._intent, agent, await self.begin()))
        return found.read, found.acknowledged

    async def add(self, agent: str, read: Seen, acknowledged: Seen) -> None:
        after = await self.begin()
        await self._client._call(AddAcknowledgements(self._intent, agent, read, acknowledged, after))


class Agent:
    def __init__(self, name: str | None, settings: Settings, shared: SharedAcknowledgements) -> None:
        self._name, self._shared = name, shared
        # The agent can acknowledge only what it has been shown.
        self.read, self.acknowledged = Seen(), Seen(settings.version)
        # Committed predecessors that the gate has named.
        self.named: set[str] = set()
        # It has no name and no session, so its next request cannot be told from another agent's.
        self.is_stranger = False

    async def catch_up(self) -> None:
        """With what it has done through other proxies."""
        if self._name:
            with contextlib.suppress(RescindError), anyio.move_on_after(_LOOKUP_SECONDS):
                self._take(*await self._shared.get(self._name))

    async def note(self, *, read: Seen | None = None, acknowledged: Seen | None = None) -> None:
        news = read or Seen(), acknowledged or Seen()
        if self._name:
            await self._shared.add(self._name, *news)
        self._take(*news)

    def _take(self, read: Seen, acknowledged: Seen) -> None:
        self.read, self.acknowledged = self.read.plus(read), self.acknowledged.plus(acknowledged)
