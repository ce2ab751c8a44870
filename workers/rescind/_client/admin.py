"""The client's calls for an administrator: access tokens, erasure, and recovery of the store."""

import asyncio
import time
from collections.abc import Sequence

from rescind._connection.connected import Connected
from rescind._values import choice, sequence
from rescind_fence import limits
from rescind_fence.model import tokens
from rescind_fence.model.erasure import Erase, Erasure, GetErasure
from rescind_fence.model.recovery import ListPartitions, PartitionStatus, Recover, Ruling
from rescind_fence.model.tokens import CreateToken, Grant, ListTokens, Principal, RevokeToken, RotateToken
from rescind_fence.requests import Role
from rescind_fence.wire import Page


class AdminCalls(Connected):
    @property
    def principal(self) -> Principal:
        """The tenant, actor and role that the token stands for."""
        return self._session.principal

    async def create_token(
        self,
        actor: str,
        role: Role | str,
        *,
        grants: Sequence[Grant] = (),
        worker_class: str | None = None,
        turns: bool = False,
        observe_only: bool = False,
        tenant: str | None = None,
    ) -> tuple[str, Principal]:
        """Create an access token, and return it with its `Principal`. Only its hash is kept, so save it now.

        `actor` is the name that the history shows. `grants` are the effects and targets that it may use, and
        `worker_class` is the name by which a policy's `competence` knows it. With `turns`, a worker may
        also start and stop turns, as a chat's backend does. With `observe_only`, it may make intents or
        turns that are recorded and not fenced. The root token may name a `tenant`.
        """
        token = tokens.new_token()
        request = CreateToken(
            tokens.digest(token),
            actor,
            choice(Role, "role", role),
            tenant,
            sequence("grants", grants),
            worker_class,
            turns,
            observe_only,
        )
        return token, await self._call(request)

    async def list_tokens(self, *, tenant: str | None = None, cursor: str | None = None) -> Page[Principal]:
        """List the principals of a tenant's access tokens. The tokens themselves cannot be read back."""
        return await self._call(ListTokens(tenant, cursor))

    async def rotate_token(self, id: str, *, grace: float = tokens.GRACE_SECONDS) -> tuple[str, Principal]:
        """Create a token with the same actor, role and grants. The old one ends after `grace` seconds."""
        token = tokens.new_token()
        return token, await self._call(RotateToken(id, tokens.digest(token), grace))

    async def revoke_token(self, id: str) -> Principal:
        """Revoke the token whose principal has this id. Every replica refuses it within a second."""
        return await self._call(RevokeToken(id))

    async def erase(
        self, id: str, *, reason: str, despite_failures: bool = False, wait: float = 30
    ) -> Erasure:
        """Erase an ended intent's content for good, and keep its account. It can never be reopened.

        Objectives, reasons, arguments, results and other values then read "[erased]". `reason` is kept.
        `Conflict` says what is still open, if anything is, and names a failed undo or clean-up unless you
        pass `despite_failures`. `wait` is about the most seconds to wait for the erasure to be `done`. It is
        returned either way, and goes on by itself: `erasure` says how far it has got.

        Erasing a conversation again also erases the messages that it has had since.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        found = await self._call(Erase(id, reason, despite_failures))
        while not found.done and time.monotonic() < give_up:
            await asyncio.sleep(0.2)
            found = await self.erasure(id)
        return found

    async def erasure(self, id: str) -> Erasure:
        """Say how far an intent's erasure has got, and erase nothing. `NotFound` if none has been begun."""
        return await self._call(GetErasure(id))

    async def partitions(self) -> list[PartitionStatus]:
        """Show whether each partition of the store agrees with the journal. This needs the root token."""
        return await self._call(ListPartitions())

    async def recover(self, ruling: Ruling | str, *, reason: str) -> Sequence[int]:
        """Decide for the partitions that wait for an admin, and return their numbers.

        A `ruling` of `accept_loss` goes on with what Redis has, and casts doubt on every intent there.
        `nothing_lost` says that it was the journal that lost data. This needs the root token.
        """
        return await self._call(Recover(choice(Ruling, "ruling", ruling), reason))
